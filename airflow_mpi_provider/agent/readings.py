"""What a pod measures of its ranks every few seconds, in the form in which its agent tells the lead."""

from __future__ import annotations

import json
from typing import Any, Mapping, NamedTuple, Sequence


class Profile(NamedTuple):
    """The samples of one rank since the last reading, without those of steps that took unusually long."""

    samples: int = 0
    waiting: int = 0
    """How many of them show it waiting for other ranks or for a GPU."""
    working: Mapping[str, int] = {}
    """The most frequent of the others, by the line of the user's code."""
    has_steps: bool = False
    """Its optimizer steps are counted. Otherwise no sample could be left out."""
    has_moved: bool = False
    """It has worked, printed, or entered a collective."""


class RankReading(NamedTuple):
    rank: int | None
    """None for a program that runs once in the pod and has started no ranks."""
    is_running: bool
    cpus: float | None
    memory_bytes: int
    steps: int | None = None
    steps_per_second: float | None = None
    waiting_share: float | None = None
    line: str = ""
    frames: Sequence[str] = ()
    profile: Profile | None = None


class Logged(NamedTuple):
    """One entry in the log of Hugging Face's Trainer."""

    seconds_ago: float
    values: Mapping[str, float]


class TrainerReading(NamedTuple):
    rank: int | None
    step: int
    total: int
    steps_per_second: float | None
    logged: Sequence[Logged]
    """Since the last reading."""


class GpuLoad(NamedTuple):
    utilization: int | None
    memory_bytes: int | None


class Reading(NamedTuple):
    cpu_seconds: float = 0
    """What the pod's program has used since the last reading."""
    memory_bytes: int = 0
    peak_memory_bytes: int = 0
    """Since the last reading, as far as it is known."""
    ranks: Sequence[RankReading] = ()
    seconds_since_step: float | None = None
    """Since any optimizer in the pod has made one."""
    trainer: TrainerReading | None = None
    gpus: Sequence[GpuLoad] | None = None
    """None if the GPUs have not been read since the last reading. Empty if none could be."""

    def fitting(self, size: int) -> Reading:
        """It takes at most this many bytes as JSON. A pod of very many ranks leaves out stacks first."""
        if len(json.dumps(self)) <= size:
            return self
        if any(rank.frames for rank in self.ranks):
            return self._replace(ranks=[rank._replace(frames=()) for rank in self.ranks]).fitting(size)
        if self.ranks:
            return self._replace(ranks=self.ranks[: len(self.ranks) // 2]).fitting(size)
        return self._replace(trainer=None)


def reading_from(value: Any) -> Reading:
    """A message turns tuples into lists."""
    reading = Reading(*value)
    ranks = [RankReading(*each) for each in reading.ranks]
    trainer = TrainerReading(*reading.trainer) if reading.trainer else None
    return reading._replace(
        ranks=[rank._replace(profile=rank.profile and Profile(*rank.profile)) for rank in ranks],
        trainer=trainer and trainer._replace(logged=[Logged(*each) for each in trainer.logged]),
        gpus=reading.gpus and [GpuLoad(*each) for each in reading.gpus],
    )
