"""``airflow-mpi exec``: a command with the environment and folder of one of a job's ranks."""

import asyncio
import contextlib
import json
import os
import signal
import sys
import termios
import threading
import tty
from argparse import Namespace
from collections.abc import Iterator, Sequence

import aiohttp

from airflow_mpi_provider.cli import inputs
from airflow_mpi_provider.cli.cluster_commands import named
from airflow_mpi_provider.cli.pipes import while_read
from airflow_mpi_provider.exceptions import ClusterError, InvalidJobError
from airflow_mpi_provider.kubernetes.backend.backend import KubernetesBackend
from airflow_mpi_provider.kubernetes.client.resources import Resource, describe
from airflow_mpi_provider.kubernetes.states.snapshot import Pod

_EXEC = Resource("v1", "pods/exec")
_STDIN, _STDOUT, _STDERR, _STATUS, _SIZE, _CLOSE = 0, 1, 2, 3, 4, 255
_ABSENT = 99
_AT_ONCE = 16
# The first process with that rank's variable that is not one of ours. It needs nothing of ours in the pod.
_AS_RANK = rf"""
rank=$1
shift
for folder in $(printf '%s\n' /proc/[0-9]* | sort -t / -k 3n); do
    case $(cat $folder/comm 2>/dev/null) in rank.sh | rank.py) continue ;; esac
    [ $folder != /proc/$$ ] && tr '\0' '\n' 2>/dev/null <$folder/environ |
        grep -Eqx "(OMPI_COMM_WORLD_RANK|PMI_RANK|RANK|DMLC_WORKER_ID)=$rank" || continue
    cd "$(readlink $folder/cwd)"
    eval "set -- $(sed -z "s/'/'\\\\''/g;s/.*/'&' /" $folder/environ | tr -d '\0') TERM=\"\$TERM\" \"\$@\""
    exec env -i "$@"
done
exit {_ABSENT}
"""
_SHELL = ("sh", "-c", 'exec "$(command -v bash || echo sh)"')


async def exec(arguments: Namespace) -> int:
    async with inputs.cluster(arguments.conn_id) as backend:
        ref = await named(backend, arguments.name, arguments)
        pods = [pod for pod in (await backend.read(ref)).pods if pod.main.state == "running"]
        line = ("sh", "-c", _AS_RANK, "sh", str(arguments.rank))
        for start in range(0, len(pods), _AT_ONCE):
            some = pods[start : start + _AT_ONCE]
            codes = await asyncio.gather(
                *(_run(backend, ref.namespace, pod, (*line, "true")) for pod in some)
            )
            if 0 in codes:
                command = (*line, *(arguments.command or _SHELL))
                pod = some[codes.index(0)]
                return await while_read(_run(backend, ref.namespace, pod, command, attached=True))
    raise InvalidJobError(f"Rank {arguments.rank} of job {ref.name} does not run. Try `airflow-mpi why`.")


async def _run(
    backend: KubernetesBackend, namespace: str, pod: Pod, command: Sequence[str], *, attached: bool = False
) -> int:
    terminal = attached and sys.stdin.isatty() and sys.stdout.isatty()
    flags = {"stdin": attached, "stdout": True, "stderr": not terminal, "tty": terminal}
    params = [("container", pod.main.name), *(("command", word) for word in command)]
    params += [(name, "true") for name, wanted in flags.items() if wanted]
    path, action = _EXEC.path(namespace, pod.name), describe("get and create", _EXEC, namespace)
    async with backend.client.http.channels(path, action, params) as socket:
        with _forwarding_input(socket, terminal=terminal) if attached else contextlib.nullcontext():
            async for message in socket:
                number, data = message.data[0], message.data[1:]
                if number == _STATUS and data:
                    return _exit_code(json.loads(data))
                if attached and number in (_STDOUT, _STDERR):
                    stream = (sys.stdout if number == _STDOUT else sys.stderr).buffer
                    stream.write(data)
                    stream.flush()
    raise ClusterError(f"The connection to pod {pod.name} broke.")


def _exit_code(status: dict[str, object]) -> int:
    match status:
        case {"status": "Success"}:
            return 0
        case {"details": {"causes": [{"reason": "ExitCode", "message": str() as code}]}}:
            return int(code)
    raise ClusterError(f"The command could not be run: {status.get('message')}")


@contextlib.contextmanager
def _forwarding_input(socket: aiohttp.ClientWebSocketResponse, *, terminal: bool) -> Iterator[None]:
    loop = asyncio.get_running_loop()

    def send(number: int, data: bytes) -> None:
        asyncio.run_coroutine_threadsafe(socket.send_bytes(bytes([number]) + data), loop)

    def copy() -> None:
        with contextlib.suppress(OSError, RuntimeError):
            while data := os.read(0, 32 * 1024):
                asyncio.run_coroutine_threadsafe(socket.send_bytes(bytes([_STDIN]) + data), loop).result()
            if socket.protocol == "v5.channel.k8s.io":
                send(_CLOSE, bytes([_STDIN]))

    def resize() -> None:
        width, height = os.get_terminal_size()
        send(_SIZE, json.dumps({"Width": width, "Height": height}).encode())

    modes = termios.tcgetattr(0) if terminal else None
    try:
        if terminal:
            tty.setraw(0, termios.TCSADRAIN)  # What was typed ahead is kept.
            resize()
            loop.add_signal_handler(signal.SIGWINCH, resize)
        threading.Thread(target=copy, daemon=True).start()
        yield
    finally:
        if modes:
            termios.tcsetattr(0, termios.TCSADRAIN, modes)
