"""``metric_limits`` and ``time_limits.idle``: when a job that runs well in every other way must stop."""

from __future__ import annotations

import math
from typing import Any, Mapping, NamedTuple, Sequence

from .readings import GpuLoad


class Bounds(NamedTuple):
    lowest: float | None = None
    highest: float | None = None


def broken_limit(limits: Mapping[str, Sequence[float | None]], values: Mapping[str, Any]) -> str | None:
    """What is wrong with the first of these values that its limits do not allow.

    >>> broken_limit({"loss": (None, 100)}, {"loss": 250.5, "rate": "NaN"})
    'the metric loss was 250.5, above its max of 100 (metric_limits)'

    :param limits: the fields of `Bounds`, by the metrics' names.
    """
    for name, bounds in limits.items():
        finding = _finding(_number(values.get(name)), Bounds(*bounds))
        if finding:
            return f"the metric {name} was {finding} (metric_limits)"
    return None


def _number(value: Any) -> float | None:
    """NaN and the infinities are stored as text, and some programs print all numbers so."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return None


def _finding(value: float | None, bounds: Bounds) -> str:
    if value is None:
        return ""
    if math.isnan(value):
        return "NaN"
    if bounds.lowest is not None and value < bounds.lowest:
        return f"{value:.12g}, below its min of {bounds.lowest:.12g}"
    if bounds.highest is not None and value > bounds.highest:
        return f"{value:.12g}, above its max of {bounds.highest:.12g}"
    return ""


class GpuIdleness:
    """What one pod's readings show of its GPUs."""

    def __init__(self, *, asks_for_gpus: bool) -> None:
        self.has_gpus = asks_for_gpus
        self.read_at: float | None = None
        self.is_readable = False
        self.idle_since: float | None = None
        """Since when every reading has shown all its GPUs idle. None if the last one has not."""
        self._count = 0

    def add(self, loads: Sequence[GpuLoad], at: float) -> None:
        self._count = max(self._count, len(loads))
        self.has_gpus |= bool(loads)
        self.read_at = at
        is_whole = bool(loads) and len(loads) == self._count
        self.is_readable = is_whole and all(load.utilization is not None for load in loads)
        if not self.is_readable or any(load.utilization for load in loads):
            self.idle_since = None
        elif self.idle_since is None:
            self.idle_since = at


def idle_seconds(pods: Sequence[GpuIdleness]) -> float:
    """For how long the readings show that all GPUs of all pods have been idle."""
    with_gpus = [pod for pod in pods if pod.has_gpus]
    starts = [pod.idle_since for pod in with_gpus if pod.idle_since is not None]
    if not with_gpus or len(starts) < len(with_gpus) or any(pod.read_at is None for pod in pods):
        return 0
    return min(pod.read_at or 0 for pod in with_gpus) - max(starts)


def hides_idleness(pods: Sequence[GpuIdleness]) -> bool:
    """Whether every pod has tried to read its GPUs, and the job's cannot all be seen."""
    if not pods or any(pod.read_at is None for pod in pods):
        return False
    with_gpus = [pod for pod in pods if pod.has_gpus]
    return not with_gpus or not all(pod.is_readable for pod in with_gpus)
