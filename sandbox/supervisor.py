"""PID 1 of the sandbox's namespaces: it starts the components and ends when any of them does."""

import os
import socket
import sys
from functools import partial
from threading import Thread

from sandbox import components, processes
from sandbox.credentials import Credentials
from sandbox.isolation import isolate
from sandbox.layout import API_PORT, API_SERVICE_ADDRESS, API_SOCKET, LOGS, LOOPBACK, NODE_ADDRESS, PKI, RUN
from sandbox.node import FIRST
from sandbox.relay import relay
from sandbox.system import wait_until


def main(port: int) -> str:
    """Run the cluster, and return why it ended."""
    Thread(target=_end_with_keeper, daemon=True).start()
    isolate(FIRST)
    os.chdir(RUN)
    _relay_api(port)
    components.write_configuration()
    started = processes.start(components.SERVERS, LOGS)

    def settled() -> bool:
        stopped = any(process.poll() is not None for process in started.values())
        return stopped or bool(Credentials(PKI).read(f"{components.API_URL}/readyz"))

    wait_until(settled, "the API server")
    started |= processes.start(components.API_CLIENTS, LOGS)
    return processes.reap_until_one_stops(started, LOGS)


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


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
