"""Jobs whose task has ended while nothing attended them."""

from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.job.stored.status import JobRef
from airflow_mpi_provider.job.stored.tracking import Record, TaskKey
from airflow_mpi_provider.kubernetes.states.assess import assess
from airflow_mpi_provider.runner.backend import Cluster
from airflow_mpi_provider.runner.finalize import finalize, stop
from airflow_mpi_provider.runner.logs.agent_events import with_agent_state
from airflow_mpi_provider.runner.reporter import Reporter
from airflow_mpi_provider.runner.supervise import supervise


async def open_jobs(backend: Cluster, task: TaskKey, namespace: str | None) -> dict[JobRef, Record]:
    """The jobs of any instance of this task that have no outcome, and must not outlive their task.

    The API server selects them, so jobs that are kept after their end cost nothing.
    """
    selectors = (f"{tracking.SERIES}={task.series}", tracking.STOPS_WITH_TASK, f"!{tracking.EXPIRES}")
    found = await backend.select(await backend.namespace(namespace), *selectors)
    return {ref: job.record for ref, job in found if job.record and not job.deleting}


async def close(backend: Cluster, ref: JobRef) -> bool:
    """Stop the job, and return True. One that has ended by itself is kept with its outcome instead."""
    snapshot = await backend.read(ref)
    if snapshot.root is None or snapshot.root.deleting:
        return False
    is_incomplete = snapshot.root.incomplete
    if is_incomplete or not assess(await with_agent_state(backend, snapshot), backend.now()).state.terminal:
        await stop(backend, ref)
        return True
    await finalize(backend, await supervise(backend, ref, Reporter()), no_wait=True)
    return False
