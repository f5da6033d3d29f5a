"""What the agent tells Airflow, and the facts that a verdict is made from. Both sides import this module.

Each `Event` travels in the lead pod's logs, and `channel` gives it its form there. They are stored forms: a
reader ignores fields that it does not know, and a change that an older reader would misread raises `VERSION`.
"""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Union

from .measures import Straggler, Usage

VERSION = 1

# The phases of the lead.
WAITING = "waiting"
RUNNING = "running"
RESTARTING = "restarting"
ENDED = "ended"

# The causes for which a run of the ranks ends.
SUCCESS = "success"
DISRUPTION = "disruption"
HARDWARE = "hardware"
STALLED = "stall"
COLLECTIVE_TIMEOUT = "collective-timeout"
EXIT = "exit"
TIME_LIMIT = "time-limit"
METRIC = "metric"  # A metric has broken its metric_limits.
IDLE = "idle"  # time_limits.idle has passed.
MISTAKE = "mistake"  # No rank has failed by itself, but they do not work together.
LAUNCHER = "launcher"  # The command starts a launcher, so it is started again, once in each pod.
GROWTH = "growth"  # Further workers have arrived, and the ranks start again to include them.
VOLUME = "volume"  # The pods do not share the volume of `checkpoints`, or it does not answer.

# The first word of the lead's termination message, when its program was not at fault.
TERMINATED = "terminated"  # This pod was told to stop. A worker says it too.
CUT_OFF = "cut-off"  # This pod could reach neither the other pods nor the cluster. A worker says it too.
WORKER_TERMINATED = "worker-terminated"  # The host name of a worker that was told to stop follows.
WORKER_LOST = "worker-lost"  # The host name of a worker whose connection closed follows.
WORKER_SILENT = "worker-silent"  # The host name of a worker whose node stopped answering follows.
WORKER_FENCED = "worker-fenced"  # The host name of a worker that lost touch for a while follows.
WORKER_MISSING = "worker-missing"  # The host name of a worker that never called follows.
RUN_TIMEOUT = "run-timeout"  # time_limits.run has passed.
STALL = "stall"  # time_limits.stall has passed.
HANDED_OVER = "handed-over"  # This pod was told to stop, and the workers wait for its successor.
NO_HISTORY = "no-history"  # The last lead has handed over, but none of its workers has met this one.
FAULTY_NODE = "faulty-node"  # This pod makes way for one on another node. A worker says it too.

# A worker's termination message.
RELEASED = "released"  # Its lead has ended.
REPLACED = "replaced"  # Another pod has its place.
LEAD_LOST = "lead-lost"  # Its lead stopped answering.
LEAD_GONE = "lead-gone"  # The session of a lead without the agent closed.

SIGTERM_EXIT = 143
"""The exit code of a lead or a worker that has ended through no fault of the program."""
SUCCESSOR_EXIT = 121
"""The exit code with which an agent has its Job make the pod with the next index, without a back-off."""

_TALLY = "\nrestarts "
_TALLY_NUMBERS = re.compile(r"(\d{1,9})(?: (\d{1,9}) (\d{1,12})(?: ([012]))?)?", re.ASCII)
_ONLY_TRIED = re.compile(r"(?:KeyError|AttributeError|StopIteration|_?queue\.Empty)\b")


class Saves(enum.IntEnum):
    """What is known of checkpoints since the ranks last started. Within a run the value only rises."""

    UNWATCHED = 0
    NONE_NEW = 1
    NEW = 2


class Tally(NamedTuple):
    """What the restart budget needs. It ends a termination message, which outlasts the logs."""

    restarts: int = 0
    uncounted: int = 0
    resumed_at: float = 0
    """When the ranks last started, in Unix seconds. It is 0 if that is not known."""
    saves: int = Saves.UNWATCHED

    def added_if_news(self, termination_message: str, earlier_restarts: int) -> str:
        """It is added if it says more than the record of an attempt that follows so many restarts."""
        is_news = self.restarts > earlier_restarts or self.saves != Saves.UNWATCHED
        return self.added_to(termination_message) if is_news else termination_message

    def added_to(self, termination_message: str) -> str:
        text = f"{termination_message}{_TALLY}{self.restarts} {self.uncounted} {self.resumed_at:.0f}"
        return text if self.saves == Saves.UNWATCHED else f"{text} {self.saves:d}"


def split_tally(termination_message: str) -> tuple[str, Tally]:
    """The message without its tally, and that tally. An agent of 0.2.0 writes only the first number."""
    message, _, numbers = termination_message.partition(_TALLY)
    found = _TALLY_NUMBERS.fullmatch(numbers)
    return message, Tally(*map(int, found.groups("0"))) if found else Tally()


