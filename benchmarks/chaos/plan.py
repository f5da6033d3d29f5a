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


class Moment(StrEnum):
    SUBMITTED = "on submission"
    RUNNING = "while running"
    ENDED = "as it ends"


EVICTIONS = (Fault.EVICT_LAUNCHER, Fault.EVICT_WORKER, Fault.EVICT_FOR_GOOD)
WORKER_FAULTS = (Fault.KILL_WORKER, Fault.STOP_WORKER)
_TRIGGERER_FAULTS = (Fault.KILL_TRIGGERER, Fault.STOP_TRIGGERER)

# Dealt in this order over and over, so that even five jobs meet five kinds of fault. Restarting one of
# Airflow's components takes as long as several jobs, so those faults are the rarest.
_COMMON = (Fault.KILL_WORKER, Fault.EVICT_WORKER, Fault.CUT_API, Fault.EXPIRE_TOKEN)
_OTHERS = (Fault.EVICT_LAUNCHER, Fault.STOP_WORKER, Fault.LOSE_REPLIES, Fault.EVICT_FOR_GOOD)
_DECK = (
    *(*_COMMON, Fault.KILL_TRIGGERER, *_OTHERS, *_COMMON),
    *(*_COMMON, Fault.STOP_TRIGGERER, *_OTHERS, *_COMMON),
    *(*_COMMON, Fault.KILL_TRIGGERER, *_OTHERS, Fault.KILL_SCHEDULER),
)


@dataclass(frozen=True)
class Job:
    name: str
    backend: str
    deferred: bool
    workers: int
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

    def __str__(self) -> str:
        mode = "deferred" if self.deferred else "blocking"
        return f"{self.name} ({self.backend}, {mode}, exit {self.exit_code}; {self.fault} {self.moment})"


def plan(count: int, seed: int, backends: Sequence[str]) -> list[Job]:
    dice = random.Random(seed)
    return [_job(number, dice, backends) for number in range(count)]


def _job(number: int, dice: random.Random, backends: Sequence[str]) -> Job:
    fault = _DECK[number % len(_DECK)]
    deferred = fault in _TRIGGERER_FAULTS or dice.random() < 0.45
    moments = [Moment.SUBMITTED, Moment.RUNNING, Moment.RUNNING, Moment.ENDED]
    if fault is Fault.EVICT_FOR_GOOD:
        moments = [Moment.RUNNING]
    elif fault in WORKER_FAULTS and deferred:
        # A deferred task has a worker only while it submits, and again once it resumes.
        moments = [Moment.SUBMITTED, Moment.ENDED, Moment.ENDED]
    return Job(
        name=f"job{number}",
        backend=dice.choice(backends),
        deferred=deferred,
        workers=2 if dice.random() < 0.1 else 1,
        exit_code=dice.randint(2, 99) if dice.random() < 0.25 else 0,
        exit_code_on_sigterm=dice.choice((0, 143)),
        fault=fault,
        moment=dice.choice(moments),
        outage_seconds=dice.choice((2, 4, 6, 8, 10, 15, 15, 60)),
        linger_seconds=dice.randint(0, 4),
    )
