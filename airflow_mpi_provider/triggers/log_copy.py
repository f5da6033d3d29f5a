"""What a trigger has written to the task log, kept in the triggerer's memory across the job's restart.

A triggerer has one log file for each try, and empties it whenever the try defers to it again. So the next
trigger of that try in this process logs the earlier records once more. Another triggerer has its own file.

A copy is a single byte string, so that its size is the memory that it takes. Each line starts with a header
that holds the level and the time of its record. Consecutive lines with the same header are one record.
"""

import asyncio
import io
import itertools
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from weakref import WeakSet

from airflow_mpi_provider._airflow.compat.task_log import TaskLog

MAX_JOB_BYTES = 8 * 1024 * 1024
MAX_TOTAL_BYTES = 64 * 1024 * 1024
"""The limit for all the copies in one process. The largest copies are shortened first."""
_LEVEL_DIGITS = 2
_TIME_DIGITS = 13
"""The time is in microseconds, as a hexadecimal number."""
_HEADER_BYTES = _LEVEL_DIGITS + _TIME_DIGITS
_KEEP_SECONDS = 86400


@dataclass(frozen=True, slots=True)
class LogRecord:
    level: int
    """One of the levels of `logging`."""
    at: float
    """The Unix time at which it was first logged."""
    text: str


class LogCopy:
    """The first and the last lines of a task log, and how many lie between them."""

    def __init__(self, reader: str) -> None:
        """:param reader: names the task log."""
        self._reader = reader
        self._lines = bytearray()
        self._omitted_lines = 0
        self._gap_offset = 0
        """Where in ``_lines`` the omitted lines belong."""
        self._gap_time = 0.0
        """The time of one of the omitted lines. Airflow sorts a log by time, so the notice needs one."""
        self._expiry: asyncio.TimerHandle | None = None
        _budget.copies.add(self)

    @classmethod
    async def resume(cls, reader: str, replay: Callable[[LogRecord], None]) -> "LogCopy":
        """Replay what was kept of this log, and return the copy that continues it."""
        copy = _kept.pop(reader, None)
        if copy is None:
            return cls(reader)
        if copy._expiry:
            copy._expiry.cancel()
        for record in copy._records():
            replay(record)
            # All triggers share the event loop.
            await asyncio.sleep(0)
        return copy

    @property
    def size(self) -> int:
        return len(self._lines)

    def add(self, record: LogRecord) -> None:
        lines = _encode(record)
        self._lines += lines
        if self.size > MAX_JOB_BYTES:
            self.shorten(_with_headroom(MAX_JOB_BYTES))
        _budget.charge(len(lines))

    def keep(self) -> None:
        """Keep this copy for the trigger that follows the restart."""
        _kept[self._reader] = self
        self._expiry = asyncio.get_running_loop().call_later(_KEEP_SECONDS, _kept.pop, self._reader, None)

    def shorten(self, limit: int) -> None:
        """Omit whole lines until the copy fits. The first lines get up to a quarter of the room."""
        if self.size <= limit:
            return
        lines = self._lines
        first_room = limit // 4
        if self._omitted_lines:
            # There is only one gap, so the new one has to include the old one.
            first_room = min(first_room, self._gap_offset)
        first_end = lines.rfind(b"\n", 0, first_room) + 1
        last_room = limit - first_end
        last_start = lines.index(b"\n", self.size - last_room - 1) + 1
        last_start = max(last_start, self._gap_offset)
        self._omitted_lines += lines.count(b"\n", first_end, last_start)
        self._gap_offset = first_end
        self._gap_time = _time_in(bytes(lines[first_end : first_end + _HEADER_BYTES]))
        self._lines = lines[:first_end] + lines[last_start:]

    def _records(self) -> Iterator[LogRecord]:
        # Another job's output can shorten this copy during the replay, so all of it is read at once.
        with memoryview(self._lines) as lines:
            first = bytes(lines[: self._gap_offset])
            last = bytes(lines[self._gap_offset :])
        notices = [self._notice_of_gap()] if self._omitted_lines else []
        return itertools.chain(_decode(first), notices, _decode(last))

    def _notice_of_gap(self) -> LogRecord:
        text = (
            f"airflow-mpi: {self._omitted_lines:,} lines from before the restart are left out here. Airflow "
            "starts this log anew at a restart, and without remote logging the triggerer keeps only the "
            "first and the last lines."
        )
        return LogRecord(logging.INFO, self._gap_time, text)


class CopyingLog:
    """A task log that also adds each of its records to a copy."""

    def __init__(self, log: TaskLog, copy: LogCopy) -> None:
        self._log = log
        self._copy = copy

    def info(self, template: str, /, *values: object) -> None:
        self._add_to_copy(logging.INFO, template % values)
        self._log.info(template, *values)

    def warning(self, template: str, /, *values: object) -> None:
        self._add_to_copy(logging.WARNING, template % values)
        self._log.warning(template, *values)

    def error(self, template: str, /, *values: object) -> None:
        self._add_to_copy(logging.ERROR, template % values)
        self._log.error(template, *values)

    def _add_to_copy(self, level: int, text: str) -> None:
        self._copy.add(LogRecord(level, time.time(), text))


def _encode(record: LogRecord) -> bytes:
    microseconds = round(record.at * 1_000_000)
    header = f"{record.level:0{_LEVEL_DIGITS}d}{microseconds:0{_TIME_DIGITS}x}"
    text = record.text.replace("\n", f"\n{header}")
    return f"{header}{text}\n".encode(errors="replace")


def _decode(lines: bytes) -> Iterator[LogRecord]:
    for header, lines_of_record in itertools.groupby(io.BytesIO(lines), lambda line: line[:_HEADER_BYTES]):
        encoded = b"".join(line[_HEADER_BYTES:] for line in lines_of_record)
        text = encoded.decode(errors="replace").removesuffix("\n")
        level = int(header[:_LEVEL_DIGITS])
        yield LogRecord(level, _time_in(header), text)


def _time_in(header: bytes) -> float:
    return int(header[_LEVEL_DIGITS:], 16) / 1_000_000


class _Budget:
    """Keeps the copies of this process within `MAX_TOTAL_BYTES`."""

    def __init__(self) -> None:
        self.copies: WeakSet[LogCopy] = WeakSet()
        self._charged = 0
        """An upper bound on the size of all copies. It is corrected only when it reaches the limit."""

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
    """A copy is shortened to less than its limit, so that it need not be shortened for each new line."""
    return limit * 3 // 4


_budget = _Budget()
_kept: dict[str, LogCopy] = {}
