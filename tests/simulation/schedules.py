"""A schedule is a job, the behaviour of its program, and the faults that strike it. Times are seconds."""

import math
import random
from dataclasses import dataclass, replace
from typing import Literal

from airflow_mpi_provider.agent.budget import Budget
from airflow_mpi_provider.agent.job import BY_LAUNCHER, PER_RANK, Job, Role

STEP_SECONDS = 4.0
RESTARTED_CODE = 75
FOR_GOOD = math.inf
FROM_THE_START = 0.001
"""The pods have been made by then, and no agent has checked its GPUs."""


@dataclass(frozen=True)
class Raise:
    """A rank prints an exception and exits."""

    at: float
    rank: int
    code: int = 1
    exit_seconds: float = 0
    """How long it takes to exit, after it has closed its connections."""
    prints_late: bool = False
    """The exception is printed only then, as it is when a ``finally`` block closes the connections."""
    is_hardware: bool = False


@dataclass(frozen=True)
class Kill:
    """A rank gets SIGKILL, as it does for lack of memory."""

    at: float
    rank: int


@dataclass(frozen=True)
class Hang:
    at: float
    rank: int
    survives_sigkill: bool = False


@dataclass(frozen=True)
class BreakGpu:
    """A GPU of this pod's node fails. One rank there raises an error that does not say so."""

    at: float
    pod: int


@dataclass(frozen=True)
class Evict:
    """A pod gets SIGTERM, and SIGKILL after the grace period. Pod 0 is the lead's."""

    at: float
    pod: int
    grace: float | None = None
    """Replaces the pod's own grace period."""


@dataclass(frozen=True)
class Cut:
    """The nodes of these pods each lose touch with all other nodes, with DNS and with the API server."""

    at: float
    pods: tuple[int, ...]
    seconds: float
    direction: Literal["both", "in", "out"] = "both"


@dataclass(frozen=True)
class ApiOutage:
    at: float
    seconds: float


@dataclass(frozen=True)
class Break:
    """A worker's connection carries nothing more. It is half open at an end that is not told."""

    at: float
    pod: int
    told: Literal["both", "lead", "worker", "neither"] = "both"


@dataclass(frozen=True)
class LateStart:
    """The next pod that is made for this position starts late. At time 0, that is the first one."""

    at: float
    pod: int
    seconds: float


@dataclass(frozen=True)
class Room:
    """The pool gains room for more pods."""

    at: float
    pods: int = 1


@dataclass(frozen=True)
class Reclaim:
    """A pod is evicted, and the pool lacks its room for so many seconds."""

    at: float
    pod: int
    seconds: float


@dataclass(frozen=True)
class Flap:
    """Room for one pod comes and goes. Each time it goes, the worker that was placed last is evicted."""

    at: float
    up_seconds: float
    down_seconds: float
    times: int


@dataclass(frozen=True)
class RoomAtMove:
    """The pool gains room for all pods, this long before the task would move to an alternative."""

    at: float
    seconds_before: float


@dataclass(frozen=True)
class Pause:
    """Someone pauses the job, and resumes it after so many seconds."""

    at: float
    seconds: float = 0


CapacityChange = Room | Reclaim | Flap | RoomAtMove
Fault = Raise | Kill | Hang | BreakGpu | Evict | Cut | ApiOutage | Break | LateStart | CapacityChange | Pause


@dataclass(frozen=True)
class Schedule:
    faults: tuple[Fault, ...] = ()
    nodes: tuple[int, ...] = (0, 1, 2)
    """The node of each pod. The lead's comes first."""
    ranks_per_pod: int = 1
    has_launcher: bool = False
    lead_has_ranks: bool = True
    prints_in_pods: bool = False
    steps: int = 10
    upload_steps: int = 0
    """How long rank 0 goes on after the other ranks have ended."""
    save_seconds: float = 0
    """How long a rank takes to end after SIGTERM. With 0 it does not handle the signal."""
    code_after_save: int = 0
    victims_fail: bool = True
    """A rank fails when a peer has gone. Otherwise it waits."""
    collective_timeout: float | None = None
    grace: float = 30
    stall_limit: float | None = 30
    restart_on: tuple[str | int, ...] = ("hardware",)
    max_restarts: int = 3
    rewards_progress: bool = False
    has_checkpoints: bool = False
    replaces_workers: bool = True
    renumbers: bool = False
    """Successors have new indexes, and the lead gets one too."""
    optional_workers: int = 0
    """``workers`` less ``min_workers``."""
    room: int | None = None
    """For how many pods the pool has room at first. With None it never runs out."""
    capacity_limit: float | None = None
    """``time_limits.capacity``, in a task that has an alternative."""
    seed: int = 0
    """Decides the small delays."""

    @property
    def needed_pods(self) -> int:
        return len(self.nodes) - self.optional_workers

    @property
    def ranks(self) -> int:
        pods = len(self.nodes) if self.lead_has_ranks else len(self.nodes) - 1
        return pods * self.ranks_per_pod

    def job(self) -> Job:
        start = BY_LAUNCHER if self.has_launcher else PER_RANK
        variables = {"RANK": "{rank}", "SIZE": "{size}"}
        lead_ranks = self.ranks_per_pod if self.lead_has_ranks else 0
        roles = [Role("lead", 1, lead_ranks, start, variables=variables)]
        if len(self.nodes) > 1:
            roles.append(Role("worker", len(self.nodes) - 1, self.ranks_per_pod, start, variables=variables))
        roles = [role._replace(has_checkpoints=self.has_checkpoints and role.ranks > 0) for role in roles]
        return Job(
            name="job",
            roles=roles,
            grace=self.grace,
            start_timeout=150,
            stall_limit=self.stall_limit,
            restart_on=self.restart_on,
            budget=Budget(self.max_restarts, self.rewards_progress),
            replaces_workers=self.replaces_workers,
            renumbers_workers=self.renumbers,
            replaces_lead=self.renumbers,
            leaves_nodes=True,
            optional_workers=self.optional_workers,
            launched_ranks=self.ranks if self.has_launcher else None,
            prints_in_pods=self.prints_in_pods,
            training_folder="/training" if self.has_checkpoints else "",
        )


