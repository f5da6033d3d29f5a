"""A job's usage over all runs of one lead: the totals, and a history of bounded length."""

from __future__ import annotations

from .measures import MAX_POINTS, Point, Usage


class UsageLog:
    def __init__(self) -> None:
        self.usage: Usage | None = None
        self._points: list[Point] = []
        self._moments_in_point = 1
        self._moments_in_last = 1

    @property
    def history(self) -> tuple[Point, ...]:
        return tuple(self._points)

    def add_usage(self, usage: Usage) -> None:
        self.usage = self.usage.plus(usage) if self.usage else usage

    def add_moment(self, moment: Point) -> None:
        """Each point stands for the same number of moments, which doubles when the history is full."""
        points = self._points
        if self._moments_in_last < self._moments_in_point:
            self._moments_in_last += 1
            points[-1] = _merged(points[-1], moment, 1 / self._moments_in_last)
            return
        if len(points) >= MAX_POINTS:
            points[:] = [_merged(first, second, 0.5) for first, second in zip(points[::2], points[1::2])]
            self._moments_in_point *= 2
        points.append(moment)
        self._moments_in_last = 1


def _merged(first: Point, second: Point, weight: float) -> Point:
    """The mean of the rates, and the peak of the memory.

    :param weight: the second point's share.
    """

    def mean(one: float | None, other: float | None) -> float | None:
        if one is None or other is None:
            return other if one is None else one
        return one + weight * (other - one)

    gpu_memory = [each for each in (first.gpu_memory_bytes, second.gpu_memory_bytes) if each is not None]
    return Point(
        at=first.at + weight * (second.at - first.at),
        cpus=mean(first.cpus, second.cpus) or 0,
        memory_bytes=max(first.memory_bytes, second.memory_bytes),
        gpu_utilization=mean(first.gpu_utilization, second.gpu_utilization),
        gpu_memory_bytes=max(gpu_memory, default=None),
        steps_per_second=mean(first.steps_per_second, second.steps_per_second),
    )
