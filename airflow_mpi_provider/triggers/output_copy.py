"""A job's output, kept in the triggerer's memory across the job's restart.

A triggerer has one log file for each try, and starts it anew whenever the try defers to it again. So the next
trigger of that try in this process logs the earlier output once more. Another triggerer has its own file.
"""

import asyncio
import io
from collections.abc import Callable
from weakref import WeakSet

MAX_JOB_BYTES = 8 * 1024 * 1024
MAX_TOTAL_BYTES = 64 * 1024 * 1024
"""Of all the copies in one process. The largest give way first."""
_REPLAY_BYTES = 32 * 1024
_KEEP_SECONDS = 86400


class OutputCopy:
    """The first and the last lines of the output, and how many lie between them."""

    def __init__(self, reader: str) -> None:
        self._reader = reader
        self._text = bytearray()
        self._gap_at = 0
        """Where in the text the omitted lines belong."""
        self._omitted_lines = 0
        self._expiry: asyncio.TimerHandle | None = None
        _budget.copies.add(self)

    @classmethod
    async def resume(cls, reader: str, output: Callable[[list[str]], None]) -> "OutputCopy":
        """Put out what was kept for this log, and go on copying."""
        copy = _kept.pop(reader, None) or cls(reader)
        if copy._expiry:
            copy._expiry.cancel()
        text = io.BytesIO(copy._with_notice())
        while lines := text.readlines(_REPLAY_BYTES):
            output([line.decode(errors="replace").removesuffix("\n") for line in lines])
            await asyncio.sleep(0)
        return copy

    @property
    def size(self) -> int:
        return len(self._text)

    def add(self, lines: list[str]) -> None:
        text = "".join(f"{line}\n" for line in lines).encode(errors="replace")
        self._text += text
        if self.size > MAX_JOB_BYTES:
            self.shorten(_with_headroom(MAX_JOB_BYTES))
        _budget.charge(len(text))

    def keep(self) -> None:
        """For the trigger that follows the restart."""
        _kept[self._reader] = self
        self._expiry = asyncio.get_running_loop().call_later(_KEEP_SECONDS, _kept.pop, self._reader, None)

    def shorten(self, limit: int) -> None:
        """Omit whole lines until it fits. The first lines get up to a quarter of the room."""
        if self.size <= limit:
            return
        text = self._text
        first_room = min(limit // 4, self._gap_at) if self._omitted_lines else limit // 4
        first_end = text.rfind(b"\n", 0, first_room) + 1
        last_room = limit - first_end
        last_start = max(self._gap_at, text.index(b"\n", self.size - last_room - 1) + 1)
        self._omitted_lines += text.count(b"\n", first_end, last_start)
        self._gap_at = first_end
        self._text = text[:first_end] + text[last_start:]

    def _with_notice(self) -> bytes:
        notice = (
            f"airflow-mpi: {self._omitted_lines:,} lines from before the restart are left out here. Airflow "
            "starts this log anew at a restart, and without remote logging the triggerer keeps only the "
            "first and the last lines.\n"
        )
        between = notice.encode() if self._omitted_lines else b""
        return b"".join((self._text[: self._gap_at], between, self._text[self._gap_at :]))


class _Budget:
    """Keeps the copies of this process within `MAX_TOTAL_BYTES`."""

    def __init__(self) -> None:
        self.copies: WeakSet[OutputCopy] = WeakSet()
        self._charged = 0
        """No less than the copies hold. Those that have gone or shrunk count until the limit is reached."""

    def charge(self, size: int) -> None:
        self._charged += size
        if self._charged <= MAX_TOTAL_BYTES:
            return
        copies = sorted(self.copies, key=lambda copy: copy.size)
        room = _with_headroom(MAX_TOTAL_BYTES)
        # Each gets an equal share of the room that the smaller ones have left.
        for done, copy in enumerate(copies):
            copy.shorten(room // (len(copies) - done))
            room -= copy.size
        self._charged = sum(copy.size for copy in copies)


def _with_headroom(limit: int) -> int:
    """Shortening to less than the limit spares doing it again for each new line."""
    return limit * 3 // 4


_budget = _Budget()
_kept: dict[str, OutputCopy] = {}
