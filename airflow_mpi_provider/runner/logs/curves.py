"""The curves of a job's numeric metrics: each reported value once, in bounded space."""

from bisect import insort
from collections.abc import Mapping
from itertools import islice
from operator import itemgetter

from airflow_mpi_provider.job.stored.status import Cursor, Progress
from airflow_mpi_provider.runner.logs.lines import Position, position_of

MAX_CURVES = 16
MAX_POINTS = 128
_POINTS_AFTER_THINNING = MAX_POINTS // 2
_MAX_CURSORS = 128
"""One cursor for each log that a job may have followed. More might not fit into an annotation."""

Point = tuple[float, float]
"""The Unix time and the value."""


class Curves:
    """Many lines can have one timestamp, so only its position in the log tells whether a line is new."""

    def __init__(self, earlier: Progress | None = None) -> None:
        self._points: dict[str, list[Point]] = {}
        self._inherited_cursors: dict[str, Cursor] = {}
        if earlier:
            self._points = {name: list(points) for name, points in earlier.status.history.items()}
            self._inherited_cursors = earlier.cursors | earlier.curve_cursors

    def inherited_until(self, pod_uid: str) -> Position:
        """The lines of this pod up to here were added by an earlier reader, and must not be added again."""
        return position_of(self._inherited_cursors.get(pod_uid))

    def cursors_beyond(self, cursors: Mapping[str, Cursor]) -> dict[str, Cursor]:
        """The earlier readers' cursors that this reader, which has got to ``cursors``, has yet to reach."""
        ahead = (
            (pod_uid, inherited)
            for pod_uid, inherited in self._inherited_cursors.items()
            if position_of(inherited) > position_of(cursors.get(pod_uid))
        )
        return dict(islice(ahead, _MAX_CURSORS))

    def add(self, name: str, at: float, value: float) -> None:
        if name not in self._points and len(self._points) >= MAX_CURVES:
            return
        points = self._points.setdefault(name, [])
        # The logs of several pods are read one after another, so a point can be older than the last.
        insort(points, (round(at, 3), value), key=itemgetter(0))
        if len(points) > MAX_POINTS:
            self._points[name] = _thinned(points)

    def history(self) -> dict[str, tuple[Point, ...]]:
        return {name: tuple(points) for name, points in self._points.items()}


def _thinned(points: list[Point]) -> list[Point]:
    """About half of the points, with the first and the last."""
    last = len(points) - 1
    start = points[0][0]
    interval = (points[last][0] - start) / _POINTS_AFTER_THINNING or 1
    # Thinning by time, not by position, keeps the early part of a curve as detailed as the late part.
    first_in_interval: dict[float, int] = {}
    for index, (at, _) in enumerate(points):
        first_in_interval.setdefault((at - start) // interval, index)
    kept = {*first_in_interval.values(), last}
    # Points that came in bursts fill few intervals. The room that is left is shared out by position.
    room = _POINTS_AFTER_THINNING - len(kept)
    kept.update(last * number // room for number in range(room))
    return [points[index] for index in sorted(kept)]
