"""The protocol between the runner and the places where jobs run."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from airflow_mpi_provider.lifecycle.outcome import Outcome, Progress
from airflow_mpi_provider.lifecycle.snapshot import JobRef, Pod, Snapshot
from airflow_mpi_provider.render.plan import Plan
from airflow_mpi_provider.spec.jobs import JobSpec
from airflow_mpi_provider.spec.tracking import Attempt

Say = Callable[[str], None]


class LogGoneError(Exception):
    """The container has no log: it never started, or its pod no longer exists."""


class Observation(Protocol):
    """A live view of one job, kept current at no cost to the caller."""

    def snapshot(self) -> Snapshot | None:
        """The latest view, which may lag behind `Backend.read`; None until there is one."""

    def trouble(self) -> str | None:
        """Why the view is not being kept current, if it is not.

        :raises ClusterError: if it never will be.
        """


class Backend(Protocol):
    """Every method may be repeated after a crash, and raises `ClusterError` when it has to give up."""

    def now(self) -> float:
        """The time on the clock that stamps the job's objects."""

    async def plan(self, spec: JobSpec, attempt: Attempt, say: Say) -> Plan:
        """Decide how the job runs here, creating nothing.

        :raises InvalidJobError: if it cannot.
        """

    async def create(self, plan: Plan) -> JobRef:
        """Create whatever part of the plan does not exist yet, and set the job going."""

    async def find(self, job_id: str, namespace: str | None) -> list[JobRef]:
        """The attempts of this job that still exist, oldest first."""

    async def await_vacancy(self, job_id: str, namespace: str | None, say: Say) -> None:
        """Return once no process of this job runs any more, and no deleted attempt holds its name."""

    async def read(self, ref: JobRef, *, events: bool = False) -> Snapshot:
        """The job as it is at this moment; its warning events, which are costly to find, only if asked."""

    def observe(self, ref: JobRef, changed: Callable[[], None]) -> AbstractAsyncContextManager[Observation]:
        """Watch the job, calling ``changed`` whenever the observation may have changed."""

    def log(
        self,
        ref: JobRef,
        pod: Pod,
        *,
        container: str | None = None,
        since: str | None = None,
        tail: int | None = None,
        follow: bool = False,
    ) -> AsyncGenerator[bytes, None]:
        """A container's output in arbitrary chunks, starting with an empty one once the log is open.

        Each line is a fixed-width RFC 3339 timestamp, a space and the text. ``since`` is such a timestamp;
        somewhat older lines may come too.

        :raises LogGoneError: if there is no such log.
        """

    async def save(self, ref: JobRef, progress: Progress) -> None:
        """Keep the progress on the job, where `JobObject.progress` shows it."""

    async def record(self, outcome: Outcome, keep: float) -> Outcome:
        """Keep the outcome on the job for ``keep`` seconds, unless it has one. Return the one that stands."""

    async def halt(self, snapshot: Snapshot) -> None:
        """See that no further pod of this job is started, and that its controller stops the live ones."""

    async def remove(self, snapshot: Snapshot, pods: Sequence[Pod]) -> None:
        """Delete these pods of a halted job."""

    async def expire(self, ref: JobRef, keep: float) -> None:
        """Have the cleaned job removed after ``keep`` seconds, where that can be left to the cluster."""

    async def delete(self, ref: JobRef) -> None:
        """Remove the job and everything that belongs to it."""
