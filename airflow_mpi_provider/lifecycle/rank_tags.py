"""Putting a rank's report together again.

mpirun forwards whatever piece of output it has read, behind the rank's tag. So a long line arrives in pieces,
and one line of the log may hold pieces from several ranks. Only its last piece ends a line.
"""

import re

from airflow_mpi_provider.lifecycle.log_lines import MAX_LINE_BYTES
from airflow_mpi_provider.lifecycle.reports import PART
from airflow_mpi_provider.spec.tracking import CONTROL

TAG = re.compile(r"\[(?:[^][ ]{1,100},)?\d{1,7}\]<(?:stdout|stderr|output)>:")
_MAX_BEGUN = 64


class Pieces:
    def __init__(self) -> None:
        self.begun: dict[str, str] = {}
        """By tag, the start of a line that may be a report."""

    def join(self, text: str) -> tuple[str, str | None]:
        """The line that this line of the log ends, without tags; and the text without a return value's parts.

        The second is None if nothing else is left.
        """
        tags, (before, *pieces) = TAG.findall(text), TAG.split(text)
        # Our scripts repeat a result that they have put together already.
        if not tags or text.startswith(CONTROL):
            return text, text
        line, rest = "", before
        for number, (tag, piece) in enumerate(zip(tags, pieces, strict=True), 1):
            line, ended = self.begun.pop(tag, "") + piece, number == len(tags)
            if not ended and ":" in line and len(self.begun) < _MAX_BEGUN:
                self.begun[tag] = line[:MAX_LINE_BYTES]
            if not (line.startswith(PART) or (not ended and PART.startswith(line))):
                rest += tag + piece
        return before + line, rest or None
