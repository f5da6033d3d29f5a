"""``rank FOLDER LABEL PROGRAM...``: runs one rank, and passes its output and its exit to the pod's agent.

The agent's socket is in FOLDER. When the agent starts the rank, LABEL is the rank's number or the position's
name. A launcher starts it through rank.sh, and LABEL then says which: see `_LAUNCHERS`.
"""

from __future__ import annotations

import contextlib
import errno
import os
import resource
import select
import signal
import socket
import sys
import termios
import time
from typing import Mapping, Sequence

from .. import frames
from ..output.lines import Lines, tag_of
from . import rank_variables
from .children import exit_code_of
from .probe_folder import ProbeFolder

WRAPPER_NAME = "airflow-rank"
"""The name by which the agent tells this process from the program."""
_MPIRUN = "+mpirun"
_MPIRUN_WITH_OUTPUT = "+mpirun-with-output"
"""The user's options make mpirun route the rank's output, so only the exit is passed on."""
_TORCHRUN = "+torchrun"
"""DeepSpeed's launcher starts its ranks in the same way."""
_LAUNCHERS = (_MPIRUN, _MPIRUN_WITH_OUTPUT, _TORCHRUN)
_OUTPUT_VARIABLE = b"AIRFLOW_MPI_OUTPUT"
"""What the standard output and error are that a wrapper gives to the program of a pod."""
_CHUNK = 64 * 1024
_BATCH_SECONDS = 0.02
_USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class _Agent:
    """The connection to the pod's agent. A rank goes on if that has gone."""

    def __init__(self, folder: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(f"{folder}/ranks.socket")

    def started(self, label: str, pid: int, output: str) -> None:
        self._send({"kind": "started", "label": label, "pid": pid, "wrapper": os.getpid(), "output": output})

    def printed(self, text: bytes) -> None:
        """Empty text says that a line grows and does not end."""
        while len(text) > 2 * _CHUNK:
            end = text.rindex(b"\n", 0, 2 * _CHUNK) + 1
            self._send({"kind": "output"}, text[:end])
            text = text[end:]
        self._send({"kind": "output"}, text)

    def exited(self, code: int | None, peak_memory_bytes: int) -> None:
        """Returns when the lead lets the launcher know. Until then that leaves the other ranks alone."""
        self._send({"kind": "exited", "code": code, "memory": peak_memory_bytes})
        with contextlib.suppress(OSError):
            self._socket.recv(1)

    def _send(self, header: frames.Fields, payload: bytes = b"") -> None:
        with contextlib.suppress(OSError):
            self._socket.sendall(frames.encode(header, payload))


class _Copier:
    def __init__(self, label: str, sources: Sequence[int], agent: _Agent) -> None:
        self.streams = {source: Lines(tag_of(label)) for source in sources}
        self._agent = agent
        self._batch = bytearray()
        self._sent_at = 0.0

    def copy(self, *wakeup: int, wait: bool = True) -> bool:
        """Read once from each stream that has something. Returns whether any had."""
        ready = select.select([*self.streams, *wakeup], [], [], self._timeout() if wait else 0)[0]
        now = time.monotonic()
        for source in ready:
            self._read(source, now)
        growing = [lines for lines in self.streams.values() if lines.is_due(now)]
        for lines in growing:
            self._batch += lines.unfinished(now)
        is_due = len(self._batch) >= _CHUNK or (self._batch and now >= self._sent_at + _BATCH_SECONDS)
        if growing or is_due:
            self._send()
        return bool(ready)

    def flush(self) -> None:
        self._batch += b"".join(lines.close() for lines in self.streams.values())
        if self._batch:
            self._send()

    def _timeout(self) -> float | None:
        due = [lines.due for lines in self.streams.values() if lines.due]
        if self._batch:
            due.append(self._sent_at + _BATCH_SECONDS)
        return max(0.0, min(due) - time.monotonic()) if due else None

    def _read(self, source: int, now: float) -> None:
        try:
            data = os.read(source, _CHUNK)
        except OSError:
            data = b""  # A terminal ends with an error.
        if source not in self.streams:
            return
        if data:
            self._batch += self.streams[source].feed(data, now)
        else:
            self._batch += self.streams.pop(source).close()

    def _send(self) -> None:
        self._agent.printed(bytes(self._batch))
        self._batch = bytearray()
        self._sent_at = time.monotonic()


def _terminal() -> tuple[int, int]:
    """Both ends of a terminal that changes nothing, or of a pipe if the container allows none."""
    try:
        reader, writer = os.openpty()
    except OSError:
        return os.pipe()
    modes = termios.tcgetattr(writer)
    modes[1] &= ~termios.OPOST
    termios.tcsetattr(writer, termios.TCSANOW, modes)
    return reader, writer


def _start(argv: Sequence[str], env: Mapping[bytes, bytes], outputs: Sequence[int]) -> int:
    if pid := os.fork():
        return pid
    for to, own in enumerate(outputs, 1):
        os.dup2(own, to)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], list(argv), env)
    except OSError as error:
        if error.errno == errno.ENOEXEC:
            # A shell runs a script that has no first line to say so.
            os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *argv], env)
        is_missing = isinstance(error, FileNotFoundError)
        os.write(2, os.fsencode(f"{argv[0]}: {'command not found' if is_missing else error.strerror}\n"))
        os._exit(127 if is_missing else 126)


def _names(descriptors: Sequence[int]) -> list[str]:
    """Such as ``pipe:[1234]``."""
    return [os.readlink(f"/proc/self/fd/{descriptor}") for descriptor in descriptors]


def _ignore(numbers: Sequence[int]) -> None:
    """With a handler, so that no child inherits this."""
    for number in numbers:
        signal.signal(number, lambda *_: None)


