"""The lines of a Python rank's stack.

A rank whose probe is absent or cannot run still prints its stack on SIGABRT, for PYTHONFAULTHANDLER. That
ends it.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import resource
import signal
from typing import TYPE_CHECKING, Iterable, Sequence

from ..hangs import Frame
from ..probe import valid_text
from .process_table import ProcessTable, send_signal

if TYPE_CHECKING:
    from .secret_files import SecretFiles

_FRAME = r'  File "(.{1,500})", line (\d{1,9}) in (.{1,200})$'
_THREAD = r"(?:Current thread|Thread) 0x|Stack \(most recent"
_MAX_FRAMES = 30
_MAX_TEXT = 200
_MAX_KNOWN_LINES = 4096


def python_at_or_below(table: ProcessTable, program: int) -> int | None:
    """The program if it is Python, or else the first Python that it has started."""
    processes = (table.by_pid.get(program), *table.below(program))
    return next((each.pid for each in processes if each and each.is_python), None)


class Source:
    """Finds the text of the lines that one Python process runs."""

    def __init__(self, pid: int, folder: str) -> None:
        self._folder = folder
        words: list[str] = []
        with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", errors="replace") as file:
            words = file.read().split("\0")
        self._program = words[words.index("-c") + 1] if "-c" in words[:-1] else ""

    def frames(self, stack: Sequence[tuple[str, int, str]], secret_files: SecretFiles | None) -> list[Frame]:
        """:param secret_files: without them, every line counts as secret."""
        frames = []
        for path, number, function in stack:
            text = next(itertools.islice(self._lines(path), number - 1, None), "") if number > 0 else ""
            is_secret = secret_files is None or secret_files.hold(text, self._lines(path))
            frames.append(Frame(path, number, function, text.strip()[:_MAX_TEXT], is_secret))
        return frames

    def origin(self, path: str) -> str:
        """The same for processes in which this path stands for the same text."""
        return self._program if path == "<string>" else self._folder

    def _lines(self, path: str) -> Iterable[str]:
        from .secret_files import read_lines

        return (
            self._program.split("\n") if path == "<string>" else read_lines(os.path.join(self._folder, path))
        )


class KnownLines:
    """The lines that a pod's samples have shown. Ranks keep to few lines, so their files are seldom read."""

    def __init__(self, secret_mounts: Sequence[str]) -> None:
        self._secret_mounts = secret_mounts
        self._secret_files: SecretFiles | None = None
        self._frames: dict[tuple[str, tuple[str, int, str]], Frame] = {}

    def frames(self, source: Source, stack: Sequence[tuple[str, int, str]]) -> list[Frame]:
        return [self._frame(source, line) for line in stack]

    def _frame(self, source: Source, line: tuple[str, int, str]) -> Frame:
        from .secret_files import SecretFiles

        key = (source.origin(line[0]), line)
        if key not in self._frames:
            if len(self._frames) >= _MAX_KNOWN_LINES:
                self._frames.clear()
            self._secret_files = self._secret_files or SecretFiles(self._secret_mounts)
            [frame] = source.frames([line], self._secret_files)
            self._frames[key] = frame._replace(
                path=valid_text(frame.path), function=valid_text(frame.function)
            )
        return self._frames[key]


class Target:
    """The Python process of one rank."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._source = Source(pid, os.readlink(f"/proc/{pid}/cwd"))

    def abort(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            # Unlike 0, this limit also keeps the kernel from piping a core to the node's handler.
            resource.prlimit(self.pid, resource.RLIMIT_CORE, (1, 1))
        send_signal(self.pid, signal.SIGABRT)
        send_signal(self.pid, signal.SIGCONT)

    def stack(self, dump: bytes, secret_files: SecretFiles) -> list[Frame]:
        """The main thread's, which is printed last. The innermost frame comes first."""
        stack: list[tuple[str, int, str]] = []
        for line in dump.decode(errors="replace").splitlines():
            if re.search(_THREAD, line):
                stack = []
            elif frame := re.search(_FRAME, line):
                stack.append((frame[1], int(frame[2]), frame[3]))
        return self._source.frames(stack[:_MAX_FRAMES], secret_files)
