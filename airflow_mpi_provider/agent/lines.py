"""From the pieces that a process writes to whole lines."""

from __future__ import annotations

CONTROL = b"::airflow-mpi::"
ALIVE = CONTROL + b"alive\n"
"""Stands for a line that grows and does not end."""
MAX_LINE = 40 * 1024
"""A longer line is continued on the next. The largest result fits."""
FILLER = b"\x16"
"""A byte that the reader of the log drops. See `for_mpirun`."""
_REDRAW_SECONDS = 3.0


class Lines:
    """One stream of one process."""

    def __init__(self, tag: bytes) -> None:
        self._tag = tag
        self._begun = b""
        self._shown_at = 0.0
        self.due: float | None = None
        """When `unfinished` has something to say."""

    def feed(self, data: bytes, now: float) -> bytes:
        """The lines that this data ends, each behind the tag."""
        ended, newline, begun = (self._begun + data).rpartition(b"\n")
        text = self._tagged(ended) if newline else b""
        # Of a progress bar, only the latest state is kept.
        begun = begun[max(0, begun.rfind(b"\r", 0, len(begun.rstrip(b"\r")))) :]
        *full, begun = _pieces(begun.rstrip(b"\r") + b"\r" if begun.endswith(b"\r") else begun)
        self._begun = begun
        if not begun:
            self.due = None
        elif self.due is None:
            self.due = max(now + 1, self._shown_at + _REDRAW_SECONDS)
        return text + b"".join(map(self._tagged, full))

    def unfinished(self, now: float) -> bytes:
        """A progress bar's state, every few seconds. Any other line waits for its end."""
        if self.due is None or now < self.due:
            return b""
        self.due, self._shown_at = None, now
        return self._tagged(self._begun) if b"\r" in self._begun else ALIVE

    def close(self) -> bytes:
        begun, self._begun, self.due = self._begun, b"", None
        return self._tagged(begun) if begun.strip(b"\r") else b""

    def _tagged(self, text: bytes) -> bytes:
        if b"\r" in text or len(text) > MAX_LINE:
            drawn = (line.rstrip(b"\r").rpartition(b"\r")[2] for line in text.split(b"\n"))
            text = b"\n".join(piece for line in drawn for piece in _pieces(line))
        return self._tag + text.replace(b"\n", b"\n" + self._tag) + b"\n"


def _pieces(line: bytes) -> list[bytes]:
    pieces = []
    while len(line) > MAX_LINE:
        end = MAX_LINE
        while line[end] & 0xC0 == 0x80 and end > MAX_LINE - 3:  # Not inside a character of UTF-8.
            end -= 1
        pieces.append(line[:end])
        line = line[end:]
    return [*pieces, line]


def for_mpirun(text: bytes) -> bytes:
    """Whole lines, in a form that survives mpirun's tags. rank.sh does the same where there is no Python.

    Open MPI 4 drops the end of what it has read if its tags more than double that, so no line is shorter than
    a tag. And nothing in a line looks like a tag, which the reader would take for another rank's.
    """
    return text.replace(b"]<", b"]" + FILLER + b"<").replace(b"\n", FILLER * 12 + b"\n")
