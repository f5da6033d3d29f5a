"""Where a Python rank is, from the dump that PYTHONFAULTHANDLER makes it print on SIGABRT. That ends it."""

from __future__ import annotations

import contextlib
import os
import re
import resource
import signal

from ..hangs import Frame
from .process_table import ProcessTable, send_signal
from .secret_files import SecretFiles, read_text

_FRAME = re.compile(r'  File "(.{1,500})", line (\d{1,9}) in (.{1,200})$')
_THREAD = re.compile(r"(?:Current thread|Thread) 0x|Stack \(most recent")
_MAX_FRAMES = 30
_MAX_TEXT = 200


def python_at_or_below(table: ProcessTable, program: int) -> int | None:
    """The program if it is Python, or else the first Python that it has started."""
    for pid in (program, *(each.pid for each in table.below(program))):
        with contextlib.suppress(OSError):
            if os.path.basename(os.readlink(f"/proc/{pid}/exe")).startswith(("python", "platform-python")):
                return pid
    return None


class Target:
    """The Python process of one rank."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._folder = os.readlink(f"/proc/{pid}/cwd")
        with open(f"/proc/{pid}/cmdline", errors="replace") as file:
            words = file.read().split("\0")
        self._program = words[words.index("-c") + 1] if "-c" in words[:-1] else ""

    def abort(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            # Unlike 0, this limit also keeps the kernel from piping a core to the node's handler.
            resource.prlimit(self.pid, resource.RLIMIT_CORE, (1, 1))
        send_signal(self.pid, signal.SIGABRT)
        send_signal(self.pid, signal.SIGCONT)

    def stack(self, dump: bytes, secret_files: SecretFiles) -> list[Frame]:
        """The main thread's, which is printed last. The innermost frame comes first."""
        frames: list[re.Match[str]] = []
        for line in dump.decode(errors="replace").splitlines():
            if _THREAD.search(line):
                frames = []
            elif frame := _FRAME.search(line):
                frames.append(frame)
        return [self._frame(each[1], int(each[2]), each[3], secret_files) for each in frames[:_MAX_FRAMES]]

    def _frame(self, path: str, number: int, function: str, secret_files: SecretFiles) -> Frame:
        source = self._program if path == "<string>" else read_text(os.path.join(self._folder, path))
        text = "".join(source.split("\n")[number - 1 : number]).strip()
        return Frame(path, number, function, text[:_MAX_TEXT], secret_files.hold(text, source))
