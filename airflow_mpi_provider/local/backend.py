"""`Backend` on this machine. Its jobs exist only for as long as it is open."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Mapping, Sequence

from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.job.backend_values import JobPlan, Log, LogQuery
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.stored.status import Cursor, JobRef, Outcome, Progress
from airflow_mpi_provider.job.stored.tracking import Attempt
from airflow_mpi_provider.kubernetes.states.snapshot import JobObject, Pod, Snapshot
from airflow_mpi_provider.local.local_job import LocalJob
from airflow_mpi_provider.local.local_plan import LocalPlan, plan_locally
from airflow_mpi_provider.local.log_file import read_log


class LocalBackend:
    def __init__(self) -> None:
        self._jobs: dict[str, LocalJob] = {}

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls) -> AsyncIterator["LocalBackend"]:
        """Leaving the block ends the processes of all its jobs, and removes their files."""
        backend = cls()
        try:
            yield backend
        finally:
            await asyncio.gather(*(job.delete() for job in backend._jobs.values()))

    def now(self) -> float:
        return time.time()

    def _job(self, ref: JobRef) -> LocalJob:
        if ref.uid not in self._jobs:
            raise InvalidJobError(f"Job {ref.name} is a local one, which only its own task can reach.")
        return self._jobs[ref.uid]

    async def plan(self, spec: JobSpec, attempt: Attempt, info: Log) -> JobPlan:
        return plan_locally(spec, attempt, info)

    async def try_out(self, plan: JobPlan) -> None:
        """`plan` has made all checks."""

    async def create(self, plan: JobPlan) -> JobRef:
        assert isinstance(plan, LocalPlan), "only this back end's own plans can run here"
        uid = plan.job_folder.folder.name
        if uid not in self._jobs:
            self._jobs[uid] = LocalJob.start(plan)
        return self._jobs[uid].ref

    async def find(self, job_id: str, namespace: str | None) -> list[JobRef]:
        return [job.ref for job in self._jobs.values() if job.root and job.record.job_id == job_id]

    async def wait_until_stopped(
        self, job_id: str, namespace: str | None, info: Log, lost_nodes: Collection[str] = ()
    ) -> None:
        await asyncio.gather(*(job.stop() for job in self._jobs.values() if job.record.job_id == job_id))

    async def read(self, ref: JobRef, *, events: bool = False) -> Snapshot:
        return self._job(ref).snapshot()

    @contextlib.asynccontextmanager
    async def observe(self, ref: JobRef, changed: Callable[[], None]) -> AsyncIterator[LocalJob]:
        job = self._job(ref)
        job.watchers.append(changed)
        try:
            changed()
            yield job
        finally:
            job.watchers.remove(changed)

    def log(self, ref: JobRef, pod: Pod, query: LogQuery) -> AsyncGenerator[bytes, None]:
        job = self._job(ref)
        path = job.pod_folders[pod.name].log
        return read_log(path, query.since, query.tail, lambda: query.follow and job.runs(pod.name))

    async def save(self, ref: JobRef, progress: Progress) -> None:
        self._job(ref).update(progress=progress.model_dump_json())

    def note_position(self, ref: JobRef, reader: str, cursors: Mapping[str, Cursor] | None) -> bool:
        return False

    def noted_position(self, ref: JobRef, reader: str) -> dict[str, Cursor]:
        return {}

    async def record(self, outcome: Outcome, keep: float) -> Outcome:
        job = self._job(outcome.job)
        if job.root and job.root.outcome:
            return Outcome.model_validate_json(job.root.outcome)
        job.update(outcome=outcome.model_dump_json(), progress=None)
        return outcome

    async def halt(self, snapshot: Snapshot) -> None:
        await self._job(snapshot.ref).stop()

    async def take_back(self, snapshot: Snapshot) -> bool:
        raise InvalidJobError("A local job cannot be paused.")

    async def remove(self, snapshot: Snapshot, pods: Sequence[Pod]) -> None:
        job = self._job(snapshot.ref)
        await job.stop()
        for pod in pods:
            job.pods.pop(pod.name, None)
        job.update()

    async def free_quota(self, snapshot: Snapshot, stuck: Sequence[Pod]) -> None:
        """A local job is in no queue."""

    async def block_node(self, ref: JobRef, node: str) -> None:
        raise InvalidJobError("A local job has no other node to go to.")

    async def replace(self, snapshot: Snapshot, pod: Pod) -> None:
        raise InvalidJobError("A local job has no other node to go to.")

    async def set_parallelism(self, snapshot: Snapshot, job: JobObject, parallelism: int) -> None:
        raise InvalidJobError("A local job has no Job that makes its pods.")

    async def set_code_link(self, ref: JobRef, link: str) -> None:
        raise InvalidJobError("A local job takes its code from this machine.")

    async def is_node_coming(self, snapshot: Snapshot, pod: Pod) -> bool:
        return False

    async def unblock_nodes(self, ref: JobRef) -> None:
        """A local job is kept off no node."""

    async def expire(self, ref: JobRef, keep: float) -> None:
        """Nothing is kept beyond `open`."""

    async def delete(self, ref: JobRef) -> None:
        await self._job(ref).delete()
