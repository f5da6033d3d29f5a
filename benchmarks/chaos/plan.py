"""What each job does and what is done to it, all drawn from the seed."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from itertools import cycle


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
    CRASH = "a rank crashes"
    FLOOD = "12 MB of output and the result"


class Moment(StrEnum):
    SUBMITTED = "on submission"
    RUNNING = "while running"
    ENDED = "as it ends"


class CrashOutcome(Enum):
    """What must become of a job whose rank crashes within seconds of a disruption."""

    FAILS = auto()
    RESTARTS = auto()
    EITHER = auto()


EVICTIONS = (Fault.EVICT_LAUNCHER, Fault.EVICT_WORKER, Fault.EVICT_FOR_GOOD)
NODE_LOSSES = (Fault.LOSE_WORKERS_NODE, Fault.LOSE_LEADS_NODE)
WORKER_FAULTS = (Fault.KILL_WORKER, Fault.STOP_WORKER)
TRIGGERER_FAULTS = (Fault.KILL_TRIGGERER, Fault.STOP_TRIGGERER)

CRASH_CODE = 100
"""The exit code of a crash. It differs from every code with which a program ends."""
SIMULTANEOUS_SECONDS = 3
"""Either of two faults that are at most this far apart may count as the first."""
_GAPS = (0, 1, 4, 5, 6)
_SAVE_SECONDS = 12
"""This is longer than every gap, so that the second fault of a pair comes while ranks still save."""

# These are dealt in turn, so that a short run meets many kinds of fault. Restarting one of Airflow's
# components takes as long as several jobs, so those faults are the rarest.
_COMMON = (Fault.KILL_WORKER, Fault.EVICT_WORKER, Fault.CUT_API, Fault.EXPIRE_TOKEN)
_OTHERS = (Fault.EVICT_LAUNCHER, Fault.STOP_WORKER, Fault.LOSE_REPLIES, Fault.EVICT_FOR_GOOD)
_SINGLES = (
    *(*_COMMON, Fault.KILL_TRIGGERER, Fault.HANG, *_OTHERS, Fault.LOSE_WORKERS_NODE, *_COMMON),
    *(*_COMMON, Fault.STOP_TRIGGERER, Fault.HANG, *_OTHERS, *_COMMON, Fault.HANG),
    *(Fault.LOSE_LEADS_NODE, *_COMMON, Fault.KILL_TRIGGERER, Fault.HANG, *_OTHERS, Fault.KILL_SCHEDULER),
)
PAIRS = (
    (Fault.CUT_API, Fault.EVICT_WORKER),
    (Fault.EVICT_WORKER, Fault.CRASH),
    (Fault.KILL_TRIGGERER, Fault.FLOOD),
    (Fault.EVICT_WORKER, Fault.EVICT_LAUNCHER),
    (Fault.CRASH, Fault.EVICT_WORKER),
    (Fault.CUT_API, Fault.EVICT_LAUNCHER),
    (Fault.EVICT_WORKER, Fault.LOSE_LEADS_NODE),
    (Fault.CUT_API, Fault.FLOOD),
    (Fault.KILL_WORKER, Fault.EVICT_LAUNCHER),
    (Fault.CRASH, Fault.EVICT_LAUNCHER),
    (Fault.HANG, Fault.CUT_API),
    (Fault.LOSE_WORKERS_NODE, Fault.EVICT_LAUNCHER),
    (Fault.EVICT_LAUNCHER, Fault.CRASH),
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
    """The rank that hangs, crashes, or exits with the code."""
    exit_code: int
    exit_code_on_sigterm: int
    faults: tuple[Fault, ...]
    """One or two, in the order in which they come."""
    moment: Moment
    """When the first fault comes."""
    gap_seconds: int
    """How long after the first fault the second comes."""
    outage_seconds: int
    linger_seconds: int
    """How long the program runs on after the faults."""

    @property
    def is_pair(self) -> bool:
        return len(self.faults) > 1

    @property
    def max_restarts(self) -> int:
        return 0 if Fault.EVICT_FOR_GOOD in self.faults else 3

    @property
    def save_seconds(self) -> int:
        """How long a rank takes to exit after SIGTERM."""
        return _SAVE_SECONDS if Fault.CRASH in self.faults else 0

    @property
    def node_loss(self) -> Fault | None:
        return next((fault for fault in self.faults if fault in NODE_LOSSES), None)

    @property
    def crash_outcome(self) -> CrashOutcome:
        """A failure that came first stands, and a disruption that came first excuses it."""
        if self.gap_seconds <= SIMULTANEOUS_SECONDS:
            return CrashOutcome.EITHER
        return CrashOutcome.FAILS if self.faults[0] is Fault.CRASH else CrashOutcome.RESTARTS

    def role_hit_by(self, fault: Fault) -> str:
        """The role of the pod that this eviction or this loss of a node is for."""
        if fault in (Fault.EVICT_LAUNCHER, Fault.LOSE_LEADS_NODE):
            return "launcher" if self.kind == "mpi" else "master"
        return "worker"

    def __str__(self) -> str:
        mode = "deferred" if self.deferred else "blocking"
        what = f"{self.kind}, {self.backend}, {mode}, exit {self.exit_code}"
        faults = f"{self.faults[0]} {self.moment}"
        if self.is_pair:
            faults += f", and {self.gap_seconds} s later {self.faults[1]}"
        return f"{self.name} ({what}; {faults})"


def plan(count: int, seed: int, backends: Sequence[str], pair_every: int = 3) -> list[Job]:
    """:param pair_every: one job in this many gets two faults."""
    dice = random.Random(seed)
    dealt = _deal(count, pair_every)
    return [_job(f"job{number}", faults, dice, backends) for number, faults in enumerate(dealt)]


def _deal(count: int, pair_every: int) -> Iterator[tuple[Fault, ...]]:
    singles = cycle(_SINGLES)
    pairs = cycle(PAIRS)
    for number in range(1, count + 1):
        yield next(pairs) if number % pair_every == 0 else (next(singles),)


def _job(name: str, faults: tuple[Fault, ...], dice: random.Random, backends: Sequence[str]) -> Job:
    deferred = _is_deferred(faults, dice)
    kind = "pytorch" if dice.random() < 0.4 else "mpi"
    workers = 2 if kind == "pytorch" or dice.random() < 0.1 else 1
    slots = _slots(faults, workers, dice)
    return Job(
        name=name,
        kind=kind,
        backend=dice.choice(backends),
        deferred=deferred,
        workers=workers,
        slots=slots,
        culprit=dice.randrange(workers * slots),
        exit_code=_exit_code(faults, dice),
        exit_code_on_sigterm=dice.choice((0, 143)),
        faults=faults,
        moment=dice.choice(_moments(faults, deferred)),
        gap_seconds=dice.choice(_GAPS),
        outage_seconds=dice.choice(_outages(faults)),
        linger_seconds=dice.randint(0, 4),
    )


def _is_deferred(faults: tuple[Fault, ...], dice: random.Random) -> bool:
    if faults[0] in TRIGGERER_FAULTS:
        return True
    if faults[0] in WORKER_FAULTS and len(faults) > 1:
        # A pair comes while the job runs, and only a blocking task has a worker then.
        return False
    return dice.random() < 0.45


def _slots(faults: tuple[Fault, ...], workers: int, dice: random.Random) -> int:
    if Fault.HANG in faults:
        # These ranks call no collective, so a hung one is known only because three others differ from it.
        return 4 // workers
    if Fault.CRASH in faults:
        # Each pod needs a rank that is still saving after the culprit has crashed.
        return 2
    return dice.choice((1, 2))


def _exit_code(faults: tuple[Fault, ...], dice: random.Random) -> int:
    if Fault.FLOOD in faults:
        # Only a task that succeeds shows whether it has the result.
        return 0
    return dice.randint(2, 99) if dice.random() < 0.25 else 0


def _moments(faults: tuple[Fault, ...], deferred: bool) -> tuple[Moment, ...]:
    if len(faults) > 1 or faults[0] in (Fault.EVICT_FOR_GOOD, Fault.HANG, *NODE_LOSSES):
        return (Moment.RUNNING,)
    if faults[0] in WORKER_FAULTS and deferred:
        # A deferred task has a worker only while it submits, and again once it resumes.
        return (Moment.SUBMITTED, Moment.ENDED, Moment.ENDED)
    return (Moment.SUBMITTED, Moment.RUNNING, Moment.RUNNING, Moment.ENDED)


def _outages(faults: tuple[Fault, ...]) -> tuple[int, ...]:
    """The lengths that an outage of the API may have. In a pair it outlasts the other fault."""
    if Fault.FLOOD in faults or Fault.HANG in faults:
        return (35,)
    if len(faults) > 1:
        return (10, 20)
    return (2, 4, 6, 8, 10, 15, 15, 60)
