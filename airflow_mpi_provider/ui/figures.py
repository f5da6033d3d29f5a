"""Where things go in the timeline and the curves, in percent of the drawing."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from airflow_mpi_provider.job.stored.status import Status, Step

_SHARE_OF_AN_INSTANT = 0.01
"""Every stretch gets this much of the whole on top of its own, so that the shortest can be seen."""


@dataclass(frozen=True, slots=True)
class Interval:
    step: Step
    seconds: float | None
    """None for the job's end."""
    left: float
    width: float


def timeline(status: Status) -> list[Interval]:
    steps = status.timeline
    if not steps:
        return []
    ends = [*(step.at for step in steps[1:]), steps[-1].at if status.state.terminal else status.updated_at]
    lengths = [max(0, end - step.at) for step, end in zip(steps, ends, strict=True)]
    padding = _SHARE_OF_AN_INSTANT * sum(lengths) or 1
    scale = 100 / (sum(lengths) + padding * len(steps))
    stretches, left = [], 0.0
    for step, length in zip(steps, lengths, strict=True):
        width = (length + padding) * scale
        stretches.append(
            Interval(step, None if step is steps[-1] and step.state.terminal else length, left, width)
        )
        left += width
    return stretches


@dataclass(frozen=True, slots=True)
class Point:
    x: float
    y: float
    seconds: float
    """Since the first point."""
    value: float


@dataclass(frozen=True, slots=True)
class Curve:
    points: list[Point]
    low: float
    high: float
    restarts: list[float]
    """The x of each restart that the curve spans."""

    @property
    def line(self) -> str:
        return " ".join(f"{point.x:.2f},{point.y:.2f}" for point in self.points)


def curves(status: Status) -> dict[str, Curve]:
    """For each metric that has at least two points."""
    steps = status.timeline
    restarts = [step.at for before, step in pairwise(steps) if before.state.terminal]
    return {
        name: _curve(series, restarts) for name, series in sorted(status.history.items()) if len(series) > 1
    }


@dataclass(frozen=True, slots=True)
class Chart:
    """One metric of several jobs, each over the time since its own first value."""

    lines: dict[int, str]
    """By the job's position."""
    low: float
    high: float
    seconds: float


def charts(statuses: Sequence[Status]) -> dict[str, Chart]:
    found = {}
    for name in sorted({name for status in statuses for name in status.history}):
        histories = {number: status.history.get(name, ()) for number, status in enumerate(statuses)}
        if series := {number: each for number, each in histories.items() if len(each) > 1}:
            values = [value for each in series.values() for _, value in each]
            low, high = min(values), max(values)
            seconds = max(each[-1][0] - each[0][0] for each in series.values())
            lines = {
                number: " ".join(
                    f"{_percent(at - each[0][0], 0, seconds):.2f},{100 - _percent(value, low, high):.2f}"
                    for at, value in each
                )
                for number, each in series.items()
            }
            found[name] = Chart(lines, low, high, seconds)
    return found


def _curve(series: Sequence[tuple[float, float]], restarts: Sequence[float]) -> Curve:
    start, end = series[0][0], series[-1][0]
    low, high = min(value for _, value in series), max(value for _, value in series)
    points = [
        Point(_percent(at, start, end), 100 - _percent(value, low, high), at - start, value)
        for at, value in series
    ]
    return Curve(points, low, high, [_percent(at, start, end) for at in restarts if start < at < end])


def _percent(value: float, low: float, high: float) -> float:
    # Halves, because the distance between two floats can be too large for a float.
    span = high / 2 - low / 2
    return (value / 2 - low / 2) / span * 100 if span else 50
