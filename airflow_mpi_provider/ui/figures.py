"""Where things go in the timeline and the curves, in percent of the drawing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from airflow_mpi_provider.agent import measures, units
from airflow_mpi_provider.job.stored.status import Status, Step
from airflow_mpi_provider.ui import words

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
    has_ended = status.state.terminal and not status.will_restart
    ends.append(steps[-1].at if has_ended else status.updated_at)
    lengths = [max(0, end - step.at) for step, end in zip(steps, ends, strict=True)]
    padding = _PADDING_SHARE * sum(lengths) or 1
    scale = 100 / (sum(lengths) + padding * len(steps))
    intervals = []
    left = 0.0
    for step, length in zip(steps, lengths, strict=True):
        width = (length + padding) * scale
        ends_the_job = step is steps[-1] and has_ended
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


@dataclass(frozen=True, slots=True)
class Plot:
    title: str
    curve: Curve
    words: Callable[[Any], str]
    """Writes one of its values."""
    last: object


def metric_curve(status: Status, name: str) -> Curve | None:
    """None unless the metric has at least two points."""
    series = status.history.get(name, ())
    if len(series) < 2:
        return None
    values = [value for _, value in series]
    return _curve(series, status, min(values), max(values))


def metric_plots(status: Status) -> list[Plot]:
    plots = []
    for name in sorted(status.history, key=lambda name: (name != "loss", name)):
        if curve := metric_curve(status, name):
            last = status.metrics.get(name, curve.points[-1].value)
            plots.append(Plot(name, curve, words.telling_apart((curve.low, curve.high)), last))
    return plots


class _Measure(NamedTuple):
    title: str
    read: Callable[[measures.Point], float | None]
    words: Callable[[float], str]
    scale: float = 0
    """The axis reaches at least this far."""


_MEASURES = (
    _Measure("Steps a second", lambda point: point.steps_per_second, words.rate),
    _Measure("GPU use", lambda point: point.gpu_utilization, words.percent, scale=100),
    _Measure("GPU memory", lambda point: point.gpu_memory_bytes, units.size),
    _Measure("CPU cores", lambda point: point.cpus, words.cores),
    _Measure("Pod memory", lambda point: point.memory_bytes, units.size),
)


def usage_plots(status: Status) -> list[Plot]:
    """A plot for each measure that has two points. The axis begins at zero, so steady use looks steady."""
    history = status.overview.history if status.overview else ()
    plots = []
    for measure in _MEASURES:
        series = [(point.at, value) for point in history if (value := measure.read(point)) is not None]
        if len(series) > 1:
            high = max(measure.scale, *(value for _, value in series)) or 1
            plots.append(Plot(measure.title, _curve(series, status, 0, high), measure.words, series[-1][1]))
    return plots


@dataclass(frozen=True, slots=True)
class Chart:
    """One metric of several jobs, each over the time since its own first value."""

    lines: dict[int, str]
    """The points of each job's polyline, by the job's position in the comparison."""
    low: float
    high: float
    seconds: float

    def words(self, value: float) -> str:
        return words.telling_apart((self.low, self.high))(value)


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


def _curve(series: _Series, status: Status, low: float, high: float) -> Curve:
    restarts = [step.at for before, step in pairwise(status.timeline) if before.state.terminal]
    start = series[0][0]
    end = series[-1][0]
    points = [
        Point(_percent(at, start, end), 100 - _percent(value, low, high), at - start, value)
        for at, value in series
    ]
    return Curve(points, low, high, [_percent(at, start, end) for at in restarts if start < at < end])


def _percent(value: float, low: float, high: float) -> float:
    # The values are halved, because the distance between two floats can be too large for a float.
    span = high / 2 - low / 2
    return (value / 2 - low / 2) / span * 100 if span else 50
