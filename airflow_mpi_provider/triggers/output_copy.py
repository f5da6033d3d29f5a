"""A job's output, kept in the triggerer across the job's restart.

A triggerer has one log file for each try, and starts it anew whenever the try defers to it again. So the next
trigger of that try in this process logs the earlier output once more. Another triggerer has its own file.
"""

import asyncio
import contextlib
from collections.abc import Callable
from tempfile import SpooledTemporaryFile

_IN_MEMORY = 32 * 1024
_KEEP_SECONDS = 86400
_kept: dict[str, "OutputCopy"] = {}


class OutputCopy:
    def __init__(self, reader: str) -> None:
        self._reader = reader
        self._file = SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._expiry: asyncio.TimerHandle | None = None

    @classmethod
    async def resume(cls, reader: str, output: Callable[[list[str]], None]) -> "OutputCopy":
        """Put out what was kept for this log, and go on copying."""
        copy = _kept.pop(reader, None) or cls(reader)
        if copy._expiry:
            copy._expiry.cancel()
        with contextlib.suppress(OSError):
            copy._file.seek(0)
            while lines := copy._file.readlines(_IN_MEMORY):
                output([line.decode(errors="replace").removesuffix("\n") for line in lines])
                await asyncio.sleep(0)
        return copy

    def add(self, lines: list[str]) -> None:
        with contextlib.suppress(OSError):  # A full disk is no reason to stop watching the job.
            self._file.write("".join(f"{line}\n" for line in lines).encode(errors="replace"))

    def keep(self) -> None:
        """For the trigger that follows the restart."""
        _kept[self._reader] = self
        self._expiry = asyncio.get_running_loop().call_later(_KEEP_SECONDS, _kept.pop, self._reader, None)
