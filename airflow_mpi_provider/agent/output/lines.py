"""From the pieces that a process writes to whole, tagged lines."""

from __future__ import annotations

CONTROL = "::airflow-mpi::"
"""Starts the lines that the agent and our scripts print for Airflow, and that stay out of the task log."""
BEGIN = f"{CONTROL}begin"
"""The first line of a lead's log, by which a reader knows that none is missing."""
PROGRAM_START = f"{CONTROL}program-start"
"""A lead that sends no events prints this when its set-up is over. The stall limit counts from here."""
FILLER = "\x16"
"""A character that the reader of the log drops. A line that starts with it is never a line of ours."""
MAX_LINE = 40 * 1024
"""A longer line is continued on the next. The largest result fits."""
_REDRAW_SECONDS = 3.0
_CONTROL_BYTES = CONTROL.encode()
_ESCAPED_CONTROL = (FILLER + CONTROL).encode()


def tag_of(label: str) -> bytes:
    return (f"[rank {label}] " if label.isdigit() else f"[{label}] ").encode()


def untagged(text: bytes, label: str) -> bytes:
    tag = tag_of(label)
    return text[len(tag) :].replace(b"\n" + tag, b"\n")


def escaped(text: bytes) -> bytes:
    """A program's whole lines, of which none starts like a line of ours."""
    if _CONTROL_BYTES not in text:
        return text
    return (b"\n" + text).replace(b"\n" + _CONTROL_BYTES, b"\n" + _ESCAPED_CONTROL)[1:]


class Lines:
    """One stream of one process."""

    def __init__(self, tag: bytes) -> None:
        self._tag = tag
        self._begun = b""
        self._shown_at = 0.0
        self.due: float | None = None
        """When `unfinished` is to be called, since a line has grown without ending."""

    def feed(self, data: bytes, now: float) -> bytes:
        """The lines that this data ends, each behind the tag."""
        ended, newline, begun = (self._begun + data).rpartition(b"\n")
        text = self._tagged(ended) if newline else b""
        *full, self._begun = _pieces(_last_drawing(begun))
        if not self._begun:
            self.due = None
        elif self.due is None:
            self.due = max(now + 1, self._shown_at + _REDRAW_SECONDS)
        return text + b"".join(map(self._tagged, full))

    def is_due(self, now: float) -> bool:
        return self.due is not None and now >= self.due

    def unfinished(self, now: float) -> bytes:
        """A progress bar's state. Any other line waits for its end."""
        self.due = None
        self._shown_at = now
        return self._tagged(self._begun) if b"\r" in self._begun else b""

    def close(self) -> bytes:
        begun = self._begun
        self._begun = b""
        self.due = None
        return self._tagged(begun) if begun.strip(b"\r") else b""

    def _tagged(self, text: bytes) -> bytes:
        if b"\r" in text or len(text) > MAX_LINE:
            drawn = (line.rstrip(b"\r").rpartition(b"\r")[2] for line in text.split(b"\n"))
            text = b"\n".join(piece for line in drawn for piece in _pieces(line))
        return self._tag + text.replace(b"\n", b"\n" + self._tag) + b"\n"


def _last_drawing(begun: bytes) -> bytes:
    """Of a progress bar, only the latest state is kept, with the carriage returns around it."""
    drawn = begun.rstrip(b"\r")
    last = drawn[max(0, drawn.rfind(b"\r")) :]
    return last + b"\r" if begun.endswith(b"\r") else last


def _pieces(line: bytes) -> list[bytes]:
    pieces = []
    while len(line) > MAX_LINE:
        end = MAX_LINE
        # The cut must not fall inside a character of UTF-8.
        while line[end] & 0xC0 == 0x80 and end > MAX_LINE - 3:
            end -= 1
        pieces.append(line[:end])
        line = line[end:]
    return [*pieces, line]
