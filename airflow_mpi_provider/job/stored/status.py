"""What is kept of a job while it runs and after it ends: in annotations, trigger events and XCom."""

from dataclasses import replace
from datetime import datetime, timezone
from typing import Any, Literal

from pydantic import JsonValue

from airflow_mpi_provider import exceptions
from airflow_mpi_provider._python import StrEnum
from airflow_mpi_provider.agent.events import AgentState
from airflow_mpi_provider.agent.measures import Overview, Straggler, Usage
from airflow_mpi_provider.job.stored.tracking import Folder, Record, Stored

BackendName = Literal["kubeflow", "native", "local"]


class State(StrEnum):
    QUEUED = "Queued"
    STARTING = "Starting"
    RUNNING = "Running"
    PAUSED = "Paused"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"
    DISRUPTED = "Disrupted"

    @property
    def terminal(self) -> bool:
        return self in (State.SUCCEEDED, State.FAILED, State.DISRUPTED)


class Cause(StrEnum):
    """Why a job did not succeed."""

    PROGRAM = "program"
    """A container failed: the program, an init container, or a worker's sshd."""
    DELETED = "deleted"
    REJECTED = "rejected"
    """The cluster will never run the job as written: an invalid image name, a forbidden pod."""
    CLUSTER = "cluster"
    """No controller answers, or it ignores the gang request."""
    DISRUPTION = "disruption"
    SUSPENSION = "suspension"
    """A suspension that the job could not resume from. Its restart is not counted."""
    PAUSE = "pause"
    """It was paused, and has been resumed. Its restart is not counted."""
    CAPACITY = "capacity"
    """Its pods found no room, and the next alternative is tried."""
    QUEUED_TIMEOUT = "queued-timeout"
    START_TIMEOUT = "start-timeout"
    RUN_TIMEOUT = "run-timeout"
    STALL_TIMEOUT = "stall-timeout"
    IDLE_TIMEOUT = "idle-timeout"
    METRIC = "metric"
    """A metric was NaN, or outside its ``metric_limits``."""
    DEADLINE = "deadline"
    """The task's ``execution_timeout``."""


NOT_FAULTS = (Cause.SUSPENSION, Cause.PAUSE, Cause.CAPACITY)
"""These end an attempt without using a restart, and can do so before its ranks have started."""


class JobRef(Stored):
    """The address of one job object."""

    name: str
    namespace: str
    uid: str
    kind: str
    backend: BackendName
    api_version: str
    ours: bool = True

    @property
    def is_local(self) -> bool:
        return self.backend == "local"


class Step(Stored):
    """One stretch of the timeline; it lasts until the next begins."""

    state: State
    at: float
    reason: str = ""
    restart: int = 0
    workers: int | None = None
    """How many the ranks ran on, in a job with ``min_workers``."""
    alternative: int = 0


class PodSummary(Stored):
    name: str
    role: str
    node: str = ""
    state: str = ""


class FailureReport(Stored):
    """Why a job did not succeed. Every part is bounded, since it is stored in an annotation."""

    headline: str
    """One line: what failed first, where and why."""
    rank: int | None = None
    pod: str | None = None
    node: str | None = None
    output: tuple[str, ...] = ()
    """The last lines of the rank or pod that failed."""
    events: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()
    stacks: tuple[str, ...] = ()
    """Of a job that hung: where its ranks were, equal stacks grouped."""
    exit_code: int | None = None
    hardware: bool = False
    """The output shows that the node is faulty."""

    def text(self) -> str:
        source = f"rank {self.rank}" if self.rank is not None else self.pod or "the job"
        parts = {
            "Stacks": self.stacks,
            f"Last output of {source}": self.output,
            "Events": self.events,
            "What to try": self.advice,
        }
        sections = ["\n  ".join((f"{title}:", *lines)) for title, lines in parts.items() if lines]
        return "\n\n".join((self.headline, *sections))


class Cursor(Stored):
    """How far one pod's log has been read."""

    timestamp: str
    count: int
    """How many lines of that second were read, from the first with that timestamp on."""


