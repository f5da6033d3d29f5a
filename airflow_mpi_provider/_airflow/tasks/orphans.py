"""Stops the jobs that other instances of a task have left running when they ended.

A job is stopped only if this Airflow holds its id, its task instance has ended for good, and that instance
had neither ``wait=False`` nor ``delete_on_kill=False``. In any doubt the job is left alone.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from pydantic import ValidationError

from airflow_mpi_provider import _python
from airflow_mpi_provider._airflow.compat import store
from airflow_mpi_provider._airflow.compat.task_state import ended_for_good
from airflow_mpi_provider._airflow.tasks.identity import Identity
from airflow_mpi_provider._airflow.tasks.loop_thread import LoopThread
from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.job.spec.alternatives import Alternative
from airflow_mpi_provider.job.stored.status import JobRef
from airflow_mpi_provider.job.stored.tracking import TaskKey
from airflow_mpi_provider.runner import unattended
from airflow_mpi_provider.runner.backend import Cluster
from airflow_mpi_provider.runner.connect import Backends

if TYPE_CHECKING:
    from airflow.sdk.types import Logger

_SEARCH_SECONDS = 10.0
"""How long the search may delay the task's own job. The next run goes on with what is left."""


class Orphans:
    def __init__(self, task: TaskKey, loop: LoopThread, log: "Logger") -> None:
        """:param task: the task instance that is about to start a job."""
        self._task = task
        self._loop = loop
        self._log = log

    async def stop_all(self, backends: Backends, alternatives: Sequence[Alternative]) -> None:
        """Stop the orphans in these alternatives' namespaces. This never raises, and takes a bounded time."""
        by_place = {(each.kubernetes_conn_id, each.spec.namespace): each for each in alternatives}
        await asyncio.gather(*(self._search(backends, each) for each in by_place.values()))

    async def _search(self, backends: Backends, alternative: Alternative) -> None:
        try:
            async with _python.timeout(_SEARCH_SECONDS):
                await self._stop_all(await backends.cluster(alternative), alternative.spec.namespace)
        except Exception as error:
            reason = "It took too long." if isinstance(error, asyncio.TimeoutError) else str(error)
            self._log.warning("Could not check for jobs that this task's other runs have left. %s", reason)

    async def _stop_all(self, backend: Cluster, namespace: str | None) -> None:
        records = await unattended.open_jobs(backend, self._task, namespace)
        tasks = {record.task for record in records.values() if record.task and record.task != self._task}
        if not tasks:
            return
        ended = await self._loop.ask_main_thread(partial(ended_for_good, list(tasks)))
        # The newest come first, so that old jobs which must be left alone cannot use up the time.
        for ref, record in reversed(records.items()):
            if record.task is None or record.task not in ended:
                continue
            may_stop = await self._loop.ask_main_thread(partial(_may_stop, record.task, record.job_id))
            if may_stop:
                await self._stop(backend, ref, record.task, record.job_id)

    async def _stop(self, backend: Cluster, ref: JobRef, task: TaskKey, job_id: str) -> None:
        try:
            stopped = await unattended.close(backend, ref)
        except ClusterError as error:
            self._log.warning("Job %s may still run; `airflow-mpi ls` shows it. %s", ref.name, error)
            return
        if stopped:
            self._log.info("Stopped job %s, since its task in run %s has ended.", ref.name, task.run_id)
        await self._loop.ask_main_thread(partial(_forget, task, job_id))


def _may_stop(task: TaskKey, job_id: str) -> bool:
    with contextlib.suppress(ValidationError):
        if identity := Identity.from_variable(task):
            return identity.stops_with_task and identity.holds(job_id)
    return False


def _forget(task: TaskKey, job_id: str) -> None:
    """Delete the task instance's Variable, unless it names another job too or the task has been cleared."""
    identity = Identity.from_variable(task)
    if identity and identity.place.job_id == job_id and not identity.abandoned:
        store.delete_variable_if_finished(task)
