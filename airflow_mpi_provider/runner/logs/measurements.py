"""What the leads of a job have measured, put together over its attempts and its supervisors."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from airflow_mpi_provider.agent.measures import (
    MAX_POINTS,
    Overview,
    Point,
    Straggler,
    Usage,
    with_new_stragglers,
)
from airflow_mpi_provider.job.stored.status import Progress


class Measurements:
    def __init__(self, earlier: Progress | None = None) -> None:
        self.overview: Overview | None = None
        self.stragglers: tuple[Straggler, ...] = ()
        self.lead_usage: Usage | None = None
        """What the current lead has counted."""
        self.banked_usage: Usage | None = None
        """What the leads before it have."""
        if earlier:
            self.overview = earlier.status.overview
            self.stragglers = earlier.status.stragglers
            self.lead_usage = earlier.lead_usage
            self.banked_usage = earlier.banked_usage if earlier.lead_usage else earlier.status.usage

    @property
    def usage(self) -> Usage | None:
        if self.banked_usage and self.lead_usage:
            return self.banked_usage.plus(self.lead_usage)
        return self.banked_usage or self.lead_usage

    def take_usage(self, usage: Usage | None) -> None:
        """A log can be read twice, so a count that is not newer than the known one is passed over."""
        known = self.lead_usage
        if usage is None or (known and (usage.since, usage.seconds) < (known.since, known.seconds)):
            return
        if known and usage.since != known.since:
            self.banked_usage = self.usage
        self.lead_usage = usage

    def take_stragglers(self, stragglers: Iterable[Straggler]) -> None:
        self.stragglers = with_new_stragglers(self.stragglers, stragglers)

    def take_overview(self, overview: Overview) -> None:
        self.take_usage(overview.usage)
        known = self.overview
        if known is None or overview.at >= known.at:
            history = _joined(known.history if known else (), overview.history)
            self.overview = replace(overview, usage=None, history=history)


def _joined(earlier: Sequence[Point], later: Sequence[Point]) -> tuple[Point, ...]:
    """A lead knows only its own time, so the points before that are kept."""
    if not later:
        return tuple(earlier)
    points = [*(point for point in earlier if point.at < later[0].at), *later]
    while len(points) > MAX_POINTS:
        closest = min(range(1, len(points) - 1), key=lambda each: points[each + 1].at - points[each - 1].at)
        del points[closest]
    return tuple(points)
