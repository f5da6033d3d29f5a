"""What each job does and what is done to it, all drawn from the seed."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum


class Fault(StrEnum):
    KILL_WORKER = "worker killed"
    STOP_WORKER = "worker shut down"
    KILL_SCHEDULER = "scheduler killed with its workers"
    KILL_TRIGGERER = "triggerer killed"
    STOP_TRIGGERER = "triggerer shut down"
    CUT_API = "API cut"
    LOSE_REPLIES = "replies to writes lost"
    EXPIRE_TOKEN = "token expired"
    EVICT_LAUNCHER = "launcher evicted"
    EVICT_WORKER = "worker pod evicted"
    EVICT_FOR_GOOD = "evicted with no restart left"
    HANG = "a rank hangs"
    LOSE_WORKERS_NODE = "a worker's node lost"
    LOSE_LEADS_NODE = "the lead's node lost"


class Moment(StrEnum):
    SUBMITTED = "on submission"
    RUNNING = "while running"
    ENDED = "as it ends"


EVICTIONS = (Fault.EVICT_LAUNCHER, Fault.EVICT_WORKER, Fault.EVICT_FOR_GOOD)
NODE_LOSSES = (Fault.LOSE_WORKERS_NODE, Fault.LOSE_LEADS_NODE)
WORKER_FAULTS = (Fault.KILL_WORKER, Fault.STOP_WORKER)
_TRIGGERER_FAULTS = (Fault.KILL_TRIGGERER, Fault.STOP_TRIGGERER)

# Dealt in this order over and over, so that even five jobs meet five kinds of fault. Restarting one of
# Airflow's components takes as long as several jobs, so those faults are the rarest.
_COMMON = (Fault.KILL_WORKER, Fault.EVICT_WORKER, Fault.CUT_API, Fault.EXPIRE_TOKEN)
_OTHERS = (Fault.EVICT_LAUNCHER, Fault.STOP_WORKER, Fault.LOSE_REPLIES, Fault.EVICT_FOR_GOOD)
_DECK = (
    *(*_COMMON, Fault.KILL_TRIGGERER, Fault.HANG, *_OTHERS, Fault.LOSE_WORKERS_NODE, *_COMMON),
    *(*_COMMON, Fault.STOP_TRIGGERER, Fault.HANG, *_OTHERS, *_COMMON, Fault.HANG),
    *(Fault.LOSE_LEADS_NODE, *_COMMON, Fault.KILL_TRIGGERER, Fault.HANG, *_OTHERS, Fault.KILL_SCHEDULER),
)


@dataclass(frozen=True)
class Job:
    name: str
    kind: str
    backend: str
    deferred: bool
    workers: int
    slots: int
    culprit: int
    """The rank that hangs, or exits with the code."""
    exit_code: int
    exit_code_on_sigterm: int
    fault: Fault
    moment: Moment
    outage_seconds: int
    linger_seconds: int
    """How long the program runs on after the fault."""

    @property
    def max_restarts(self) -> int:
        return 0 if self.fault is Fault.EVICT_FOR_GOOD else 3

    @property
    def victim(self) -> str:
        """The role of the pod that an eviction or a node's loss is for."""
        if self.fault in (Fault.EVICT_LAUNCHER, Fault.LOSE_LEADS_NODE):
            return "launcher" if self.kind == "mpi" else "master"
        return "worker"

    def __str__(self) -> str:
        mode = "deferred" if self.deferred else "blocking"
        what = f"{self.kind}, {self.backend}, {mode}, exit {self.exit_code}"
        return f"{self.name} ({what}; {self.fault} {self.moment})"


def plan(count: int, seed: int, backends: Sequence[str]) -> list[Job]:
    dice = random.Random(seed)
    return [_job(number, dice, backends) for number in range(count)]


def _job(number: int, dice: random.Random, backends: Sequence[str]) -> Job:
    fault = _DECK[number % len(_DECK)]
    deferred = fault in _TRIGGERER_FAULTS or dice.random() < 0.45
    moments = [Moment.SUBMITTED, Moment.RUNNING, Moment.RUNNING, Moment.ENDED]
    if fault in (Fault.EVICT_FOR_GOOD, Fault.HANG, *NODE_LOSSES):
        moments = [Moment.RUNNING]
    elif fault in WORKER_FAULTS and deferred:
        # A deferred task has a worker only while it submits, and again once it resumes.
        moments = [Moment.SUBMITTED, Moment.ENDED, Moment.ENDED]
    kind = "pytorch" if dice.random() < 0.4 else "mpi"
    workers = 2 if kind == "pytorch" or dice.random() < 0.1 else 1
    # These ranks call no collective, so a hung one is known by being the odd one out.
    slots = 4 // workers if fault is Fault.HANG else dice.choice((1, 2))
    return Job(
        name=f"job{number}",
        kind=kind,
        backend=dice.choice(backends),
        deferred=deferred,
        workers=workers,
        slots=slots,
        culprit=dice.randrange(workers * slots),
        exit_code=dice.randint(2, 99) if dice.random() < 0.25 else 0,
        exit_code_on_sigterm=dice.choice((0, 143)),
        fault=fault,
        moment=dice.choice(moments),
        outage_seconds=dice.choice((2, 4, 6, 8, 10, 15, 15, 60)),
        linger_seconds=dice.randint(0, 4),
    )