@dataclass(frozen=True)
class RankExit:
    """A process that ended badly. Every source knows only some of the fields."""

    position: int
    """Orders it among the other exits."""
    rank: int | None = None
    host: str | None = None
    code: int | None = None
    signal: int | None = None


@dataclass(frozen=True)
class PrintedException:
    position: int
    """Orders it among the other exceptions."""
    rank: int | None
    exception: str
    """The first line of the exception: its class and message."""
    followed_by_output: tuple[str, ...]
    """What the same rank printed afterwards."""
    host: str | None = None
    causes: tuple[str, ...] = ()
    """The exceptions that it was raised from or while handling, the first one first."""
    is_uncaught: bool = False
    """The probe has seen Python end of it. One that was only printed may have been handled."""

    @property
    def chain(self) -> str:
        """The first of a chain is the cause, unless the program had only tried something else before."""
        first = next((cause for cause in self.causes if not _ONLY_TRIED.match(cause)), None)
        if first and first != self.exception:
            return f"{first}, and then {self.exception}"
        return self.exception

    @property
    def text(self) -> str:
        return "\n".join((*self.causes, self.exception, *self.followed_by_output))


@dataclass(frozen=True)
class LastOutput:
    """What one process printed last, without a pause."""

    rank: int | None
    host: str | None
    lines: tuple[str, ...]


@dataclass(frozen=True)
class Departure:
    """A worker whose ranks can no longer take part in the run."""

    pod: str
    host: str
    word: str
    """One of the ``WORKER_*`` words, which says how it left."""
    began_at: float
    """When it was told to stop, or was last heard."""
    has_successor: bool = False


@dataclass(frozen=True)
class Interruption:
    """Something that ends the job, whatever its ranks do."""

    word: str
    reason: str
    at: float = 0


@dataclass(frozen=True)
class Hang:
    """What the ranks' stacks show."""

    rank: int | None
    """The suspect, if the stacks decide."""
    finding: str
    """The words that follow the suspect's name. Without a suspect, a whole clause."""
    stacks: tuple[str, ...]
    pod: str | None = None
    is_at_rendezvous: bool = False
    """The ranks have not all found each other yet."""

    @property
    def description(self) -> str:
        return self.finding if self.rank is None else f"rank {self.rank} in pod {self.pod} {self.finding}"


@dataclass(frozen=True)
class Mistake:
    """How the ranks have failed to work together."""

    finding: str
    """The words that follow the rank's name. Without a rank, a whole clause."""
    remedy: str
    rank: int | None = None
    pod: str | None = None


@dataclass(frozen=True)
class Breach:
    """A limit of the user's that a running program has broken."""

    cause: str
    """`METRIC` or `IDLE`."""
    reason: str
    rank: int | None = None
    """The one that has reported the metric."""
    pod: str | None = None


@dataclass(frozen=True)
class GpuFault:
    """What ``nvidia-smi`` has shown in one pod."""

    pod: str
    node: str
    finding: str

    @property
    def description(self) -> str:
        place = f" on node {self.node}" if self.node else ""
        return f"pod {self.pod}{place} has a faulty GPU: {self.finding}"


@dataclass(frozen=True)
class Culprit:
    """The process that failed of its own accord."""

    rank: int | None = None
    host: str | None = None
    """Its pod's name, or what MPI calls that pod."""
    code: int | None = None
    signal: int | None = None
    raised: PrintedException | None = None
    last_output: tuple[str, ...] = ()
    """Set if it left no exception."""
    memory_bytes: int | None = None
    """The most that it has held."""

    @property
    def words(self) -> str:
        """The only text that says why it has failed."""
        return self.raised.text if self.raised else "\n".join(self.last_output)

    @property
    def exit_code(self) -> int | None:
        """The code as a shell would give it."""
        if self.code is None and self.signal is not None:
            return 128 + self.signal
        return self.code


@dataclass(frozen=True)
class Verdict:
    """Why a run of the ranks has ended."""

    cause: str
    reason: str = ""
    exit_code: int | None = None
    """The culprit's, or else the program's."""
    termination_message: str = ""
    """Set if the program is not at fault."""
    culprit: Culprit | None = None
    hang: Hang | None = None
    began_at: float | None = None
    """When training stopped, if that was before anyone noticed."""
    output: tuple[str, ...] = ()
    """The last lines of the culprit and of the launcher, with their rank tags."""
    mistake: Mistake | None = None
    gpu_faults: tuple[GpuFault, ...] = ()
    nodes: dict[str, str] = field(default_factory=dict)
    """The nodes of the pods that it blames. Their Job may have deleted them before Airflow looks."""

    @property
    def container_exit_code(self) -> int:
        return SIGTERM_EXIT if self.termination_message or self.exit_code is None else self.exit_code


