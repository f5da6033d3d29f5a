"""Where things go in the timeline and the curves, in percent of the drawing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from airflow_mpi_provider.job.stored.status import Status, Step

_Series = Sequence[tuple[float, float]]
"""The Unix times and the values of one metric."""
_PADDING_SHARE = 0.01
"""Every interval is widened by this share of the whole, so that the shortest can be seen."""


@dataclass(frozen=True, slots=True)
class Interval:
    step: Step
    seconds: float | None
    """The interval's length, or None for the step that ends the job."""
    left: float
    width: float


def timeline(status: Status) -> list[Interval]:
    steps = status.timeline
    if not steps:
        return []
    ends = [step.at for step in steps[1:]]
    ends.append(steps[-1].at if status.state.terminal else status.updated_at)
    lengths = [max(0, end - step.at) for step, end in zip(steps, ends, strict=True)]
    padding = _PADDING_SHARE * sum(lengths) or 1
    scale = 100 / (sum(lengths) + padding * len(steps))
    intervals = []
    left = 0.0
    for step, length in zip(steps, lengths, strict=True):
        width = (length + padding) * scale
        ends_the_job = step is steps[-1] and step.state.terminal
        intervals.append(Interval(step, None if ends_the_job else length, left, width))
        left += width
    return intervals


@dataclass(frozen=True, slots=True)
class Point:
    x: float
    y: float
    seconds: float
    """The time since the curve's first point."""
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
    """A curve for each metric that has at least two points."""
    steps = status.timeline
    restarts = [step.at for before, step in pairwise(steps) if before.state.terminal]
    return {
        name: _curve(series, restarts) for name, series in sorted(status.history.items()) if len(series) > 1
    }


@dataclass(frozen=True, slots=True)
class Chart:
    """One metric of several jobs, each over the time since its own first value."""

    lines: dict[int, str]
    """The points of each job's polyline, by the job's position in the comparison."""
    low: float
    high: float
    seconds: float


def charts(statuses: Sequence[Status]) -> dict[str, Chart]:
    """A chart for each metric of which some job has at least two points."""
    names = {name for status in statuses for name in status.history}
    found = {}
    for name in sorted(names):
        series_by_job = {}
        for position, status in enumerate(statuses):
            series = status.history.get(name, ())
            if len(series) > 1:
                series_by_job[position] = series
        if series_by_job:
            found[name] = _chart(series_by_job)
    return found


def _chart(series_by_job: Mapping[int, _Series]) -> Chart:
    values = [value for series in series_by_job.values() for _, value in series]
    low = min(values)
    high = max(values)
    seconds = max(series[-1][0] - series[0][0] for series in series_by_job.values())
    lines = {}
    for position, series in series_by_job.items():
        start = series[0][0]
        coordinates = []
        for at, value in series:
            x = _percent(at - start, 0, seconds)
            y = 100 - _percent(value, low, high)
            coordinates.append(f"{x:.2f},{y:.2f}")
        lines[position] = " ".join(coordinates)
    return Chart(lines, low, high, seconds)


def _curve(series: _Series, restarts: Sequence[float]) -> Curve:
    start = series[0][0]
    end = series[-1][0]
    low = min(value for _, value in series)
    high = max(value for _, value in series)
    points = [
        Point(_percent(at, start, end), 100 - _percent(value, low, high), at - start, value)
        for at, value in series
    ]
    return Curve(points, low, high, [_percent(at, start, end) for at in restarts if start < at < end])


def _percent(value: float, low: float, high: float) -> float:
    # The values are halved, because the distance between two floats can be too large for a float.
    span = high / 2 - low / 2
    return (value / 2 - low / 2) / span * 100 if span else 50