def _run(folder: str, label: str, argv: Sequence[str], env: dict[bytes, bytes], *, copies: bool) -> int:
    agent = _Agent(folder)
    # The program's C library writes line by line only to a terminal, which Open MPI gives it.
    pipes = [_terminal() if os.isatty(1) else os.pipe(), os.pipe()] if copies else []
    parent = os.getppid()
    writers = [writer for _, writer in pipes]
    outputs = _names(writers or (1, 2))
    ProbeFolder(folder).set_variables(env, is_rank=label.isdigit())
    if b"PYTHON_EXEC" in env and not label.isdigit():
        env[_OUTPUT_VARIABLE] = os.fsencode(" ".join(outputs))
    pid = _start(argv, env, writers)
    for writer in writers:
        os.close(writer)
    wakeup, signals = os.pipe()
    os.set_blocking(signals, False)
    signal.set_wakeup_fd(signals)
    _ignore((signal.SIGCHLD, *_STOP_SIGNALS, *_USER_SIGNALS))
    # A launcher kills the rank's process group, whose last lines we have yet to read.
    with contextlib.suppress(OSError):
        os.setpgid(0, 0)
    agent.started(label, pid, outputs[0])

    copier = _Copier(label, [reader for reader, _ in pipes], agent)
    while True:
        ended, status, usage = os.wait4(pid, os.WNOHANG)
        if ended:
            break
        copier.copy(wakeup)
    # Something that the program has left behind may go on writing, so this takes no more than a pipe holds.
    for _ in range(64):
        if not copier.copy(wait=False):
            break
    copier.flush()
    if os.WIFSIGNALED(status):
        time.sleep(0.05)
    # If our parent has gone too, the launcher has killed both, and the rank is not at fault.
    agent.exited(exit_code_of(status) if os.getppid() == parent else None, 1024 * usage.ru_maxrss)
    if copier.streams and not os.fork():
        while copier.streams:
            copier.copy()
        copier.flush()
        os._exit(0)
    return exit_code_of(status)


def _stand_in_for_rank(child: int, launcher: str) -> int:
    """Be the process that the launcher watches and signals, and end as the rank has ended."""
    _ignore(_USER_SIGNALS)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if launcher == _TORCHRUN:
        _ignore(_STOP_SIGNALS)  # torchrun waits for its ranks to save their state.
    code = exit_code_of(os.waitpid(child, 0)[1])
    if code and "PMI_FD" in os.environ:
        _abort_hydra(int(os.environ["PMI_FD"]), code)
    # The signals from 17 on would not end this process.
    if 128 < code < 144:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if code - 128 != signal.SIGKILL:
            signal.signal(code - 128, signal.SIG_DFL)
        os.kill(os.getpid(), code - 128)
    return code


def _abort_hydra(descriptor: int, code: int) -> None:
    """Hydra lets the other ranks wait for ever for one that failed before it introduced itself."""
    with contextlib.suppress(OSError):
        os.write(descriptor, b"cmd=init pmi_version=1 pmi_subversion=1\n")
        if select.select([descriptor], [], [], 1)[0] and os.read(descriptor, 1024):
            os.write(descriptor, b"cmd=abort exitcode=%d\n" % code)


def _read_variables(path: str) -> dict[bytes, bytes]:
    with open(path, "rb") as file:
        entries = (entry.partition(b"=") for entry in file.read().split(b"\0"))
    return {name: value for name, _, value in entries if name}


def own_environment() -> dict[bytes, bytes]:
    """As it was given to this process. Python adds LC_CTYPE to ``os.environ``."""
    return _read_variables("/proc/self/environ")


def _rank_environment(folder: str) -> dict[bytes, bytes]:
    env = own_environment()
    with contextlib.suppress(FileNotFoundError):
        env.update(_read_variables(f"{folder}/other-variables"))
    env.setdefault(b"PYTHONFAULTHANDLER", b"1")
    # start.sh has set this. On a terminal Python writes whole lines, which is faster.
    if os.isatty(1) and env.get(b"PYTHONUNBUFFERED") == b"airflow-mpi":
        del env[b"PYTHONUNBUFFERED"]
    return env


def main(folder: str, label: str, *argv: str) -> int:
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write(WRAPPER_NAME)
    env = _rank_environment(folder)
    if label not in _LAUNCHERS:
        return _run(folder, label, argv, env, copies=True)
    if label == _TORCHRUN:
        argv = _launched_command(argv)
        del env[b"PYTHON_EXEC"]
        rank = os.environ["RANK"]
        # Where a script or a launcher sends the rank's output to a file or a pipe, it has to arrive there.
        copies = set(_names((1, 2))) <= set(os.fsdecode(env.pop(_OUTPUT_VARIABLE, b"")).split())
    else:
        rank = os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"]
        scripts = os.path.dirname(sys.argv[0])
        rank_variables.apply_changes(rank_variables.path_of(scripts, rank), env)
        copies = label != _MPIRUN_WITH_OUTPUT
    if child := os.fork():
        return _stand_in_for_rank(child, label)
    return _run(folder, rank, argv, env, copies=copies)


def _launched_command(argv: Sequence[str]) -> tuple[str, ...]:
    """A launcher has started us in place of its own Python, with the arguments for that."""
    with open(f"/proc/{os.getppid()}/cmdline", "rb") as file:
        python = os.fsdecode(file.read().partition(b"\0")[0])
    if not argv[0].startswith("--local_rank="):
        return (python, *argv)
    # DeepSpeed takes us for the script, and so puts the script's first argument before Python's options.
    end = 4 if argv[2] == "-m" else 3
    return (python, *argv[1:end], argv[0], *argv[end:])
