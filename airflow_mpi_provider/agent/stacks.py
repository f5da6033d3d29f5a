"""Where a Python rank is, from the dump that PYTHONFAULTHANDLER makes it print on SIGABRT. That ends it."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import resource
import signal
from typing import List, Tuple

from .processes import descendants, send_signal

Frame = Tuple[str, int, str, str]
"""The file, line number, function and text of the line."""
Stack = List[Frame]
"""The innermost frame comes first."""

_FRAME = re.compile(r'  File "(.{1,500})", line (\d{1,9}) in (.{1,200})$')
_THREAD = re.compile(r"(?:Current thread|Thread) 0x|Stack \(most recent")
_MAX_FRAMES = 30


class Target:
    """The Python process of one rank."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._folder = os.readlink(f"/proc/{pid}/cwd")
        with open(f"/proc/{pid}/cmdline", errors="replace") as file:
            words = file.read().split("\0")
        self._program = words[words.index("-c") + 1] if "-c" in words[:-1] else ""

    @classmethod
    def below(cls, program: int) -> Target | None:
        """The program, or the first Python that it has started."""
        for pid in (program, *descendants(program, set())):
            with contextlib.suppress(OSError):
                if os.path.basename(os.readlink(f"/proc/{pid}/exe")).startswith(
                    ("python", "platform-python")
                ):
                    return cls(pid)
        return None

    def abort(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            # Unlike 0, this limit also keeps the kernel from piping a core to the node's handler.
            resource.prlimit(self.pid, resource.RLIMIT_CORE, (1, 1))
        send_signal(self.pid, signal.SIGABRT)
        send_signal(self.pid, signal.SIGCONT)

    def stack(self, dump: str) -> Stack:
        """The main thread's, which is printed last."""
        frames: list[re.Match[str]] = []
        for line in dump.splitlines():
            if _THREAD.search(line):
                frames = []
            elif frame := _FRAME.search(line):
                frames.append(frame)
        return [
            (each[1], int(each[2]), each[3], self._text(each[1], int(each[2])))
            for each in frames[:_MAX_FRAMES]
        ]

    def _text(self, path: str, number: int) -> str:
        try:
            with open(os.path.join(self._folder, path), errors="replace") as file:
                lines = list(itertools.islice(file, number))
        except OSError:
            lines = self._program.splitlines() if path == "<string>" else []
        return "".join(lines[number - 1 : number]).strip()[:200]
