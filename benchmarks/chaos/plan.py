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
    CLEAR = "task cleared"
    CUT_OTHER_API = "the other connection's API cut"


class Change(StrEnum):
    """What happens to the capacity that a job has."""

    START_WITHOUT_POOL = "first pool empty"
    LOSE_POOL = "first pool taken away"
    START_SMALL = "one GPU short at the start"
    SHRINK = "one GPU taken away"
    GROW = "the GPU returned"
    PAUSE = "paused and resumed"


class Phase(StrEnum):
    """When, during a change, its fault comes."""

    EARLY = "as it begins"
    """The job waits for nodes, the pool has just changed, or the ranks save for a pause."""
    MIDDLE = "half way"
    """The job is leaving its first place, its ranks have saved for a new size, or it is paused."""
    LATE = "as it ends"
    """The next alternative has been created, the ranks have their new size, or the job has been resumed."""


class Place(StrEnum):
    """Where a job's alternative is."""

    SAME_NAMESPACE = "same namespace"
    OTHER_NAMESPACE = "another namespace"
    OTHER_CONNECTION = "another connection"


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
MOVES = (Change.START_WITHOUT_POOL, Change.LOSE_POOL)
RESIZES = (Change.START_SMALL, Change.SHRINK, Change.GROW)
STARTS = (Change.START_WITHOUT_POOL, Change.START_SMALL)
LOSSES = (Change.LOSE_POOL, Change.SHRINK)

CAPACITY_SECONDS = 6
"""How long a job waits for nodes before it moves."""
CRASH_CODE = 100
"""The exit code of a crash. It differs from every code with which a program ends."""
SIMULTANEOUS_SECONDS = 3
"""Either of two faults that are at most this far apart may count as the first."""
_GAPS = (0, 1, 4, 5, 6)
_SAVE_SECONDS = 12
"""This is longer than every gap, so that the second fault of a pair comes while ranks still save."""
_SHORT_SAVE_SECONDS = 3
"""This leaves time for a fault while ranks save, and is shorter than the last call for a lost worker."""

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
SEQUENCES = (
    (Change.START_WITHOUT_POOL, Change.PAUSE),
    (Change.SHRINK, Change.GROW),
    (Change.LOSE_POOL,),
    (Change.START_SMALL, Change.PAUSE, Change.GROW),
    (Change.PAUSE, Change.LOSE_POOL),
    (Change.SHRINK, Change.LOSE_POOL),
    (Change.START_WITHOUT_POOL,),
    (Change.PAUSE,),
    (Change.LOSE_POOL, Change.PAUSE),
    (Change.START_SMALL, Change.GROW, Change.SHRINK),
)
# A fault that is named twice is drawn twice as often.
_DURING_CHANGES = (
    *(Fault.KILL_WORKER, Fault.KILL_WORKER, Fault.KILL_WORKER, Fault.STOP_WORKER, Fault.KILL_SCHEDULER),
    *(Fault.KILL_TRIGGERER, Fault.KILL_TRIGGERER, Fault.STOP_TRIGGERER),
    *(Fault.CLEAR, Fault.CLEAR, Fault.CLEAR, Fault.EVICT_LAUNCHER, Fault.EVICT_WORKER),
    *(Fault.CUT_API, Fault.CUT_API, Fault.CUT_OTHER_API, Fault.CUT_OTHER_API),
    *(Fault.LOSE_REPLIES, Fault.EXPIRE_TOKEN),
)


