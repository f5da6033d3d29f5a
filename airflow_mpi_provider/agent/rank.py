"""``rank LABEL FOLDER PROGRAM...``: runs one rank, and passes on its output and its exit.

They go to the pod's agent, whose socket is in FOLDER. Without one, they go to standard output for mpirun.
"""

from __future__ import annotations

import contextlib
import errno
import os
import select
import signal
import socket
import termios
import time
from typing import Mapping, Sequence

from . import messages
from .lines import CONTROL, Lines, for_mpirun

_CHUNK = 64 * 1024
_BATCH_SECONDS = 0.02
_TAIL = 12 * 1024
_MEANT_FOR_THE_PROGRAM = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class Printer:
    """Where there is no agent."""

    def __init__(self, label: str, through_mpirun: bool) -> None:
        self._through_mpirun = through_mpirun
        self._who = f"{label} {os.uname().nodename}" if label.isdigit() else None

    def started(self, pid: int) -> None:
        if self._who:
            self.output(CONTROL + f"rank-start {self._who}\n".encode())

    def output(self, text: bytes) -> None:
        rest = memoryview(for_mpirun(text) if self._through_mpirun else text)
        while rest:
            select.select([], [1], [])
            rest = rest[os.write(1, rest) :]

    def exited(self, code: int | None, tail: bytes) -> None:
        if code and self._who:
            self.output(CONTROL + f"rank-exit {self._who} {code}\n".encode())


class _ToAgent(Printer):
    def __init__(self, label: str, path: str) -> None:
        self._label = label
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(path)

    def started(self, pid: int) -> None:
        self._socket.sendall(messages.encode({"kind": "started", "label": self._label, "pid": pid}))

    def output(self, text: bytes) -> None:
        while text:
            end = text.rindex(b"\n", 0, 2 * _CHUNK) + 1
            self._socket.sendall(messages.encode({"kind": "output"}, text[:end]))
            text = text[end:]

    def exited(self, code: int | None, tail: bytes) -> None:
        """Returns when the lead knows. Until then mpirun does not, and so leaves the other ranks alone."""
        self._socket.sendall(messages.encode({"kind": "exited", "code": code}, tail))
        self._socket.recv(1)


class _Copier:
    def __init__(self, label: str, sources: Sequence[int], to: Printer) -> None:
        tag = f"[rank {label}] " if label.isdigit() else f"[{label}] "
        self.streams = {source: Lines(tag.encode()) for source in sources}
        self.tail = b""
        self._to, self._batch, self._sent_at = to, bytearray(), 0.0

    def copy(self, *wakeup: int, wait: bool = True) -> bool:
        """Read once from each stream that has something. Returns whether any had."""
        times = [lines.due for lines in self.streams.values() if lines.due]
        times += [self._sent_at + _BATCH_SECONDS] if self._batch else []
        timeout = max(0.0, min(times) - time.monotonic()) if times else None
        ready = select.select([*self.streams, *wakeup], [], [], timeout if wait else 0)[0]
        now = time.monotonic()
        for source in ready:
            try:
                data = os.read(source, _CHUNK)
            except OSError:
                data = b""  # How a terminal ends.
            if source in self.streams:
                self._batch += (
                    self.streams[source].feed(data, now) if data else self.streams.pop(source).close()
                )
        for lines in self.streams.values():
            self._batch += lines.unfinished(now)
        if len(self._batch) >= _CHUNK or now >= self._sent_at + _BATCH_SECONDS:
            self._send()
        return bool(ready)

    def flush(self) -> None:
        self._batch += b"".join(lines.close() for lines in self.streams.values())
        self._send()

    def _send(self) -> None:
        if self._batch:
            text, self._batch, self._sent_at = bytes(self._batch), bytearray(), time.monotonic()
            self.tail += text
            if len(self.tail) > _TAIL:
                self.tail = self.tail[-_TAIL:].partition(b"\n")[2]
            with contextlib.suppress(OSError):
                self._to.output(text)


def _channel(terminal: bool, folder: str | None) -> tuple[int, int]:
    """Both ends. A pipe has a name, by which `leftovers` in common.sh knows those that hold it open."""
    with contextlib.suppress(OSError):
        if terminal:
            reader, writer = os.openpty()
            modes = termios.tcgetattr(writer)
            modes[1] &= ~termios.OPOST
            termios.tcsetattr(writer, termios.TCSANOW, modes)
            return reader, writer
    with contextlib.suppress(OSError):
        if folder:
            path = f"{folder}/lines.{os.getpid()}"
            os.mkfifo(path)
            ends = os.open(path, os.O_RDONLY | os.O_NONBLOCK), os.open(path, os.O_WRONLY)
            os.unlink(path)
            return ends
    return os.pipe()


def _start(argv: Sequence[str], env: Mapping[bytes, bytes], stdout: int, stderr: int) -> int:
    if pid := os.fork():
        return pid
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], list(argv), env)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # A shell runs a script that has no first line to say so.
            os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *argv], env)
        missing = isinstance(error, FileNotFoundError)
        os.write(2, os.fsencode(f"{argv[0]}: {'command not found' if missing else error.strerror}\n"))
        os._exit(127 if missing else 126)


def run(
    label: str, argv: Sequence[str], env: Mapping[bytes, bytes], to: Printer, folder: str | None = None
) -> int:
    """Returns the exit code as a shell would give it."""
    # The program's C library writes line by line only to a terminal, which Open MPI gives it.
    (out, stdout), (err, stderr) = _channel(os.isatty(1), folder), _channel(False, folder)
    parent, pid = os.getppid(), _start(argv, env, stdout, stderr)
    os.close(stdout)
    os.close(stderr)
    wakeup, signals = os.pipe()
    os.set_blocking(signals, False)
    signal.set_wakeup_fd(signals)
    for number in (signal.SIGCHLD, *_MEANT_FOR_THE_PROGRAM):
        signal.signal(number, lambda *_: None)
    with contextlib.suppress(OSError):
        os.setpgid(0, 0)  # A launcher kills the rank's process group, whose last lines we have yet to read.
    with contextlib.suppress(OSError):
        to.started(pid)

    copier = _Copier(label, (out, err), to)
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        copier.copy(wakeup)
    # Something that the program left behind may go on writing, so this takes no more than a pipe holds.
    for _ in range(64):
        if not copier.copy(wait=False):
            break
    copier.flush()
    killed = os.WIFSIGNALED(ended[1])
    code = 128 + os.WTERMSIG(ended[1]) if killed else os.WEXITSTATUS(ended[1])
    if killed:
        time.sleep(0.05)
    with contextlib.suppress(OSError):
        # If our parent has gone too, the launcher has killed both, and the rank is not at fault.
        to.exited(code if os.getppid() == parent else None, copier.tail)
    if copier.streams and not os.fork():
        while copier.streams:
            copier.copy()
        copier.flush()
        os._exit(0)
    return code


def own_environment() -> dict[bytes, bytes]:
    """As it was given to this process. Python adds LC_CTYPE to ``os.environ``."""
    with open("/proc/self/environ", "rb") as file:
        entries = (entry.partition(b"=") for entry in file.read().split(b"\0"))
    return {name: value for name, _, value in entries if name}


def main(label: str, folder: str, *argv: str) -> int:
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write("rank.py")  # common.sh tells us from the program by this.
    path = f"{folder}/ranks.socket"
    to = _ToAgent(label, path) if os.path.exists(path) else Printer(label, through_mpirun=True)
    return run(label, argv, own_environment(), to, folder)
