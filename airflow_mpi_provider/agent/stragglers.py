"""Which ranks keep the others waiting.

Ranks that train together all make their steps at the pace of the slowest, so the rates show nothing. But the
others wait for that rank in every step, and it waits for nobody. This module compares the shares of their
samples in which the ranks wait. It is pure.
"""

from __future__ import annotations

import collections
import math
import sys
from typing import Collection, Counter, Iterable, Mapping, NamedTuple, Sequence

from .readings import Profile

_ROUND_SAMPLES = 30
"""A round ends when each rank has this many samples, which usually takes two readings."""
_WINDOWS = (5, 7, 10, 14)
"""How many of the last rounds are judged together. A small difference shows only in many."""
_SMALLEST_LOSS = 0.12
"""A rank that is 30% slower costs the others 23% of their time."""
_STANDARD_ERRORS = 5.5
"""Chance does not give such a difference even once in a long run of a large job."""
_STEADY_SHARE = 0.8
"""The difference must show in this share of the rounds."""
_CLOSE_TO_SLOWEST = 2 / 3
"""A rank that is much faster than the slowest keeps nobody waiting."""
_ONLY_WAITS = 0.97
_LINE_FADING = 0.8
_KEPT_LINES = 8
_SHARED_LINE = 0.25


class Finding(NamedTuple):
    rank: int
    line: str
    lost_share: float


class _Round(NamedTuple):
    samples: Mapping[int, int]
    waiting: Mapping[int, int]
    usual_share: float
    """How much most ranks have waited."""


class _Rank:
    def __init__(self) -> None:
        self.has_steps = False
        self.lines: dict[str, float] = {}
        """The share of its time that it has worked at each line, over the last rounds."""
        self.begin_round()

    def begin_round(self) -> None:
        self.samples = 0
        self.waiting = 0
        self.has_moved = False
        self._working: Counter[str] = collections.Counter()

    def add(self, profile: Profile) -> None:
        self.samples += profile.samples
        self.waiting += profile.waiting
        self.has_moved |= profile.has_moved
        self.has_steps = profile.has_steps
        self._working.update(profile.working)

    def keep_lines(self) -> None:
        shares = {line: share * _LINE_FADING for line, share in self.lines.items()}
        for line, count in self._working.items():
            shares[sys.intern(line)] = shares.get(line, 0) + (1 - _LINE_FADING) * count / self.samples
        self.lines = dict(sorted(shares.items(), key=lambda item: -item[1])[:_KEPT_LINES])


class Stragglers:
    """It serves one run."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        """As of the last round."""
        self._ranks: dict[int, _Rank] = collections.defaultdict(_Rank)
        self._rounds: collections.deque[_Round] = collections.deque(maxlen=max(_WINDOWS))

    def add(self, rank: int, profile: Profile) -> None:
        known = self._ranks[rank]
        if profile.has_steps and not known.has_steps:
            # What the ranks did before the training says nothing about it.
            known.begin_round()
            self._rounds.clear()
        known.add(profile)

    def judge(self, running: Collection[int]) -> None:
        """End the round if it is full.

        :param running: the ranks that run and have a probe.
        """
        ranks = {number: self._ranks[number] for number in running}
        if len(ranks) < 2 or any(rank.samples < _ROUND_SAMPLES for rank in ranks.values()):
            return
        if self._rounds and self._rounds[-1].samples.keys() != ranks.keys():
            self._rounds.clear()
        if _stand_still(ranks.values()):
            self._rounds.clear()
            self.findings = []
        else:
            self._keep_round(ranks)
            self.findings = self._find(ranks)
        for rank in ranks.values():
            rank.begin_round()

    def _keep_round(self, ranks: Mapping[int, _Rank]) -> None:
        samples = {number: rank.samples for number, rank in ranks.items()}
        waiting = {number: rank.waiting for number, rank in ranks.items()}
        usual_share = _upper_median(rank.waiting / rank.samples for rank in ranks.values())
        self._rounds.append(_Round(samples, waiting, usual_share))
        for rank in ranks.values():
            rank.keep_lines()

    def _find(self, ranks: Mapping[int, _Rank]) -> list[Finding]:
        rounds = list(self._rounds)
        losses: dict[int, float] = {}
        for length in _WINDOWS:
            if length <= len(rounds):
                losses.update(_losses(rounds[-length:]))
        others = [rank for number, rank in ranks.items() if number not in losses]
        if not losses or not others:
            return []
        usual = _mean_lines(others)
        findings = []
        for number, loss in sorted(losses.items()):
            rank = ranks[number]
            line = max(rank.lines, key=lambda each: rank.lines[each] - usual.get(each, 0), default="")
            if line and not _may_be_saving(number, rank, line, usual):
                findings.append(Finding(number, line, round(loss, 2)))
        return findings


def _upper_median(values: Iterable[float]) -> float:
    """The module ``statistics`` would cost every lead a megabyte for this."""
    ordered = sorted(values)
    return ordered[len(ordered) // 2]


def _stand_still(ranks: Collection[_Rank]) -> bool:
    """Whether ranks have waited all along for others that download, prepare data or hang."""
    waiting = [rank for rank in ranks if rank.waiting >= _ONLY_WAITS * rank.samples]
    return bool(waiting) and not any(rank.has_moved for rank in waiting)


def _may_be_saving(number: int, rank: _Rank, line: str, usual: Mapping[str, float]) -> bool:
    """Without steps, work that only rank 0 does cannot be told from its saving now and then."""
    return number == 0 and not rank.has_steps and usual.get(line, 0) < _SHARED_LINE * rank.lines[line]


def _mean_lines(ranks: Sequence[_Rank]) -> dict[str, float]:
    means: dict[str, float] = collections.defaultdict(float)
    for rank in ranks:
        for line, share in rank.lines.items():
            means[line] += share / len(ranks)
    return means


def _losses(rounds: Sequence[_Round]) -> dict[int, float]:
    """The ranks that have waited clearly and steadily less than most, and by how much."""
    samples = {rank: sum(each.samples[rank] for each in rounds) for rank in rounds[0].samples}
    shares = {rank: sum(each.waiting[rank] for each in rounds) / samples[rank] for rank in samples}
    usual = _upper_median(shares.values())
    smallest_loss = max(_SMALLEST_LOSS, _CLOSE_TO_SLOWEST * (usual - min(shares.values())))
    fewest = min(samples.values())
    # The median of many ranks is known better than one rank's share.
    usual_variance = usual * (1 - usual) / max(1, len(samples) / 2)

    def is_clear(share: float) -> bool:
        error = math.sqrt((share * (1 - share) + usual_variance) / fewest)
        return usual - share >= max(smallest_loss, _STANDARD_ERRORS * error)

    def is_steady(rank: int) -> bool:
        losses = (each.usual_share - each.waiting[rank] / each.samples[rank] for each in rounds)
        return sum(loss >= _SMALLEST_LOSS / 2 for loss in losses) >= _STEADY_SHARE * len(rounds)

    return {rank: usual - share for rank, share in shares.items() if is_clear(share) and is_steady(rank)}