@dataclass(frozen=True)
class Stage:
    """A change, and the fault that comes during it."""

    change: Change
    fault: Fault
    phase: Phase

    def __str__(self) -> str:
        return f"{self.change}, with {self.fault} {self.phase}"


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
    """In the order in which they come. A job with stages has one for each, and any other has one or two."""
    moment: Moment
    """When the first fault comes."""
    gap_seconds: int
    """How long after the first fault the second comes."""
    outage_seconds: int
    linger_seconds: int
    """How long the program runs on after the faults."""
    stages: tuple[Stage, ...] = ()
    """Each begins once the job runs as it should after the one before."""
    place: Place | None = None
    """That of the job's alternative, if it has one."""

    @property
    def is_pair(self) -> bool:
        return len(self.faults) > 1 and not self.stages

    def meets(self, *changes: Change) -> bool:
        return any(stage.change in changes for stage in self.stages)

    @property
    def min_workers(self) -> int | None:
        return self.workers - 1 if self.meets(*RESIZES) else None

    @property
    def alternative_workers(self) -> int:
        """It differs from the size at which the job leaves, so a result shows which of them it counts."""
        return self.workers if self.min_workers else self.workers - 1

    @property
    def may_restart(self) -> bool:
        return Fault.EVICT_FOR_GOOD not in self.faults

    @property
    def max_restarts(self) -> int:
        if not self.stages:
            return 3 if self.may_restart else 0
        # Nothing is allowed for a pause or for growth, so a job fails if either is counted.
        losses = sum(stage.change in LOSSES for stage in self.stages)
        evictions = sum(fault in EVICTIONS for fault in self.faults)
        # After an eviction that follows growth, a job grows again only while it has a restart left.
        return losses + 2 * evictions

    @property
    def save_seconds(self) -> int:
        """How long a rank takes to exit after SIGTERM."""
        if self.stages:
            return _SHORT_SAVE_SECONDS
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
        if self.place:
            what += f", alternative in {self.place}"
        if self.stages:
            return f"{self.name} ({what}; {'; '.join(map(str, self.stages))})"
        faults = f"{self.faults[0]} {self.moment}"
        if self.is_pair:
            faults += f", and {self.gap_seconds} s later {self.faults[1]}"
        return f"{self.name} ({what}; {faults})"


def plan(
    count: int, seed: int, backends: Sequence[str], pair_every: int = 3, scarce_every: int = 4
) -> list[Job]:
    """Draw the jobs of a run.

    :param scarce_every: one job in this many meets changes of its capacity. With 0 none does.
    :param pair_every: of the other jobs, one in this many gets two faults.
    """
    dice = random.Random(seed)
    dealt = _deal(count, pair_every)
    sequences = cycle(SEQUENCES)
    places = cycle(Place)
    jobs = []
    for number in range(count):
        name = f"job{number}"
        if scarce_every and (number + 1) % scarce_every == 0:
            changes = next(sequences)
            place = next(places) if set(changes) & set(MOVES) else None
            jobs.append(_scarce_job(name, changes, place, dice, backends))
        else:
            jobs.append(_job(name, next(dealt), dice, backends))
    return jobs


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


def _scarce_job(
    name: str, changes: tuple[Change, ...], place: Place | None, dice: random.Random, backends: Sequence[str]
) -> Job:
    deferred = dice.random() < 0.5
    stages = tuple(_stage(change, deferred, place, dice) for change in changes)
    faults = tuple(stage.fault for stage in stages)
    is_elastic = bool(set(changes) & set(RESIZES))
    workers = dice.choice((2, 3)) if is_elastic else 2
    slots = dice.choice((1, 1, 2))
    return Job(
        name=name,
        kind=dice.choice(("pytorch", "mpi")),
        backend="native" if is_elastic else dice.choice(backends),
        deferred=deferred,
        workers=workers,
        slots=slots,
        # The culprit is a rank that the job has at each of its sizes.
        culprit=dice.randrange((workers - 1) * slots),
        exit_code=_exit_code(faults, dice),
        exit_code_on_sigterm=dice.choice((0, 143)),
        faults=faults,
        moment=Moment.RUNNING,
        gap_seconds=dice.choice(_GAPS),
        outage_seconds=dice.choice((4, 10, 20)),
        linger_seconds=dice.randint(3, 6),
        stages=stages,
        place=place,
    )


def _stage(change: Change, deferred: bool, place: Place | None, dice: random.Random) -> Stage:
    drawn = (Stage(change, fault, phase) for fault in _DURING_CHANGES for phase in Phase)
    return dice.choice([stage for stage in drawn if _can_strike(stage, deferred, place)])


def _can_strike(stage: Stage, deferred: bool, place: Place | None) -> bool:
    """Whether the fault has a target in that phase, and leaves the job's right end known."""
    if stage.change is Change.START_SMALL and stage.phase is Phase.MIDDLE:
        return False
    if stage.fault in TRIGGERER_FAULTS:
        return deferred
    if stage.fault is Fault.CUT_OTHER_API:
        return place is Place.OTHER_CONNECTION
    if stage.fault in EVICTIONS:
        # A successor that is slow to find its node could make a job with an alternative move.
        is_paused = stage.change is Change.PAUSE and stage.phase is Phase.MIDDLE
        return place is None and not is_paused
    if stage.fault in WORKER_FAULTS and deferred:
        # A deferred task has a worker again only to make the next attempt.
        return stage.change not in RESIZES and stage.phase is Phase.LATE
    return True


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
