"""What one Python process has been doing lately, from the samples and counts in its probe's reports."""

from __future__ import annotations

import collections
import math
import time
from typing import Callable, Counter, NamedTuple, Sequence, Tuple

from .. import hangs
from ..hangs import Frame
from ..readings import Logged, Profile, RankReading, TrainerReading
from .probe_reports import Report, Sample, Trainer

_Stack = Tuple[Tuple[str, int, str], ...]

_HALF_LIFE_SECONDS = 2.0
"""A sample counts half as much for a rank's line and stack after this long."""
_KEPT_STACKS = 32
_PROFILE_LINES = 6
_RATE_SECONDS = 10.0
_ESTIMATE_SECONDS = 600.0
"""The time estimate takes a rate over this long, so that it includes saving and evaluating."""
_PAUSE_SECONDS = 3.0
_MAX_LOGGED = 512


class _Place(NamedTuple):
    stack: _Stack
    is_computing: bool


class _UsualSteps:
    """The samples of whole steps of usual length. Without steps, all samples count."""

    def __init__(self) -> None:
        self._counted: Counter[_Place] = collections.Counter()
        self._current: Counter[_Place] = collections.Counter()
        self._step = 0
        self._is_overdue = False

    def add(self, sample: Sample, place: _Place) -> None:
        if sample.step != self._step:
            self._counted.update(self._current)
            self._current.clear()
            self._step = sample.step
            self._is_overdue = False
        self._is_overdue |= sample.is_overdue
        if self._is_overdue:
            self._current.clear()
        elif sample.step:
            self._current[place] += 1
        else:
            self._counted[place] += 1

    def take(self) -> Counter[_Place]:
        counted = self._counted
        self._counted = collections.Counter()
        return counted


class Rate:
    """How fast a count has risen lately."""

    def __init__(self, window: float) -> None:
        self._window = window
        self._points: collections.deque[tuple[float, int]] = collections.deque()

    def add(self, at: float, count: int) -> None:
        points = self._points
        if points and count < points[-1][1]:
            points.clear()
        if count and (not points or count > points[-1][1]):
            points.append((at, count))
        while len(points) > 2 and points[1][0] < at - self._window:
            points.popleft()

    @property
    def per_second(self) -> float | None:
        if len(self._points) < 2:
            return None
        first_at, first = self._points[0]
        last_at, last = self._points[-1]
        return (last - first) / (last_at - first_at) if last_at > first_at else None


class Activity:
    def __init__(self, frames_of: Callable[[_Stack], Sequence[Frame]]) -> None:
        self._frames_of = frames_of
        self._sample_count = 0
        self._new_samples: Counter[_Place] = collections.Counter()
        self._usual_steps = _UsualSteps()
        self._weights: dict[_Place, float] = {}
        self._weighed_at = time.monotonic()
        self._collectives = 0
        self._rate = Rate(_RATE_SECONDS)
        self._trainer_rate = Rate(_ESTIMATE_SECONDS)
        self._log_count = 0
        self._new_logs: collections.deque[tuple[float, dict[str, float]]] = collections.deque(
            maxlen=_MAX_LOGGED
        )

    def add(self, report: Report) -> None:
        new = report.sample_count - self._sample_count
        self._sample_count = report.sample_count
        new_samples = report.samples[-new:] if new > 0 else ()
        for fields in new_samples:
            sample = Sample(*fields)
            place = _Place(sample.stack, sample.is_computing)
            self._new_samples[place] += 1
            self._usual_steps.add(sample, place)
        self._rate.add(report.stepped_at, report.steps)
        if report.trainer:
            self._add_trainer(Trainer(*report.trainer))

    def _add_trainer(self, trainer: Trainer) -> None:
        self._trainer_rate.add(trainer.stepped_at, trainer.step)
        new = trainer.log_count - self._log_count
        self._log_count = trainer.log_count
        if new > 0:
            self._new_logs.extend(trainer.logs[-new:])

    def take_trainer(self, report: Report, rank: int | None) -> TrainerReading | None:
        if report.trainer is None:
            return None
        trainer = Trainer(*report.trainer)
        logged = [Logged(time.monotonic() - at, values) for at, values in self._new_logs]
        self._new_logs.clear()
        return TrainerReading(rank, trainer.step, trainer.total, self._trainer_rate.per_second, logged)

    def take(self, report: Report, usage: RankReading, *, has_printed: bool) -> RankReading:
        """The rank's reading with what its probe shows. No sample is in the profiles of two readings."""
        profile = self._profile(report, has_printed)
        self._weigh()
        frames = self._frames_of(self._usual_stack()) if self._weights else ()
        return usage._replace(
            steps=report.steps,
            steps_per_second=self._steps_per_second(report),
            waiting_share=self._waiting_share(),
            line=hangs.own_frame(frames).short_place if frames else "",
            frames=[frame.description for frame in frames],
            profile=profile,
        )

    def _waits(self, place: _Place) -> bool:
        return not place.is_computing and hangs.may_wait(self._frames_of(place.stack[:1]))

    def _line(self, place: _Place) -> str:
        return hangs.own_frame(self._frames_of(place.stack)).short_place

    def _profile(self, report: Report, has_printed: bool) -> Profile:
        waiting = 0
        working: Counter[str] = collections.Counter()
        for place, count in self._usual_steps.take().items():
            if self._waits(place):
                waiting += count
            else:
                working[self._line(place)] += count
        collectives = sum(report.collectives.values())
        has_moved = has_printed or bool(working) or collectives != self._collectives
        self._collectives = collectives
        return Profile(
            samples=waiting + sum(working.values()),
            waiting=waiting,
            working=dict(working.most_common(_PROFILE_LINES)),
            has_steps=report.steps > 0 and report.has_exact_steps,
            has_moved=has_moved,
        )

    def _weigh(self) -> None:
        """Add the new samples to the recent ones."""
        if not self._new_samples:
            return
        factor = math.pow(0.5, (time.monotonic() - self._weighed_at) / _HALF_LIFE_SECONDS)
        self._weighed_at = time.monotonic()
        weights = {place: weight * factor for place, weight in self._weights.items()}
        for place, count in self._new_samples.items():
            weights[place] = weights.get(place, 0) + count
        self._new_samples.clear()
        self._weights = dict(sorted(weights.items(), key=lambda item: -item[1])[:_KEPT_STACKS])

    def _usual_stack(self) -> _Stack:
        """The most frequent stack at the user's most frequent line."""
        lines = {place: self._line(place) for place in self._weights}
        by_line = dict.fromkeys(lines.values(), 0.0)
        for place, weight in self._weights.items():
            by_line[lines[place]] += weight
        return max(self._weights, key=lambda each: (by_line[lines[each]], self._weights[each])).stack

    def _waiting_share(self) -> float | None:
        if not self._weights:
            return None
        waiting = sum(weight for place, weight in self._weights.items() if self._waits(place))
        return round(waiting / sum(self._weights.values()), 2)

    def _steps_per_second(self, report: Report) -> float | None:
        rate = self._rate.per_second
        if rate is None or not report.has_exact_steps:
            return None
        has_paused = time.monotonic() > report.stepped_at + _PAUSE_SECONDS + 2 / rate
        return 0.0 if has_paused else rate
