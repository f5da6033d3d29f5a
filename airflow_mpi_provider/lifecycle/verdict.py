"""The states of a job, and the judgement of one snapshot."""

from dataclasses import dataclass

from airflow_mpi_provider._python import StrEnum
from airflow_mpi_provider.lifecycle.snapshot import Pod


class State(StrEnum):
    QUEUED = "Queued"
    STARTING = "Starting"
    RUNNING = "Running"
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
    QUEUED_TIMEOUT = "queued-timeout"
    START_TIMEOUT = "start-timeout"
    RUN_TIMEOUT = "run-timeout"
    STALL_TIMEOUT = "stall-timeout"
    DEADLINE = "deadline"
    """The task's ``execution_timeout``."""


@dataclass(frozen=True, slots=True)
class Verdict:
    state: State
    reason: str = ""
    """Why the job waits, or what the cluster says ended it: a clause without the job's name."""
    cause: Cause | None = None
    pod: Pod | None = None
    """The pod that failed or was taken away first."""
    container: str | None = None
    """The container of ``pod`` that failed, if it is not the main one."""
    started_at: float | None = None
    """When the program began to run."""
    finished_at: float | None = None
    recheck_at: float | None = None
    """When time alone will change this verdict."""
