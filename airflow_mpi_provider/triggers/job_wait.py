"""The work of the triggers, in a module of its own because it is slow to import."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from airflow_mpi_provider._airflow.compat import store, xcom
from airflow_mpi_provider._airflow.compat.connection import cluster_config
from airflow_mpi_provider._airflow.compat.masking import mask_sources
from airflow_mpi_provider._airflow.compat.names import remote_logging
from airflow_mpi_provider._airflow.compat.task_log import task_reporter
from airflow_mpi_provider._airflow.compat.task_state import task_state, will_retry
from airflow_mpi_provider._airflow.compat.triggerer import call_airflow, flush_log, shielded
from airflow_mpi_provider.exceptions import ClusterError, TrainingJobError
from airflow_mpi_provider.job.stored.status import JobRef, Outcome, State, Status
from airflow_mpi_provider.job.stored.tracking import TaskKey
from airflow_mpi_provider.kubernetes.backend.backend import KubernetesBackend
from airflow_mpi_provider.kubernetes.client.credentials import ClusterConfig
from airflow_mpi_provider.runner.finalize import finalize, stop
from airflow_mpi_provider.runner.follow import Address, follow
from airflow_mpi_provider.runner.reporter import Reporter
from airflow_mpi_provider.runner.supervise import supervise
from airflow_mpi_provider.triggers.events import VERSION, error_event, outcome_event
from airflow_mpi_provider.triggers.output_copy import OutputCopy

if TYPE_CHECKING:
    from airflow.sdk.types import Logger


@dataclass(frozen=True, slots=True)
class TriggerArguments:
    """See `TrainingJobTrigger`."""

    version: int
    job: str
    kubernetes_conn_id: str | None
    get_logs: bool
    delete_on_kill: bool
    deadline: float | None
    reader: str | None
    not_before: float | None
    secret_sources: Sequence[str] = ()
    in_loop: bool = False


class JobWait:
    _may_defer_again = True

    def __init__(self, arguments: TriggerArguments, task: TaskKey | None, log: "Logger") -> None:
        """:param task: None under ``dag.test()``."""
        self._given, self._task, self._log = arguments, task, log
        self._config: ClusterConfig | None = None
        self._copy: OutputCopy | None = None
        self._fired = False

    async def event(self) -> dict[str, Any]:
        try:
            if self._given.version != VERSION:
                raise TrainingJobError(
                    f"The trigger was stored as version {self._given.version}, and this release reads "
                    f"version {VERSION}. Upgrade airflow-mpi-provider in the triggerer."
                )
            reporter = await self._reporter()
            self._config = await call_airflow(partial(cluster_config, self._given.kubernetes_conn_id))
            async with KubernetesBackend.open(self._config, single_job=False, retry_outages=True) as backend:
                outcome = await self._wait(backend, reporter)
            if self._copy and outcome.will_restart:
                self._copy.keep()
            event = outcome_event(outcome)
        except TrainingJobError as error:
            event = error_event(error)
        except Exception:
            # A crash resumes the task too, which must then run to stop its job.
            await self._wait_for_min_deferral()
            raise
        await self._wait_for_min_deferral()
        if self._task:
            await flush_log()
        self._fired = True
        return event

    async def _wait_for_min_deferral(self) -> None:
        if (early := (self._given.not_before or 0) - time.time()) > 0:
            self._log.info("The task resumes in %.0f s, because of [mpi] min_deferral.", early)
            await asyncio.sleep(early)

    async def _reporter(self) -> Reporter:
        given = self._given
        reporter = task_reporter(
            self._log, get_logs=given.get_logs, reader=given.reader, publish=self._publish
        )
        try:
            if given.secret_sources:
                await call_airflow(partial(mask_sources, given.secret_sources))
        except Exception as error:
            self._log.warning(
                "The job's output is hidden, since the triggerer cannot read a secret to mask: %s", error
            )
            return replace(reporter, output=None, redact=lambda _: "***")
        if remote_logging():
            # A log is uploaded only when its trigger ends, so a successor cannot continue it.
            return replace(reporter, reader=secrets.token_hex(8))
        if not (self._task and given.reader and (log_lines := reporter.output) and self._may_defer_again):
            return reporter
        self._copy = copy = await OutputCopy.resume(given.reader, log_lines)

        def copied(write: Callable[[list[str]], None], lines: list[str]) -> None:
            write(lines)
            copy.add(lines)

        traceback = partial(copied, reporter.traceback or log_lines)
        return replace(reporter, output=partial(copied, log_lines), traceback=traceback)

    async def _wait(self, backend: KubernetesBackend, reporter: Reporter) -> Outcome:
        ref = JobRef.model_validate_json(self._given.job)
        outcome = await supervise(backend, ref, reporter, deadline=self._given.deadline)
        if outcome.state is not State.SUCCEEDED:
            # Its pods may be live, and the task may have long to wait for a worker. That tries again.
            with contextlib.suppress(ClusterError):
                return await finalize(backend, outcome, no_wait=True)
        return outcome

    def _known_job(self) -> JobRef | None:
        return JobRef.model_validate_json(self._given.job)

    async def _publish(self, status: Status) -> None:
        if self._task:
            value = status.model_dump(mode="json") | {"outlives_task": not self._given.delete_on_kill}
            try:
                await call_airflow(partial(xcom.push_for_page, self._task, xcom.STATUS, value))
            except Exception as error:
                self._log.warning("The job's page is not being updated: %s", error)

    async def abandon(self) -> None:
        ref = self._known_job() if self._given.version == VERSION else None
        if self._fired or ref is None or self._task is None:
            return
        # Airflow cancels on_kill after a second, and again on every pass of the loop.
        await shielded(self._stop_if_abandoned(ref, self._task))

    async def _stop_if_abandoned(self, ref: JobRef, task: TaskKey) -> None:
        if self._given.in_loop:
            # A trigger can learn only the state of the latest pass, which need not be its own. It can do
            # without: an Airflow that has loops calls on_kill only once the task is no longer deferred.
            await self._stop(ref)
            return
        # A triggerer that shuts down, or has stalled and lost the trigger to another, may call on_kill too.
        state = await call_airflow(partial(task_state, task))
        if will_retry(state, in_trigger=True):
            self._log.info("Job %s keeps running, since the task's state is %s.", ref.name, state)
        elif await self._stop(ref):
            await call_airflow(partial(store.delete_variable_if_finished, task))

    async def _stop(self, ref: JobRef) -> bool:
        """Returns False if the job should have been stopped, and may still run."""
        if not self._given.delete_on_kill:
            self._log.info("Job %s keeps running, since delete_on_kill is off.", ref.name)
            return True
        try:
            config = self._config or await call_airflow(
                partial(cluster_config, self._given.kubernetes_conn_id)
            )
            async with KubernetesBackend.open(config, single_job=False, retry_outages=True) as backend:
                await stop(backend, ref)
        except ClusterError as error:
            self._log.warning("Job %s may still run; `airflow-mpi ls` shows it. %s", ref.name, error)
            return False
        return True


class SensorWait(JobWait):
    _may_defer_again = False
    _found: JobRef | None = None

    async def _wait(self, backend: KubernetesBackend, reporter: Reporter) -> Outcome:
        outcome = await follow(
            backend, Address.model_validate_json(self._given.job), reporter, found=self._remember
        )
        assert outcome is not None
        return outcome

    def _remember(self, ref: JobRef) -> None:
        self._found = ref

    def _known_job(self) -> JobRef | None:
        return self._found