def from_seed(seed: int) -> Schedule:
    chance = random.Random(seed)
    pods = chance.choice((1, 2, 2, 3, 3, 3, 4, 5))
    has_launcher = chance.random() < 0.4
    collective_timeout = chance.choice((None, None, 40))
    calm = Schedule(
        nodes=_nodes(chance, pods),
        ranks_per_pod=chance.choice((1, 1, 2)),
        has_launcher=has_launcher,
        lead_has_ranks=not has_launcher or pods == 1 or chance.random() < 0.3,
        prints_in_pods=not has_launcher and chance.random() < 0.2,
        steps=chance.choice((3, 6, 6, 9, 20)),
        upload_steps=chance.choice((0, 0, 3, 8)),
        save_seconds=chance.choice((0, 0, 3, 25, 25, 100)),
        code_after_save=chance.choice((0, 143)),
        victims_fail=chance.random() < 0.6,
        collective_timeout=collective_timeout,
        grace=chance.choice((5, 30, 30, 120)),
        stall_limit=60 if collective_timeout else 30,
        restart_on=tuple(each for each in _RESTART_ON if chance.random() < 0.7),
        max_restarts=chance.choice((0, 1, 2, 3, 3)),
        replaces_workers=chance.random() < 0.85,
        seed=seed,
    )
    may_renumber = calm.replaces_workers and calm.max_restarts > 0 and pods > 1 and not calm.prints_in_pods
    calm = replace(calm, renumbers=may_renumber and chance.random() < 0.8)
    schedule = replace(calm, faults=_faults(chance, calm))
    # A budget that rewards progress is never 0.
    has_checkpoints = chance.random() < 0.4
    rewards_progress = has_checkpoints and calm.max_restarts > 0
    return replace(schedule, has_checkpoints=has_checkpoints, rewards_progress=rewards_progress)


_RESTART_ON: tuple[str | int, ...] = (RESTARTED_CODE, 137, "stall", "hardware")


def _nodes(chance: random.Random, pods: int) -> tuple[int, ...]:
    if chance.random() < 0.5:
        return tuple(range(pods))
    return (0, *(chance.randrange(3) for _ in range(pods - 1)))


def _faults(chance: random.Random, calm: Schedule) -> tuple[Fault, ...]:
    """Each fault follows the one before so soon that the job is still dealing with that."""
    faults = []
    length = (calm.steps + calm.upload_steps) * STEP_SECONDS
    at = chance.uniform(0, min(length, 45))
    for _ in range(chance.choice((1, 2, 2, 3, 3, 3))):
        faults.append(any_fault(chance, calm, round(at, 2)))
        at += chance.uniform(0, chance.choice((1, 5, 25, 40)))
    return tuple(faults)


def any_fault(chance: random.Random, calm: Schedule, at: float) -> Fault:
    pods = range(len(calm.nodes))
    rank = chance.randrange(calm.ranks)
    worker = chance.choice(pods[1:] or pods)
    exit_seconds = chance.choice((0, 1.5))
    prints_late = chance.random() < 0.5
    several = tuple(sorted(chance.sample(pods, chance.randint(1, len(pods)))))
    cut_pods = chance.choice(((worker,), (worker,), (0,), several))
    long_cut = chance.choice((chance.uniform(14, 24), chance.uniform(10, 100), FOR_GOOD))
    direction: Literal["both", "in", "out"] = chance.choice(("both", "both", "in", "out"))
    weights: dict[Fault, float] = {
        Raise(at, rank, chance.choice((1, RESTARTED_CODE, RESTARTED_CODE)), exit_seconds, prints_late): 3,
        Raise(at, rank, 1, exit_seconds, prints_late, is_hardware=True): 1.5,
        Kill(at, rank): 1.5,
        Hang(at, rank): 1.5,
        Hang(at, rank, survives_sigkill=True): 1,
        BreakGpu(chance.choice((FROM_THE_START, at, at)), chance.choice(pods)): 1.5,
        Evict(at, 0): 2.5,
        Evict(at, worker, chance.choice((None, None, 1))): 4,
        Cut(at, cut_pods, round(long_cut, 2), direction): 6,
        Cut(at, cut_pods, chance.choice((5, 10)), direction): 2,
        ApiOutage(at, chance.choice((10, 70))): 1,
        Break(at, worker, chance.choice(("both", "lead", "worker", "neither"))): 2.5,
        LateStart(chance.choice((0, at)), worker, chance.choice((5, 30))): 1,
    }
    return chance.choices(list(weights), list(weights.values()))[0]
