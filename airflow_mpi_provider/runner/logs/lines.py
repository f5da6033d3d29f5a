"""From a container's timestamped log, read in any number of overlapping parts, to each whole line once."""

import re
from typing import NamedTuple

from airflow_mpi_provider._python import parse_time
from airflow_mpi_provider.job.stored.status import Cursor

MAX_LINE_BYTES = 48 * 1024
"""Longer lines are cut. A ``::result::`` line of the greatest size fits, with a prefix."""
_CUT = b" [line cut]"
_SECOND = len("2026-01-01T00:00:00")
_TIMESTAMP = re.compile(rb"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{9}(?:Z|[+-]\d\d:\d\d)")


Position = tuple[bytes, int]
"""A `Cursor` in a form that can be compared: a later line never has a smaller one."""


class Line(NamedTuple):
    timestamp: bytes
    text: str
    position: Position
    """How far the log has been read once this line has. It is the same for every reader."""


def position_of(cursor: Cursor | None) -> Position:
    """Without a cursor, the position before the first line."""
    return (cursor.timestamp.encode(), cursor.count) if cursor else (b"", 0)


def unix_time(timestamp: bytes | str) -> float:
    return parse_time(timestamp if isinstance(timestamp, str) else timestamp.decode()).timestamp()


class LogLines:
    def __init__(self, cursor: Cursor | None = None) -> None:
        self._timestamp, self._count = position_of(cursor)
        self._partial = b""
        self._overflowed = False
        self._repeats = 0
        self.gap: tuple[str, str] | None = None
        """Set to the two timestamps between which lines are missing; the reader resets it."""

    @property
    def cursor(self) -> Cursor | None:
        return Cursor(timestamp=self._timestamp.decode(), count=self._count) if self._count else None

    def reopen(self) -> str | None:
        """Prepare for a new stream, and return the timestamp from which it must start."""
        self._partial = b""
        self._overflowed = False
        self._repeats = self._count
        return self._timestamp.decode() or None

    def feed(self, chunk: bytes) -> list[Line]:
        """The new lines that this chunk completes."""
        if self._overflowed:
            _, newline, rest = chunk.partition(b"\n")
            self._overflowed = not newline
            chunk = newline + rest
        *complete, partial = (self._partial + chunk).split(b"\n")
        if len(partial) > MAX_LINE_BYTES and not self._overflowed:
            timestamp, _, text = partial.partition(b" ")
            # A progress bar redraws itself without ever ending its line.
            text = text[text.rfind(b"\r", 0, -1) + 1 :]
            self._overflowed = len(text) > MAX_LINE_BYTES
            partial = timestamp[:64] + b" " + text[: MAX_LINE_BYTES + 1]
        self._partial = partial
        return [line for raw in complete if (line := self._take(raw))]

    def close(self) -> list[Line]:
        """The last line of a log that ends without a newline."""
        return self.feed(b"\n") if self._partial else []

    def _take(self, raw: bytes) -> Line | None:
        timestamp, _, text = raw.partition(b" ")
        if not _TIMESTAMP.fullmatch(timestamp):
            return None  # The kubelet's own complaint, which it sends in place of a log.
        # Standard output and error are stamped separately, so a line can be older than the one before it.
        # A new stream starts at a whole second, and repeats such a line if it lies in that second.
        same_second = timestamp[:_SECOND] == self._timestamp[:_SECOND]
        if self._repeats:
            if timestamp <= self._timestamp:
                has_reached_cursor = same_second and self._repeats < self._count
                if timestamp == self._timestamp or has_reached_cursor:
                    self._repeats -= 1
                return None
            self._repeats = 0
            self.gap = (self._timestamp.decode(), timestamp.decode())
        if timestamp > self._timestamp:
            self._timestamp = timestamp
            self._count = 1
        elif same_second:
            self._count += 1
        if b"\r" in text:
            text = text.rstrip(b"\r").rpartition(b"\r")[2]
        if len(text) > MAX_LINE_BYTES:
            text = text[:MAX_LINE_BYTES] + _CUT
        return Line(timestamp, text.decode(errors="replace"), (self._timestamp, self._count))