class Status(Stored):
    """All that is known of a job."""

    version: Literal[1] = 1
    job: JobRef
    state: State
    reason: str = ""
    cause: Cause | None = None
    report: FailureReport | None = None
    restarts: int = 0
    uncounted_restarts: int = 0
    """How many of them have used none of ``max_restarts``."""
    will_restart: bool = False
    is_restart_counted: bool = True
    """The restart that follows uses one."""
    started_at: float | None = None
    finished_at: float | None = None
    updated_at: float = 0
    run_seconds: float = 0
    """Time spent running until ``updated_at``, summed over restarts."""
    workers: int | None = None
    """How many the ranks had when they last started. It is None for someone else's job."""
    gpus: int = 0
    """Of those workers."""
    gpu_seconds: float = 0
    """The sum over ``run_seconds`` of the GPUs that the job had."""
    idle_seconds: float = 0
    """The part of ``run_seconds`` that went to stalls and to restarts in place."""
    lost_seconds: float = 0
    """That, and the time between attempts."""
    paused_seconds: float = 0
    """For how long the job has been paused since its first start."""
    goodput: float | None = None
    """The share of the other time since then that was not lost."""
    alternative: int = 0
    """Which of the task's ``alternatives`` this is, from 1. The task's own parameters are 0."""
    moves: tuple[str, ...] = ()
    """For each earlier alternative, a sentence on why the job is not there."""
    avoid_nodes: tuple[str, ...] = ()
    """The nodes that the job is kept off, since they have failed it."""
    lost_nodes: tuple[str, ...] | None = None
    """The nodes that will not report the end of its pods. None if 0.2.0 or an earlier release wrote this."""
    warnings: tuple[str, ...] = ()
    result: JsonValue = None
    metrics: dict[str, JsonValue] = {}
    history: dict[str, tuple[tuple[float, float], ...]] = {}
    """For numeric metrics, a thinned series of (Unix time, value)."""
    usage: Usage | None = None
    """Summed over restarts. It is None if no agent has measured the job."""
    stragglers: tuple[Straggler, ...] = ()
    """All that have been named."""
    overview: Overview | None = None
    """The ranks as they were last seen, and the usage over time."""
    timeline: tuple[Step, ...] = ()
    pods: tuple[PodSummary, ...] = ()
    """The pods that matter most, if there are too many to list."""
    pod_count: int = 0
    """A pod that has a successor is neither counted nor listed, unless the report blames it."""
    tensorboard: str | None = None
    job_id: str | None = None
    checkpoints: Folder | None = None
    outlives_task: bool = False
    """For the page: the job is not stopped when its task ends."""

    @classmethod
    def submitted(cls, job: JobRef, record: Record | None = None) -> "Status":
        if record is None:
            return cls(job=job, state=State.STARTING)
        return cls(
            job=job,
            state=State.STARTING,
            job_id=record.job_id,
            checkpoints=record.checkpoints,
            alternative=record.alternative,
            moves=record.moves,
        )

    @property
    def moves_on(self) -> bool:
        """Whether the next attempt is that of another alternative."""
        return self.cause is Cause.CAPACITY

    @property
    def nodes_not_to_wait_for(self) -> tuple[str, ...]:
        return self.avoid_nodes if self.lost_nodes is None else self.lost_nodes

    def headline(self) -> str:
        return f"Job {self.job.name}: {self.state}" + f", {self.reason}".rstrip(",. ") + "."

    def summary(self) -> dict[str, Any]:
        """What operators and sensors return."""
        return {
            "name": self.job.name,
            "namespace": self.job.namespace,
            "job_id": self.job_id,
            "kind": self.job.kind,
            "backend": self.job.backend,
            "state": self.state.value,
            "restarts": self.restarts,
            "workers": self.workers,
            "alternative": self.alternative,
            "started_at": _iso(self.started_at),
            "finished_at": _iso(self.finished_at),
            "result": self.result,
            "metrics": self.metrics,
            "checkpoints": self.checkpoints.as_mount() if self.checkpoints else None,
            "gpu_seconds": self.gpu_seconds,
            "goodput": self.goodput,
            "stragglers": sorted(each.rank for each in self.stragglers),
            "usage": _usage_summary(self.usage),
            "failure": self.failure(),
        }

    def failure(self) -> dict[str, Any] | None:
        if self.cause is None:
            return None
        report = self.report or FailureReport(headline=self.headline())
        cause = "hardware" if report.hardware else self.cause.value
        return {"cause": cause, "summary": report.headline} | report.model_dump(
            include={"rank", "pod", "node"}
        )

    def error(self) -> exceptions.TrainingJobError | None:
        """The exception that this status stands for; None only for a success."""
        if self.state is State.SUCCEEDED:
            return None
        message = self.report.text() if self.report else self.headline()
        return _ERRORS.get(self.cause, exceptions.JobFailedError)(message, self.summary())


