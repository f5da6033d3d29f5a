"""Keeping a report small enough for an annotation, a trigger event and XCom."""

import json
from collections.abc import Iterable

from airflow_mpi_provider.job.stored.status import FailureReport

# The sizes are bytes of JSON with everything but ASCII escaped, a report's largest form.
_HEADLINE = 1400
_LINE = 400
_OUTPUT = 6500
_EVENTS = 2400
_STACKS = 6500


def clip(text: str, size: int) -> str:
    """``text`` as one printable line that takes at most ``size`` bytes of JSON.

    A long text loses its middle, since many messages end with the name of a file.

    >>> clip("No such file or directory in any of the folders: a.bin", 40)
    'No such file or direct…ers: a.bin'
    """
    line = _printable(text[: size + 1])
    if len(json.dumps(line)) <= size:
        return line
    kept = min(size, len(text))
    while True:
        ending = kept // 3
        line = _printable(f"{text[: kept - ending]}…{text[len(text) - ending :]}")
        excess = len(json.dumps(line)) - size
        if excess <= 0:
            return line
        # No character takes more than 12 bytes.
        kept -= max(1, excess // 12)


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text)


def bounded_report(report: FailureReport) -> FailureReport:
    """Keeps the last lines of output and the first events."""
    return report.model_copy(
        update={
            "headline": clip(report.headline, _HEADLINE),
            "output": _fitting(reversed(report.output), _OUTPUT)[::-1],
            "stacks": _fitting(report.stacks, _STACKS),
            "events": _fitting(report.events, _EVENTS),
        }
    )


def _fitting(lines: Iterable[str], room: int) -> tuple[str, ...]:
    kept = []
    for line in lines:
        clipped = clip(line, _LINE)
        room -= len(json.dumps(clipped)) + 2
        if room < 0:
            break
        kept.append(clipped)
    return tuple(kept)