@dataclass(frozen=True)
class Fault:
    """What made the lead restart the ranks in place."""

    cause: str
    reason: str
    restart: int
    """How many restarts came before it."""
    began_at: float
    at: float
    """When it was noticed."""
    resumed_at: float | None = None
    is_counted: bool = True
    """Its restart uses one of ``max_restarts``."""
    uncounted: int = 0
    """How many of the restarts before it did not."""
    vacant_in_run: int = 0
    """How many positions had no worker in the run that it has ended."""


@dataclass(frozen=True)
class VolumeMark:
    """An empty file that one pod has written to the volume of ``checkpoints``, and that all must see."""

    name: str
    pod: str
    node: str


@dataclass(frozen=True)
class Vacancies:
    """The positions without a worker over time, in a job with ``min_workers``. They hold no GPUs."""

    count: int = 0
    since: float = 0
    earlier_seconds: float = 0
    """The sum over all positions of the time for which each was vacant before ``since``."""

    def seconds(self, until: float) -> float:
        return self.earlier_seconds + self.count * max(0, until - self.since)

    def changed_to(self, count: int, at: float) -> Vacancies:
        return Vacancies(count, at, self.seconds(at))


@dataclass(frozen=True)
class AgentState:
    """All that the lead knows of the job. Each state replaces those before it. Times are Unix seconds."""

    phase: str
    number: int = 0
    """A later state has a higher number."""
    at: float = 0
    pod: str = ""
    """The lead's own. A job has several leads in turn if the cluster retries it."""
    restarts: int = 0
    started_at: float | None = None
    faults: tuple[Fault, ...] = ()
    lost_seconds: float = 0
    """The time that was lost to the faults from which the job has resumed."""
    left: tuple[str, ...] = ()
    """The pods that are no longer part of the job."""
    replace: tuple[str, ...] = ()
    """Those of them whose nodes have failed, and for which no controller will make another."""
    stuck: tuple[str, ...] = ()
    """The pods with a process that SIGKILL did not end, which may keep their containers from ending."""
    result: Any = None
    metrics: dict[str, Any] = field(default_factory=dict)
    verdict: Verdict | None = None
    """Set in the phase ``ended`` unless ``setup`` has failed, and before that together with ``failed_at``."""
    failed_at: float | None = None
    """When the program failed for good. The other ranks may go on saving long after that."""
    hang: Hang | None = None
    """Where the ranks are, while some of them wait at a rendezvous, or have waited long in a collective."""
    uncounted: int = 0
    """How many of the restarts have used none of ``max_restarts``."""
    faulty_nodes: tuple[str, ...] = ()
    """The nodes that pods have left for their GPUs."""
    failed_checks: int = 0
    """How often pods have been replaced for their GPUs since the ranks last started, or before they did."""
    usage: Usage | None = None
    memory_peaks: dict[str, int] = field(default_factory=dict)
    """The most bytes that the fullest pods, and any that a verdict blames, have held in the current run."""
    stragglers: tuple[Straggler, ...] = ()
    """Each as it was first found."""
    warnings: tuple[str, ...] = ()
    saves: int = Saves.UNWATCHED
    """One of `Saves`."""
    volume_mark: VolumeMark | None = None
    vacant_in_run: int = 0
    """How many positions had no worker when the ranks last started. Only ``min_workers`` allows any."""
    vacancies: Vacancies = Vacancies()

    @property
    def open_fault(self) -> Fault | None:
        """The fault after which the ranks have not started again."""
        return self.faults[-1] if self.faults and self.faults[-1].resumed_at is None else None

    @property
    def tally(self) -> Tally:
        starts = [self.started_at, *(fault.resumed_at for fault in self.faults)]
        return Tally(self.restarts, self.uncounted, max(start or 0 for start in starts), self.saves)


@dataclass(frozen=True)
class ReturnValue:
    """What a task's function returned, if that is too large for a result."""

    packed: str


@dataclass(frozen=True)
class PackedOverview:
    """A `measures.Overview`. It is sent often, and most readers pass it over."""

    packed: str
    """Its JSON, in zlib and base64."""


@dataclass(frozen=True)
class LogEntry:
    at: float
    metrics: dict[str, Any]


@dataclass(frozen=True)
class TrainerLog:
    """What Hugging Face's Trainer has logged since the last such event."""

    entries: tuple[LogEntry, ...]


Event = Union[AgentState, ReturnValue, PackedOverview, TrainerLog]
