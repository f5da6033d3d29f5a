"""Training jobs from Python code."""

import asyncio
import builtins
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from airflow_mpi_provider import _python
from airflow_mpi_provider._airflow.compat.connection import cluster_config
from airflow_mpi_provider._airflow.compat.names import BaseHook, code_reader, defaults
from airflow_mpi_provider._airflow.compat.task_log import task_reporter
from airflow_mpi_provider.exceptions import InvalidJobError, JobFailedError, JobTimeoutError
from airflow_mpi_provider.job.spec.alternatives import DEFAULT_CONNECTION
from airflow_mpi_provider.job.stored.status import JobRef, Status
from airflow_mpi_provider.job.stored.tracking import Attempt, new_job_id
from airflow_mpi_provider.kubernetes.backend.backend import KubernetesBackend, connected
from airflow_mpi_provider.runner.finalize import finalize
from airflow_mpi_provider.runner.follow import Address, follow, list_jobs, locate
from airflow_mpi_provider.runner.parsing.parse import parse_task
from airflow_mpi_provider.runner.reporter import Reporter
from airflow_mpi_provider.runner.run import run
from airflow_mpi_provider.runner.supervise import current_status

T = TypeVar("T")
Job = Mapping[str, Any] | str
"""What `submit` or a task returned, ``{name, namespace}``, a name, or ``{dag_id, task_id, run_id}``."""


class TrainingJobHook(BaseHook):
    """Submits and follows jobs on the cluster of a ``kubernetes`` connection.

    Every method raises `ClusterError` if the cluster cannot be reached or refuses.
    """

    def __init__(self, kubernetes_conn_id: str = DEFAULT_CONNECTION) -> None:
        super().__init__()
        self.kubernetes_conn_id = kubernetes_conn_id

    def submit(self, job: Mapping[str, Any] | None = None, /, **params: Any) -> dict[str, Any]:
        """Create a job from a job file's keys, by default of ``kind`` mpi. It is never restarted.

        :raises InvalidJobError: before anything is created.
        """
        given = {**(job or {}), **params}
        kind = None if "kind" in given or "manifest" in given else "mpi"
        task = parse_task(kind, given, Path.cwd(), defaults(), code_reader())
        spec = task.spec
        if task.options.alternatives:
            raise InvalidJobError(
                "alternatives: nothing waits for a submitted job, so nothing could move it."
            )
        if spec.is_local:
            raise InvalidJobError("backend: a local job ends with its caller, so it cannot be submitted.")

        async def submit(backend: KubernetesBackend) -> Status:
            attempt = Attempt(job_id=new_job_id(), supervised=False)
            return await run(backend, spec, attempt, task_reporter(self.log), wait=False)

        return self._run(submit).summary()

    def status(self, job: Job) -> dict[str, Any]:
        """The job as it is now, in the form that operators return."""
        return self._current_status(job, Reporter()).summary()

    def wait(self, job: Job, *, timeout: float | None = None, get_logs: bool = True) -> dict[str, Any]:
        """Wait for the job's end, apply its clean-pod policy, and return what an operator would.

        :raises TrainingJobError: if it did not succeed, or `JobTimeoutError` after ``timeout`` seconds.
        """

        async def wait(backend: KubernetesBackend) -> Status:
            try:
                async with _python.timeout(timeout):
                    reporter = task_reporter(self.log, get_logs=get_logs)
                    outcome = await follow(backend, Address.of(job), reporter)
            except asyncio.TimeoutError:
                raise JobTimeoutError(
                    f"The job did not end within {timeout} s. It was left running."
                ) from None
            assert outcome is not None
            return await finalize(backend, outcome)

        outcome = self._run(wait)
        if error := outcome.error():
            raise error
        return outcome.summary()

    def logs(self, job: Job) -> builtins.list[str]:
        """The lines of output that the cluster has."""
        lines: list[str] = []
        self._current_status(job, Reporter(output=lines.extend))
        return lines

    def list(self, namespace: str | None = None) -> builtins.list[dict[str, Any]]:
        """Our jobs in a namespace, by default the connection's, oldest first."""

        async def listed(backend: KubernetesBackend) -> list[dict[str, Any]]:
            jobs = await list_jobs(backend, await backend.namespace(namespace))
            return [status.summary() for status, _ in jobs]

        return self._run(listed)

    def delete(self, job: Job) -> None:
        """Delete the job and its pods, if it exists."""

        async def delete(backend: KubernetesBackend) -> None:
            try:
                ref = await _located(backend, job)
            except JobFailedError:
                return
            await backend.delete(ref)

        self._run(delete)

    def _current_status(self, job: Job, reporter: Reporter) -> Status:
        async def read(backend: KubernetesBackend) -> Status:
            return await current_status(backend, await _located(backend, job), reporter)

        return self._run(read)

    def _run(self, work: Callable[[KubernetesBackend], Awaitable[T]]) -> T:
        return asyncio.run(connected(cluster_config(self.kubernetes_conn_id), work))


async def _located(backend: KubernetesBackend, job: Job) -> JobRef:
    address = Address.of(job if isinstance(job, str) else dict(job))
    if ref := await locate(backend, address):
        return ref
    raise JobFailedError("That task has no job on this cluster.")
