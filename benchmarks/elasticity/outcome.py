"""What one job lost when its node went and when it returned."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from benchmarks.healing.shared_folder import Mark


@dataclass(frozen=True)
class Change:
    """A change of size. Moments are in seconds after the node's loss or return, which caused it."""

    lost_seconds: float
    """The pauses at all of its restarts, less the step that each of them ends with."""
    restarts: int
    last_old_step: float
    ranks_started: float
    """When rank 0 started for the last time."""
    first_step: float
    """The first step of those last ranks."""

    @classmethod
    def of(cls, steps: Sequence[Mark], began: float, ended: float) -> "Change":
        """:param steps: all of the job's steps, in order"""
        pairs = list(pairwise(steps))
        usual_step = statistics.median(later.at - earlier.at for earlier, later in pairs)
        restarts = [
            (old, new)
            for old, new in pairs
            if new.rank_started_at != old.rank_started_at and began < new.at <= ended
        ]
        last_old_step, _ = restarts[0]
        _, first_step = restarts[-1]
        return cls(
            lost_seconds=sum(new.at - old.at - usual_step for old, new in restarts),
            restarts=len(restarts),
            last_old_step=last_old_step.at - began,
            ranks_started=first_step.rank_started_at - began,
            first_step=first_step.at - began,
        )

    def __str__(self) -> str:
        return (
            f"{self.lost_seconds:.1f} s lost (restarts {self.restarts}, "
            f"last old step {self.last_old_step:.1f}, "
            f"ranks started {self.ranks_started:.1f}, first step {self.first_step:.1f})"
        )


@dataclass(frozen=True)
class Outcome:
    loss: Change
    growth: Change

    @property
    def lost_seconds(self) -> float:
        return self.loss.lost_seconds + self.growth.lost_seconds
