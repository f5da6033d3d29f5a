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
# The channels of Kubernetes' exec protocol. The first byte of each message names its channel.
_STDIN = 0
_STDOUT = 1
_STDERR = 2
_STATUS = 3
_SIZE = 4
_CLOSE = 255

_NO_SUCH_RANK = 99
_PODS_SEARCHED_AT_ONCE = 16
# This script finds the first process that has the rank's variable and is not one of our wrappers. It runs its
# arguments with that process's environment and folder. It needs none of our files in the pod.
_AS_RANK = rf"""
rank=$1
shift
for folder in $(printf '%s\n' /proc/[0-9]* | sort -t / -k 3n); do
    case $(cat $folder/comm 2>/dev/null) in rank.sh | rank.py | airflow-rank) continue ;; esac
    [ $folder != /proc/$$ ] && tr '\0' '\n' 2>/dev/null <$folder/environ |
        grep -Eqx "(OMPI_COMM_WORLD_RANK|PMI_RANK|RANK|DMLC_WORKER_ID)=$rank" || continue
    cd "$(readlink $folder/cwd)"
    eval "set -- $(sed -z "s/'/'\\\\''/g;s/.*/'&' /" $folder/environ | tr -d '\0') TERM=\"\$TERM\" \"\$@\""
    exec env -i "$@"
done
exit {_NO_SUCH_RANK}
"""
_SHELL = ("sh", "-c", 'exec "$(command -v bash || echo sh)"')


async def exec(arguments: Namespace) -> int:
    async with inputs.cluster(arguments.conn_id) as backend:
        ref = await named(backend, arguments.name, arguments)
        snapshot = await backend.read(ref)
        running = [pod for pod in snapshot.pods if pod.main.state == "running"]
        pod = await _pod_of_rank(backend, ref.namespace, running, arguments.rank)
        if pod is not None:
            command = _as_rank(arguments.rank, arguments.command or _SHELL)
            return await while_read(_run(backend, ref.namespace, pod, command, attached=True))
    raise InvalidJobError(f"Rank {arguments.rank} of job {ref.name} does not run. Try `airflow-mpi why`.")


def _as_rank(rank: int, command: Sequence[str]) -> tuple[str, ...]:
    return ("sh", "-c", _AS_RANK, "sh", str(rank), *command)


async def _pod_of_rank(
    backend: KubernetesBackend, namespace: str, pods: Sequence[Pod], rank: int
) -> Pod | None:
    probe = _as_rank(rank, ["true"])
    for start in range(0, len(pods), _PODS_SEARCHED_AT_ONCE):
        batch = pods[start : start + _PODS_SEARCHED_AT_ONCE]
        exit_codes = await asyncio.gather(*(_run(backend, namespace, pod, probe) for pod in batch))
        if 0 in exit_codes:
            return batch[exit_codes.index(0)]
    return None


async def _run(
    backend: KubernetesBackend, namespace: str, pod: Pod, command: Sequence[str], *, attached: bool = False
) -> int:
    terminal = attached and sys.stdin.isatty() and sys.stdout.isatty()
    flags = {"stdin": attached, "stdout": True, "stderr": not terminal, "tty": terminal}
    params = [("container", pod.main.name), *(("command", word) for word in command)]
    params += [(name, "true") for name, wanted in flags.items() if wanted]
    path = _EXEC.path(namespace, pod.name)
    action = describe("get and create", _EXEC, namespace)
    async with backend.client.http.channels(path, action, params) as socket:
        with contextlib.ExitStack() as stack:
            if attached:
                stack.enter_context(_forwarding_input(socket, terminal=terminal))
            async for message in socket:
                channel = message.data[0]
                data = message.data[1:]
                if channel == _STATUS and data:
                    return _exit_code(json.loads(data))
                if attached and channel in (_STDOUT, _STDERR):
                    stream = (sys.stdout if channel == _STDOUT else sys.stderr).buffer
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

    def send(channel: int, data: bytes) -> None:
        asyncio.run_coroutine_threadsafe(socket.send_bytes(bytes([channel]) + data), loop)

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
