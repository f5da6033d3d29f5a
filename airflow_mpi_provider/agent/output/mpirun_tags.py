"""Whole lines, tagged ``[rank N]``, from output that may have passed through mpirun."""

from __future__ import annotations

import re

from .lines import CONTROL, FILLER
from .rank_output import without_prefix

RANK_TAG = re.compile(r"\[rank (\d{1,7})\] ")
_MPIRUN_TAG = re.compile(r"(\[(?:[^][ ]{1,100},)?(\d{1,7})\]<(?:stdout|stderr|output)>:)")
_MAX_BEGUN = 256
_MAX_LENGTH = 48 * 1024 + 100


class LineJoiner:
    """mpirun forwards whatever piece of output it has read, behind a tag of its own.

    So one line of its output may hold pieces from several ranks, and only its last piece ends a line.
    """

    def __init__(self) -> None:
        self._begun: dict[str, str] = {}

    def feed(self, text: str) -> list[str]:
        if "]<" not in text or text.startswith(CONTROL) or RANK_TAG.match(text):
            return [text.replace(FILLER, "")]
        before, *parts = _MPIRUN_TAG.split(text)
        lines = []
        if before or not parts:
            lines.append(before.replace(FILLER, ""))
        for at in range(0, len(parts), 3):
            tag, rank, piece = parts[at : at + 3]
            begun = self._begun.pop(tag, f"[rank {rank}] ")
            self._begun[tag] = (begun + piece)[:_MAX_LENGTH]
        if parts:
            lines.append(_whole(self._begun.pop(parts[-3])))
        while len(self._begun) > _MAX_BEGUN:
            oldest = next(iter(self._begun))
            lines.append(_whole(self._begun.pop(oldest)))
        return lines

    def close(self) -> list[str]:
        lines = [_whole(line) for line in self._begun.values()]
        self._begun = {}
        return lines


def _whole(line: str) -> str:
    """Without our tag if the rank's own script has given it one, or if it is a line of that script."""
    line = line.replace(FILLER, "")
    tag, _, text = line.partition("] ")
    # Open MPI 5 ends its tag with a space.
    text = without_prefix(text, " ")
    return text if text.startswith((f"{tag}] ", CONTROL)) else line
