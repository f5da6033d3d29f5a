"""PID 1 of the sandbox's namespaces: it starts the components and ends when any of them does."""

import os
import socket
import subprocess
import sys
from collections.abc import Mapping
from functools import partial
from threading import Thread

from sandbox import components
from sandbox.credentials import Credentials
from sandbox.isolation import isolate
from sandbox.layout import (
    API_PORT,
    API_SERVICE_ADDRESS,
    API_SOCKET,
    LOGS,
    LOOPBACK,
    NODE_ADDRESS,
    PKI,
    RUN,
    RUNTIME,
)
from sandbox.namespaces import record_supervisor
from sandbox.relay import relay
from sandbox.system import SYSTEM_PATH, log_tail, wait_until

_Processes = dict[str, subprocess.Popen[bytes]]


def main(port: int) -> str:
    """Run the cluster, and return why it ended."""
    Thread(target=_end_with_keeper, daemon=True).start()
    record_supervisor()
    isolate()
    os.chdir(RUN)
    _relay_api(port)
    components.write_configuration()
    processes = _start(components.SERVERS)

    def settled() -> bool:
        stopped = any(process.poll() is not None for process in processes.values())
        return stopped or bool(Credentials(PKI).read(f"{components.API_URL}/readyz"))

    wait_until(settled, "the API server")
    processes |= _start(components.API_CLIENTS)
    name = _reap_until_one_stops(processes)
    return f"{name} stopped. {log_tail(LOGS / f'{name}.log')}"


def _end_with_keeper() -> None:
    # Standard input is a pipe that only the keeper holds open.
    os.read(0, 1)
    os._exit(1)


def _relay_api(port: int) -> None:
    """Offer the API to the keeper, to pods, and to programs inside that use the host's kubeconfig."""
    for listener in (
        socket.create_server(API_SOCKET, family=socket.AF_UNIX, backlog=1024),
        socket.create_server((API_SERVICE_ADDRESS, 443)),
        socket.create_server((LOOPBACK, port)),
    ):
        relay(listener, partial(socket.create_connection, (NODE_ADDRESS, API_PORT)))


def _start(commands: Mapping[str, list[str]]) -> _Processes:
    env = {"PATH": f"{RUNTIME}/usr/bin:{RUNTIME}/usr/sbin:{SYSTEM_PATH}"}
    processes = {}
    for name, command in commands.items():
        with (LOGS / f"{name}.log").open("wb") as log:
            processes[name] = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
    return processes


def _reap_until_one_stops(processes: _Processes) -> str:
    """Collect the orphans that PID 1 inherits, such as containerd's shims."""
    ended = None
    while True:
        for name, process in processes.items():
            if process.pid == ended or process.returncode is not None:
                return name
        ended, _ = os.wait()


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
