"""What the lead has measured of a job's ranks. These are parts of `events`, and so are stored forms.

Times are Unix seconds. A GPU's utilization is in percent, as ``nvidia-smi`` gives it. None stands for a value
that could not be measured.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Iterable

MAX_STRAGGLERS = 16
MAX_POINTS = 60
_SUMMARY_RANKS = 32
_SUMMARY_STACKS = 8
_SUMMARY_FRAMES = 4


@dataclass(frozen=True)
class Usage:
    """What the programs in all pods have used together."""

    since: float = 0
    """When the count began. A lead that takes over goes on with it, and any other begins its own."""
    seconds: float = 0
    """For how long ranks have run."""
    cpu_seconds: float = 0
    peak_memory_bytes: int = 0
    """The most that one pod has held."""
    read_gpu_seconds: float = 0
    """The time for which each GPU's utilization is known, summed over the GPUs."""
    busy_gpu_seconds: float = 0
    peak_gpu_memory_bytes: int | None = None
    """The most that one GPU has held."""

    @property
    def gpu_utilization(self) -> float | None:
        if not self.read_gpu_seconds:
            return None
        return round(100 * self.busy_gpu_seconds / self.read_gpu_seconds, 1)

    def plus(self, later: Usage) -> Usage:
        gpu_peaks = (self.peak_gpu_memory_bytes, later.peak_gpu_memory_bytes)
        return Usage(
            since=self.since or later.since,
            seconds=self.seconds + later.seconds,
            cpu_seconds=self.cpu_seconds + later.cpu_seconds,
            peak_memory_bytes=max(self.peak_memory_bytes, later.peak_memory_bytes),
            read_gpu_seconds=self.read_gpu_seconds + later.read_gpu_seconds,
            busy_gpu_seconds=self.busy_gpu_seconds + later.busy_gpu_seconds,
            peak_gpu_memory_bytes=max((peak for peak in gpu_peaks if peak is not None), default=None),
        )


@dataclass(frozen=True)
class Straggler:
    """A rank that has kept the others waiting, step after step."""

    rank: int
    pod: str
    node: str
    line: str
    """The line of the user's code at which it spends the most time beyond what the others do."""
    lost_share: float
    """The share of their time that the others have lost, from 0 to 1."""

    @property
    def description(self) -> str:
        node = f" on node {self.node}" if self.node else ""
        return (
            f"Rank {self.rank} in pod {self.pod}{node} is a straggler: the other ranks lose "
            f"{self.lost_share:.0%} of their time waiting for it. Its extra time goes to {self.line}"
        )


def with_new_stragglers(named: tuple[Straggler, ...], found: Iterable[Straggler]) -> tuple[Straggler, ...]:
    """Each rank is named once."""
    ranks = {each.rank for each in named}
    return (*named, *(each for each in found if each.rank not in ranks))[:MAX_STRAGGLERS]


@dataclass(frozen=True)
class Training:
    """How far the training is: by Hugging Face's Trainer if that runs, or else by the optimizers' steps."""

    steps: int
    steps_per_second: float | None = None
    total_steps: int | None = None
    seconds_left: float | None = None

    @property
    def description(self) -> str:
        """
        >>> Training(1200, 2.5, 9000, 3120).description
        'step 1,200 of 9,000, 2.5 steps/s, about 0:52:00 left'
        """
        parts = [f"step {self.steps:,}" + (f" of {self.total_steps:,}" if self.total_steps else "")]
        if self.steps_per_second is not None:
            parts.append(f"{self.steps_per_second:g} steps/s")
        if self.seconds_left:
            minutes, seconds = divmod(round(self.seconds_left), 60)
            parts.append(f"about {minutes // 60}:{minutes % 60:02}:{seconds:02} left")
        return ", ".join(parts)


@dataclass(frozen=True)
class Rank:
    rank: int
    pod: str
    node: str = ""
    is_running: bool = True
    """Otherwise its other fields are the last that were measured."""
    steps: int | None = None
    """Of its optimizers, since the rank started. It is None for a rank without a probe."""
    steps_per_second: float | None = None
    cpus: float | None = None
    """How many processor cores it keeps busy."""
    memory_bytes: int = 0
    gpu_utilization: float | None = None
    gpu_memory_bytes: int | None = None
    waiting_share: float | None = None
    """The share of its recent time in which it has waited for other ranks or for a GPU, from 0 to 1."""
    stack: int | None = None
    """Its place in `Overview.stacks`."""


@dataclass(frozen=True)
class Stack:
    """Where some ranks have spent most of their recent time."""

    ranks: str
    """All of them, in words such as ``ranks 0-2, 5``."""
    line: str
    """The innermost line of the user's own code, such as ``train.py:12 in step``."""
    frames: tuple[str, ...]
    """The innermost frame, and then those of the user's own code."""


@dataclass(frozen=True)
class Point:
    """The whole job's usage around one moment."""

    at: float
    cpus: float
    memory_bytes: int
    """Of the pod that holds the most."""
    gpu_utilization: float | None = None
    gpu_memory_bytes: int | None = None
    """Of the GPU that holds the most."""
    steps_per_second: float | None = None


@dataclass(frozen=True)
class Overview:
    """The ranks at one moment."""

    at: float
    rank_count: int
    ranks: tuple[Rank, ...] = ()
    """In the order of their numbers. A large job lists only some, and all its stragglers among them."""
    stacks: tuple[Stack, ...] = ()
    """That of the fewest ranks comes first."""
    stragglers: tuple[Straggler, ...] = ()
    """Those of this moment."""
    training: Training | None = None
    usage: Usage | None = None
    history: tuple[Point, ...] = ()

    def summary(self) -> Overview:
        """The part that goes to Airflow. Its size does not depend on the job's."""
        shown = self.with_ranks(_SUMMARY_RANKS, _SUMMARY_STACKS)
        stacks = tuple(replace(stack, frames=stack.frames[:_SUMMARY_FRAMES]) for stack in shown.stacks)
        return replace(shown, stacks=stacks)

    def with_ranks(self, count: int, stack_count: int) -> Overview:
        """The overview with its stragglers, then a rank for each stack, and then the lowest ranks."""
        stragglers = {each.rank for each in self.stragglers}
        first_with_stack = {rank.stack: rank.rank for rank in reversed(self.ranks)}

        def precedence(rank: Rank) -> tuple[bool, bool]:
            return rank.rank not in stragglers, rank.rank != first_with_stack[rank.stack]

        chosen = sorted(self.ranks, key=precedence)[:count]
        used = dict.fromkeys(rank.stack for rank in chosen if rank.stack is not None)
        kept = sorted(list(used)[:stack_count])
        places: dict[int | None, int] = {old: new for new, old in enumerate(kept)}
        ranks = (replace(rank, stack=places.get(rank.stack)) for rank in chosen)
        return replace(
            self,
            ranks=tuple(sorted(ranks, key=lambda rank: rank.rank)),
            stacks=tuple(self.stacks[place] for place in kept),
        )
