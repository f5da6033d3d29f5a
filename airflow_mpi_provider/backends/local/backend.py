"""`Backend` on this machine. Its jobs exist only for as long as it is open."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from dataclasses import replace

from airflow_mpi_provider.backends.base import Observation, Say
from airflow_mpi_provider.backends.local.job import LocalJob
from airflow_mpi_provider.backends.local.log_file import read_log
from airflow_mpi_provider.backends.local.plan import LocalPlan, plan_locally
from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.lifecycle.outcome import Outcome, Progress
from airflow_mpi_provider.lifecycle.snapshot import JobRef, Pod, Snapshot
from airflow_mpi_provider.render.plan import Plan
from airflow_mpi_provider.spec.jobs import JobSpec
from airflow_mpi_provider.spec.tracking import Attempt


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

    async def plan(self, spec: JobSpec, attempt: Attempt, say: Say) -> Plan:
        plan = plan_locally(spec, attempt, say)
        return replace(plan, record=plan.record.model_copy(update={"warnings": tuple(spec.warnings)}))

    async def create(self, plan: Plan) -> JobRef:
        assert isinstance(plan, LocalPlan), "only this back end's own plans can run here"
        uid = plan.scratch.folder.name
        if uid not in self._jobs:
            self._jobs[uid] = LocalJob.start(plan)
        return self._jobs[uid].ref

    async def find(self, job_id: str, namespace: str | None) -> list[JobRef]:
        return [job.ref for job in self._jobs.values() if job.root and job.record.job_id == job_id]

    async def await_vacancy(self, job_id: str, namespace: str | None, say: Say) -> None:
        await asyncio.gather(*(job.stop() for job in self._jobs.values() if job.record.job_id == job_id))

    async def read(self, ref: JobRef, *, events: bool = False) -> Snapshot:
        return self._job(ref).snapshot()

    @contextlib.asynccontextmanager
    async def observe(self, ref: JobRef, changed: Callable[[], None]) -> AsyncIterator[Observation]:
        job = self._job(ref)
        job.watchers.append(changed)
        try:
            changed()
            yield job
        finally:
            job.watchers.remove(changed)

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
        job = self._job(ref)
        return read_log(job.scratch.log(pod.name), since, tail, lambda: follow and job.runs(pod.name))

    async def save(self, ref: JobRef, progress: Progress) -> None:
        self._job(ref).update(progress=progress.model_dump_json())

    async def record(self, outcome: Outcome, keep: float) -> Outcome:
        job = self._job(outcome.job)
        if job.root and job.root.outcome:
            return Outcome.model_validate_json(job.root.outcome)
        job.update(outcome=outcome.model_dump_json(), progress=None)
        return outcome

    async def halt(self, snapshot: Snapshot) -> None:
        await self._job(snapshot.ref).stop()

    async def remove(self, snapshot: Snapshot, pods: Sequence[Pod]) -> None:
        job = self._job(snapshot.ref)
        await job.stop()
        for pod in pods:
            job.pods.pop(pod.name, None)
        job.update()

    async def expire(self, ref: JobRef, keep: float) -> None:
        """Nothing is kept beyond `open`."""

    async def delete(self, ref: JobRef) -> None:
        await self._job(ref).delete()
