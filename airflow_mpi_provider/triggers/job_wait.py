"""The work of the triggers, in a module of its own because it is slow to import."""

import asyncio
import contextlib
import time
from functools import partial
from typing import TYPE_CHECKING, Any

from airflow_mpi_provider._airflow import store, xcom
from airflow_mpi_provider._airflow.connection import cluster_config
from airflow_mpi_provider._airflow.task_log import task_audience
from airflow_mpi_provider._airflow.task_state import task_key, task_state
from airflow_mpi_provider._airflow.triggerer import call_airflow, shielded
from airflow_mpi_provider.backends.kubernetes.backend import KubernetesBackend
from airflow_mpi_provider.exceptions import ClusterError, TrainingJobError
from airflow_mpi_provider.kube.credentials import ClusterConfig
from airflow_mpi_provider.lifecycle.outcome import Outcome, Status
from airflow_mpi_provider.lifecycle.snapshot import JobRef
from airflow_mpi_provider.lifecycle.verdict import State
from airflow_mpi_provider.runner.audience import Audience
from airflow_mpi_provider.runner.follow import Address, follow
from airflow_mpi_provider.runner.settle import settle, stop
from airflow_mpi_provider.runner.supervise import supervise
from airflow_mpi_provider.triggers.events import error_event, outcome_event

if TYPE_CHECKING:
    from airflow_mpi_provider.triggers.training_job import TrainingJobTrigger


class JobWait:
    def __init__(self, trigger: "TrainingJobTrigger") -> None:
        self._trigger = trigger
        self._config: ClusterConfig | None = None
        self._fired = False

    async def event(self) -> dict[str, Any]:
        audience = task_audience(
            self._trigger.log,
            get_logs=self._trigger.get_logs,
            reader=self._trigger.reader,
            publish=self._publish,
        )
        try:
            self._config = await call_airflow(partial(cluster_config, self._trigger.kubernetes_conn_id))
            async with KubernetesBackend.open(self._config, single_job=False, retry_outages=True) as backend:
                outcome = await self._wait(backend, audience)
            event = outcome_event(outcome)
        except TrainingJobError as error:
            event = error_event(error)
        if (early := (self._trigger.not_before or 0) - time.time()) > 0:
            self._trigger.log.info("The task resumes in %.0f s, because of [mpi] min_deferral.", early)
            await asyncio.sleep(early)
        self._fired = True
        return event

    async def _wait(self, backend: KubernetesBackend, audience: Audience) -> Outcome:
        ref = JobRef.model_validate_json(self._trigger.job)
        outcome = await supervise(backend, ref, audience, deadline=self._trigger.deadline)
        if outcome.state is not State.SUCCEEDED:
            # Its pods may be live, and the task may have long to wait for a worker. That tries again.
            with contextlib.suppress(ClusterError):
                return await settle(backend, outcome, hurry=True)
        return outcome

    def _known_job(self) -> JobRef | None:
        return JobRef.model_validate_json(self._trigger.job)

    async def _publish(self, status: Status) -> None:
        if ti := self._trigger.task_instance:
            value = status.model_dump(mode="json")
            try:
                await call_airflow(partial(xcom.push_for_page, task_key(ti), xcom.STATUS, value))
            except Exception as error:
                self._trigger.log.warning("The job's page is not being updated: %s", error)

    async def abandon(self) -> None:
        ref = self._known_job()
        if self._fired or ref is None:
            return
        # Airflow cancels on_kill after a second, and again on every pass of the loop.
        await shielded(self._stop_if_abandoned(ref))

    async def _stop_if_abandoned(self, ref: JobRef) -> None:
        # A triggerer that shuts down, or has stalled and lost the trigger to another, may call on_kill too.
        task = task_key(self._trigger.task_instance)
        state = await call_airflow(partial(task_state, task))
        if state in ("deferred", "up_for_retry", "unknown"):
            self._trigger.log.info("Job %s runs on, since the task's state is %s.", ref.name, state)
            return
        if self._trigger.delete_on_kill:
            try:
                config = self._config or await call_airflow(
                    partial(cluster_config, self._trigger.kubernetes_conn_id)
                )
                async with KubernetesBackend.open(config, single_job=False, retry_outages=True) as backend:
                    await stop(backend, ref)
            except ClusterError as error:
                self._trigger.log.warning(
                    "Job %s may still run; `airflow-mpi ls` shows it. %s", ref.name, error
                )
                return
        else:
            self._trigger.log.info("Job %s runs on, since delete_on_kill is off.", ref.name)
        await call_airflow(partial(store.delete_variable_if_finished, task))


class SensorWait(JobWait):
    _found: JobRef | None = None

    async def _wait(self, backend: KubernetesBackend, audience: Audience) -> Outcome:
        outcome = await follow(
            backend, Address.model_validate_json(self._trigger.job), audience, found=self._remember
        )
        assert outcome is not None
        return outcome

    def _remember(self, ref: JobRef) -> None:
        self._found = ref

    def _known_job(self) -> JobRef | None:
        return self._found
