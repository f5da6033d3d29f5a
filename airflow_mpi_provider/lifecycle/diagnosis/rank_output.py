"""A pod's output, split by the rank that printed it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from airflow_mpi_provider.state.tracking import CONTROL

_TAG = re.compile(
    r"""
      \[(?:[\w@.-]{1,100},)?(\d{1,7})\]<(?:std(?:out|err|diag)|output)>:   # Open MPI, horovodrun, ours
    | \[rank\ ?(\d{1,7})\]:?                                               # PyTorch
    | \[(\d{1,7})\](?=\ |$)                                                # Hydra's -prepend-rank
    """,
    re.VERBOSE | re.ASCII,
)
_COLOUR = re.compile(r"\x1b\[[0-9;?]{0,30}[A-Za-z]")


class Line(NamedTuple):
    position: int
    rank: int | None
    text: str


@dataclass
class RankOutput:
    lines: list[Line] = field(default_factory=list)
    """What programs printed, without rank tags."""
    controls: list[Line] = field(default_factory=list)
    """What our own scripts reported, without the marker."""

    def of(self, rank: int | None) -> list[Line]:
        """The lines of one rank, or all lines if they cannot be told apart."""
        own = [line for line in self.lines if line.rank == rank] if rank is not None else []
        return own or self.lines


def split_by_rank(output: Sequence[str]) -> RankOutput:
    rank_output = RankOutput()
    for position, printed in enumerate(output):
        text, marker, control = _COLOUR.sub("", printed).partition(CONTROL)
        rank, text = _untagged(text)
        if text.strip():
            rank_output.lines.append(Line(position, rank, text.rstrip()))
        if marker:
            rank_output.controls.append(Line(position, rank, control))
    return rank_output


def _untagged(text: str) -> tuple[int | None, str]:
    rank = None
    # A framework may add its own tag behind the launcher's.
    for _ in range(2):
        if tag := _TAG.match(text):
            number = int(next(filter(None, tag.groups())))
            if rank not in (None, number):
                break
            rank, text = number, text[tag.end() :].removeprefix(" ")
    return rank, text