class Outcome(Status):
    """The status of a job that has ended."""

    state: Literal[State.SUCCEEDED, State.FAILED, State.DISRUPTED]

    @classmethod
    def of(cls, status: Status) -> "Outcome":
        return cls.model_validate(dict(status))


class TaskError(Stored):
    """What ended a try, if no failure report of its job says so."""

    version: Literal[1] = 1
    name: str
    """The exception's class."""
    message: str


class EarlierTry(Stored):
    number: int
    status: Status | None = None
    """The last that the try knew of its job, if it had one."""
    error: TaskError | None = None
    ended_at: float | None = None


class Progress(Stored):
    """Saved on a running job, so that the next supervisor carries on where this one stopped."""

    version: Literal[1] = 1
    status: Status
    banked_seconds: float = 0
    """Time spent running before ``running_since``: in earlier attempts, and before suspensions."""
    running_since: float | None = None
    reader: str = ""
    """Whose log the cursors belong to. Anyone else reads from the beginning."""
    cursors: dict[str, Cursor] = {}
    curve_cursors: dict[str, Cursor] = {}
    """How far ``status.history`` covers the logs in which an earlier reader got further than this one."""
    banked_idle_seconds: float = 0
    """``idle_seconds`` of the earlier attempts."""
    banked_paused_seconds: float = 0
    """``paused_seconds`` of the earlier attempts."""
    lead_usage: Usage | None = None
    """The part of ``status.usage`` that the current lead has counted, if it has counted any."""
    banked_usage: Usage | None = None
    """The other part."""
    agent: AgentState | None = None


class Pause(Stored):
    """Kept on a job from ``airflow-mpi pause`` on. It also holds what only the job's pods have shown."""

    version: Literal[1] = 1
    at: float
    resumed_at: float | None = None
    running_since: float | None = None
    gpus: int = 0
    agent: AgentState | None = None


class Whereabouts(Stored):
    """Which of a task's alternatives has its job. It is stored before anything is created there."""

    alternative: int = 0
    may_exist: bool = True
    """If not, nothing of the job can be running there or anywhere else."""
    move: Outcome | None = None
    """The attempt that has ended for lack of capacity, until the next one exists."""
    moves: tuple[str, ...] = ()
    """As in `Status`."""


_ERRORS: dict[Cause | None, type[exceptions.TrainingJobError]] = {
    Cause.REJECTED: exceptions.InvalidJobError,
    Cause.CLUSTER: exceptions.ClusterError,
    Cause.DISRUPTION: exceptions.JobDisruptedError,
    Cause.SUSPENSION: exceptions.JobDisruptedError,
    Cause.PAUSE: exceptions.JobDisruptedError,
    Cause.CAPACITY: exceptions.JobDisruptedError,
    Cause.QUEUED_TIMEOUT: exceptions.JobTimeoutError,
    Cause.START_TIMEOUT: exceptions.JobTimeoutError,
    Cause.RUN_TIMEOUT: exceptions.JobTimeoutError,
    Cause.STALL_TIMEOUT: exceptions.JobTimeoutError,
    Cause.IDLE_TIMEOUT: exceptions.JobTimeoutError,
    Cause.DEADLINE: exceptions.JobTimeoutError,
}


def stored_agent_state(agent: AgentState | None) -> AgentState | None:
    """The status has the result and the metrics, and a job with a verdict is about to have an outcome."""
    return replace(agent, result=None, metrics={}, verdict=None) if agent else None


def _usage_summary(usage: Usage | None) -> dict[str, float | None]:
    return {
        "cpu_seconds": round(usage.cpu_seconds, 2) if usage else None,
        "peak_memory_bytes": usage.peak_memory_bytes if usage else None,
        "gpu_utilization": usage.gpu_utilization if usage else None,
        "peak_gpu_memory_bytes": usage.peak_gpu_memory_bytes if usage else None,
    }


def _iso(moment: float | None) -> str | None:
    return (
        None if moment is None else datetime.fromtimestamp(moment, timezone.utc).isoformat(timespec="seconds")
    )
