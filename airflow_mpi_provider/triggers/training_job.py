"""Waiting for a job in the triggerer.

A trigger's constructor must never raise, which would stop every other trigger, so its arguments stay as they
are stored until it runs. It never starts or restarts a job.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, cached_property
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from airflow.triggers.base import TriggerEvent

from airflow_mpi_provider._airflow.compat.task_state import task_key
from airflow_mpi_provider._airflow.compat.triggerer import KillableTrigger
from airflow_mpi_provider.triggers.events import VERSION

if TYPE_CHECKING:
    from airflow_mpi_provider.triggers.job_wait import JobWait

_STORED = (
    "version",
    "job",
    "kubernetes_conn_id",
    "get_logs",
    "delete_on_kill",
    "deadline",
    "reader",
    "not_before",
)


@cache
def _loading() -> Future[ModuleType]:
    """Import the rest in a thread. Airflow imports this module on the event loop that all triggers share."""
    thread = ThreadPoolExecutor(1)
    loading = thread.submit(import_module, "airflow_mpi_provider.triggers.job_wait")
    thread.shutdown(wait=False)
    return loading


class TrainingJobTrigger(KillableTrigger):
    """Fires once, when an operator's job has ended.

    :param job: the job's `JobRef` as JSON.
    :param deadline: the task's ``execution_timeout`` as Unix time, which a restart does not move.
    :param reader: names the task log, so that a restarted trigger continues it.
    :param not_before: the Unix time until which the event is held back.
    :param secret_sources: the connections and Variables whose secrets the job may print, by their names.
    :param in_loop: whether the task runs in a task loop, which Airflow does not tell a trigger.
    """

    def __init__(
        self,
        job: str,
        kubernetes_conn_id: str | None = None,
        get_logs: bool = True,
        delete_on_kill: bool = True,
        deadline: float | None = None,
        reader: str | None = None,
        not_before: float | None = None,
        version: int = VERSION,
        secret_sources: Sequence[str] = (),
        in_loop: bool = False,
        **later: Any,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.job = job
        self.kubernetes_conn_id = kubernetes_conn_id
        self.get_logs = get_logs
        self.delete_on_kill = delete_on_kill
        self.deadline = deadline
        self.reader = reader
        self.not_before = not_before
        self.version = version
        self.secret_sources = secret_sources
        self.in_loop = in_loop

    def serialize(self) -> tuple[str, dict[str, Any]]:
        arguments = {name: getattr(self, name) for name in _STORED}
        if self.secret_sources:
            arguments["secret_sources"] = list(self.secret_sources)
        if self.in_loop:
            arguments["in_loop"] = True
        return f"{__name__}.{type(self).__name__}", arguments

    async def run(self) -> AsyncIterator[TriggerEvent]:
        if not _loading().done():
            await asyncio.shield(asyncio.wrap_future(_loading()))
        yield TriggerEvent(await self._wait.event())  # type: ignore[no-untyped-call]

    async def on_kill(self) -> None:
        await self._wait.abandon()

    @cached_property
    def _wait(self) -> "JobWait":
        from airflow_mpi_provider.triggers.job_wait import JobWait, SensorWait, TriggerArguments

        arguments = TriggerArguments(**TrainingJobTrigger.serialize(self)[1])
        task = task_key(self.task_instance) if self.task_instance else None
        try_number = self.task_instance.try_number if self.task_instance else 1
        wait = SensorWait if isinstance(self, JobSensorTrigger) else JobWait
        return wait(arguments, task, try_number, self.log)


class JobSensorTrigger(TrainingJobTrigger):
    """Fires once, when a sensor's job has ended for good. ``job`` is its `Address` as JSON."""
