"""The protocol between the runner and the places where jobs run."""

from collections.abc import AsyncGenerator, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from airflow_mpi_provider.job.backend_values import JobPlan, Log, LogQuery, UnknownJob
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.stored.status import Cursor, JobRef, Outcome, Pause, Progress
from airflow_mpi_provider.job.stored.tracking import Attempt
from airflow_mpi_provider.kubernetes.states.snapshot import JobObject, Pod, Snapshot


class Observation(Protocol):
    """A live view of one job, kept current at no cost to the caller."""

    def snapshot(self) -> Snapshot | None:
        """The latest view, which may lag behind `Backend.read`; None until there is one."""

    def connection_error(self) -> str | None:
        """Why the view is not being kept current, if it is not.

        :raises ClusterError: if it never will be.
        """


class Backend(Protocol):
    """Every method may be repeated after a crash, and raises `ClusterError` when it has to give up."""

    def now(self) -> float:
        """The time on the clock that stamps the job's objects."""

    async def plan(self, spec: JobSpec, attempt: Attempt, info: Log) -> JobPlan:
        """Decide how the job runs here, creating nothing.

        :raises InvalidJobError: if it cannot.
        """

    async def try_out(self, plan: JobPlan) -> None:
        """Ask whether the plan's objects would be accepted, creating nothing.

        :raises InvalidJobError: if they are not valid.
        """

    async def create(self, plan: JobPlan) -> JobRef:
        """Create whatever part of the plan does not exist yet, and set the job going."""

    async def find(self, job_id: str, namespace: str | None) -> list[JobRef]:
        """The attempts of this job that still exist, oldest first."""

    async def wait_until_stopped(
        self, job_id: str, namespace: str | None, info: Log, lost_nodes: Collection[str] = ()
    ) -> None:
        """Return once no process of this job runs any more, and no deleted attempt holds its name."""

    async def read(self, ref: JobRef, *, events: bool = False) -> Snapshot:
        """The job as it is at this moment; its warning events, which are costly to find, only if asked."""

    def observe(self, ref: JobRef, changed: Callable[[], None]) -> AbstractAsyncContextManager[Observation]:
        """Watch the job, calling ``changed`` whenever the observation may have changed."""

    def log(self, ref: JobRef, pod: Pod, query: LogQuery) -> AsyncGenerator[bytes, None]:
        """A container's output in arbitrary chunks, starting with an empty one once the log is open.

        Each line is a fixed-width RFC 3339 timestamp, a space and the text.

        :raises LogGoneError: if there is no such log.
        """

    async def save(self, ref: JobRef, progress: Progress) -> None:
        """Keep the progress on the job, where `JobObject.progress` shows it."""

    def note_position(self, ref: JobRef, reader: str, cursors: Mapping[str, Cursor] | None) -> bool:
        """Keep how far the job's logs have been shown, in one write for many jobs.

        With None for the cursors, the job is left out of later writes. Returns False if this process has
        no other jobs, in which case nothing is kept and `save` is as cheap.
        """

    def noted_position(self, ref: JobRef, reader: str) -> dict[str, Cursor]:
        """What `note_position` has kept for a job that is being observed."""

    async def record(self, outcome: Outcome, keep: float) -> Outcome:
        """Keep the outcome on the job for ``keep`` seconds, unless it has one. Return the one that stands."""

    async def halt(self, snapshot: Snapshot) -> None:
        """See that no further pod of this job is started, and that its controller stops the live ones."""

    async def take_back(self, snapshot: Snapshot) -> bool:
        """Like `halt`, but the root object stays, and no queue starts it again.

        Returns False if nothing was found that could hold the job back.
        """

    async def remove(self, snapshot: Snapshot, pods: Sequence[Pod]) -> None:
        """Delete these pods of a halted job."""

    async def free_quota(self, snapshot: Snapshot, stuck: Sequence[Pod]) -> None:
        """See that these pods of an ended job, which are on dead nodes, hold no queue's quota."""

    async def block_node(self, ref: JobRef, node: str) -> None:
        """Keep the job off this node."""

    async def replace(self, snapshot: Snapshot, pod: Pod) -> None:
        """Delete the pod, and start a successor if its Job never will."""

    async def set_parallelism(self, snapshot: Snapshot, job: JobObject, parallelism: int) -> None:
        """Change how many pods one of the workers' Jobs may have."""

    async def set_code_link(self, ref: JobRef, link: str) -> None:
        """Give the job's pods a new link to its stored code."""

    async def is_node_coming(self, snapshot: Snapshot, pod: Pod) -> bool:
        """Whether an autoscaler is adding a node for this pod."""

    async def unblock_nodes(self, ref: JobRef) -> None:
        """Remove whatever keeps the job off nodes."""

    async def expire(self, ref: JobRef, keep: float) -> None:
        """Have the cleaned job removed after ``keep`` seconds, where that can be left to the cluster."""

    async def delete(self, ref: JobRef) -> None:
        """Remove the job and everything that belongs to it."""


class Cluster(Backend, Protocol):
    """A back end whose jobs outlive the process that made them, so that others can find them."""

    async def namespace(self, given: str | None) -> str:
        """The given namespace, or else that of the connection."""

    async def set_pause(self, snapshot: Snapshot, pause: Pause) -> None:
        """Keep this on the job, where `JobObject.pause` shows it.

        :raises InvalidJobError: if the job's pods cannot be taken back.
        """

    async def all_jobs(self, namespace: str | None) -> list[tuple[JobRef | UnknownJob, JobObject]]:
        """Our jobs, oldest first; with no namespace, everywhere."""

    async def select(self, namespace: str | None, *labels: str) -> list[tuple[JobRef, JobObject]]:
        """Our jobs that match these label selectors and that this release can read.

        :raises ClusterError: if the newest match cannot be read. Ignoring it could mean training twice.
        """

    async def named(self, name: str, namespace: str) -> list[JobRef]:
        """The jobs of that name. Someone else's job is included only if it is a custom resource."""
