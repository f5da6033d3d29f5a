"""Waiting for a job in the triggerer.

A trigger's constructor must never raise, which would stop every other trigger, so its arguments stay as they
are stored until it runs. It never starts or restarts a job.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from airflow.sdk.execution_time.xcom import XCom
from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_mpi_provider.backends.kubernetes.backend import KubernetesBackend
from airflow_mpi_provider.backends.kubernetes.credentials import ClusterConfig
from airflow_mpi_provider.exceptions import ClusterError, TrainingJobError
from airflow_mpi_provider.hooks import xcom
from airflow_mpi_provider.hooks.connection import acluster_config
from airflow_mpi_provider.hooks.task_log import task_audience
from airflow_mpi_provider.hooks.task_state import task_state
from airflow_mpi_provider.lifecycle.outcome import Outcome, Status
from airflow_mpi_provider.lifecycle.snapshot import JobRef
from airflow_mpi_provider.lifecycle.verdict import State
from airflow_mpi_provider.runner.audience import Audience
from airflow_mpi_provider.runner.follow import Address, follow
from airflow_mpi_provider.runner.settle import settle, stop
from airflow_mpi_provider.runner.supervise import supervise
from airflow_mpi_provider.triggers.events import VERSION, error_event, outcome_event

_STOPPING: set[asyncio.Task[None]] = set()
"""The loop holds its tasks only weakly."""


class TrainingJobTrigger(BaseTrigger):
    """Fires once, when an operator's job has ended.

    :param job: the job's `JobRef` as JSON.
    :param deadline: the task's ``execution_timeout`` as Unix time, which a restart does not move.
    :param reader: names the task log, so that a restarted trigger continues it.
    """

    def __init__(
        self,
        job: str,
        kubernetes_conn_id: str | None = None,
        get_logs: bool = True,
        delete_on_kill: bool = True,
        deadline: float | None = None,
        reader: str | None = None,
        version: int = VERSION,
        **later: Any,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.job, self.kubernetes_conn_id, self.version = job, kubernetes_conn_id, version
        self.get_logs, self.delete_on_kill = get_logs, delete_on_kill
        self.deadline, self.reader = deadline, reader
        self._config: ClusterConfig | None = None
        self._fired = False

    def serialize(self) -> tuple[str, dict[str, Any]]:
        names = ("version", "job", "kubernetes_conn_id", "get_logs", "delete_on_kill", "deadline", "reader")
        return f"{__name__}.{type(self).__name__}", {name: getattr(self, name) for name in names}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        audience = task_audience(self.log, get_logs=self.get_logs, reader=self.reader, publish=self._publish)
        try:
            self._config = await acluster_config(self.kubernetes_conn_id)
            async with KubernetesBackend.open(self._config, alone=False, patient=True) as backend:
                outcome = await self._wait(backend, audience)
            event = outcome_event(outcome)
        except TrainingJobError as error:
            event = error_event(error)
        self._fired = True
        yield TriggerEvent(event)

    async def _wait(self, backend: KubernetesBackend, audience: Audience) -> Outcome:
        ref = JobRef.model_validate_json(self.job)
        outcome = await supervise(backend, ref, audience, deadline=self.deadline)
        if outcome.state is not State.SUCCEEDED:
            # Its pods may be live, and the task may have long to wait for a worker. That tries again.
            with contextlib.suppress(ClusterError):
                return await settle(backend, outcome, hurry=True)
        return outcome

    def _known_job(self) -> JobRef | None:
        return JobRef.model_validate_json(self.job)

    async def _publish(self, status: Status) -> None:
        if ti := self.task_instance:
            where = {
                "dag_id": ti.dag_id,
                "task_id": ti.task_id,
                "run_id": ti.run_id,
                "map_index": ti.map_index,
            }
            try:
                await XCom.aset(xcom.STATUS, status.model_dump(mode="json"), **where)
            except Exception as error:
                self.log.warning("The job's page is not being updated: %s", error)

    async def on_kill(self) -> None:
        ref = self._known_job()
        if self._fired or ref is None:
            return
        if not self.delete_on_kill:
            self.log.info("Job %s runs on, since delete_on_kill is off.", ref.name)
            return
        # Airflow cancels this method after a second, and again on every pass of the loop.
        stopping = asyncio.create_task(self._stop_if_abandoned(ref))
        _STOPPING.add(stopping)
        stopping.add_done_callback(_STOPPING.discard)
        await asyncio.shield(stopping)

    async def _stop_if_abandoned(self, ref: JobRef) -> None:
        # A triggerer that has stalled and lost the trigger to another calls on_kill too.
        state = await asyncio.to_thread(task_state, self.task_instance) if self.task_instance else None
        if state in ("deferred", "up_for_retry", "unknown"):
            self.log.info("Job %s runs on, since the task's state is %s.", ref.name, state)
            return
        try:
            config = self._config or await acluster_config(self.kubernetes_conn_id)
            async with KubernetesBackend.open(config, alone=False, patient=True) as backend:
                await stop(backend, ref)
        except ClusterError as error:
            self.log.warning("Job %s may still run; `airflow-mpi ls` shows it. %s", ref.name, error)


class JobSensorTrigger(TrainingJobTrigger):
    """Fires once, when a sensor's job has ended for good. ``job`` is its `Address` as JSON."""

    _found: JobRef | None = None

    async def _wait(self, backend: KubernetesBackend, audience: Audience) -> Outcome:
        outcome = await follow(backend, Address.model_validate_json(self.job), audience, found=self._remember)
        assert outcome is not None
        return outcome

    def _remember(self, ref: JobRef) -> None:
        self._found = ref

    def _known_job(self) -> JobRef | None:
        return self._found
