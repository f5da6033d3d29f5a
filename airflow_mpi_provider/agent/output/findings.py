"""From the last output of a run to the events that the judge takes."""

from __future__ import annotations

import re
from typing import Sequence

from ..events import HardwareError
from ..judge import Findings
from . import patterns
from .rank_exits import find_exits, find_hosts
from .rank_output import Line, RankOutput
from .tracebacks import find_exceptions

_HARDWARE = re.compile(patterns.HARDWARE)
_HARDWARE_LINES = 60
"""A process that has printed more than this since a GPU's error did not fail of that."""


def read_findings(output: RankOutput) -> Findings:
    return Findings(
        exits=find_exits(output),
        exceptions=find_exceptions(output.lines),
        hardware_errors=_hardware_errors(output.lines),
        hosts=find_hosts(output),
    )


def _hardware_errors(lines: Sequence[Line]) -> list[HardwareError]:
    by_source: dict[tuple[int | None, str | None], list[Line]] = {}
    for line in lines:
        by_source.setdefault((line.rank, line.host), []).append(line)
    recent = (line for own in by_source.values() for line in own[-_HARDWARE_LINES:])
    found = sorted(line for line in recent if _HARDWARE.search(line.text))
    return [HardwareError(line.rank, line.host, line.text) for line in found]
