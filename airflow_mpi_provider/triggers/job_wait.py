"""The work of the triggers, in a module of its own because it is slow to import."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from airflow_mpi_provider._airflow.compat import store, try_records, xcom
from airflow_mpi_provider._airflow.compat.connection import cluster_config
from airflow_mpi_provider._airflow.compat.masking import Redact, hide_all, mask_sources, redact
from airflow_mpi_provider._airflow.compat.names import remote_logging
from airflow_mpi_provider._airflow.compat.page_values import before_clean_up, masked_status
from airflow_mpi_provider._airflow.compat.task_log import TaskLog, log_with_time, task_reporter
from airflow_mpi_provider._airflow.compat.task_state import task_state, will_retry
from airflow_mpi_provider._airflow.compat.triggerer import call_airflow, flush_log, shielded
from airflow_mpi_provider.exceptions import ClusterError, TrainingJobError
from airflow_mpi_provider.job.stored.status import EarlierTry, JobRef, Outcome, State, Status
from airflow_mpi_provider.job.stored.tracking import TaskKey
from airflow_mpi_provider.kubernetes.client.credentials import ClusterConfig
from airflow_mpi_provider.runner.backend import Cluster
from airflow_mpi_provider.runner.connect import shared_cluster
from airflow_mpi_provider.runner.finalize import finalize, stop
from airflow_mpi_provider.runner.follow import Address, follow
from airflow_mpi_provider.runner.reporter import Reporter
from airflow_mpi_provider.runner.supervise import supervise
from airflow_mpi_provider.triggers.events import VERSION, error_event, outcome_event
from airflow_mpi_provider.triggers.log_copy import CopyingLog, LogCopy, LogRecord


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
    """Waits for an operator's job."""

    _may_defer_again = True

    def __init__(
        self, arguments: TriggerArguments, task: TaskKey | None, try_number: int, log: TaskLog
    ) -> None:
        """:param task: None under ``dag.test()``."""
        self._given = arguments
        self._task = task
        self._try_number = try_number
        self._log = log
        self._redact: Redact = redact
        self._shown: Status | None = None
        self._config: ClusterConfig | None = None
        self._log_copy: LogCopy | None = None
        self._fired = False

    async def event(self) -> dict[str, Any]:
        try:
            event = outcome_event(await self._outcome())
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

    async def _outcome(self) -> Outcome:
        if self._given.version != VERSION:
            raise TrainingJobError(
                f"The trigger was stored as version {self._given.version}, and this release reads "
                f"version {VERSION}. Upgrade airflow-mpi-provider in the triggerer."
            )
        await self._resume_log()
        reporter = await self._reporter()
        async with shared_cluster(await self._cluster_config()) as backend:
            outcome = await self._wait(backend, reporter)
        if self._log_copy and outcome.will_restart:
            self._log_copy.keep()
        return outcome

    async def _cluster_config(self) -> ClusterConfig:
        if self._config is None:
            self._config = await call_airflow(partial(cluster_config, self._given.kubernetes_conn_id))
        return self._config

    async def _wait_for_min_deferral(self) -> None:
        if self._given.not_before is None:
            return
        seconds_left = self._given.not_before - time.time()
        if seconds_left > 0:
            self._log.info("The task resumes in %.0f s, because of [mpi] min_deferral.", seconds_left)
            await asyncio.sleep(seconds_left)

    async def _resume_log(self) -> None:
        """Log again what this try's earlier triggers have logged, and copy what this one logs.

        The earlier triggers ran in this process, so Airflow still masks the secrets that they knew.
        """
        reader = self._given.reader
        if self._task is None or not reader or not self._may_defer_again:
            return
        if remote_logging():
            # Airflow has uploaded what each earlier trigger logged.
            return
        log = self._log

        def replay(record: LogRecord) -> None:
            log_with_time(log, record.level, record.at, record.text)

        self._log_copy = await LogCopy.resume(reader, replay)
        self._log = CopyingLog(log, self._log_copy)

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
            self._redact = hide_all
            return replace(reporter, output=None, redact=hide_all)
        if remote_logging():
            # A log is uploaded only when its trigger ends, so a successor cannot continue it.
            return replace(reporter, reader=secrets.token_hex(8))
        return reporter

    async def _wait(self, backend: Cluster, reporter: Reporter) -> Outcome:
        ref = JobRef.model_validate_json(self._given.job)
        outcome = await supervise(backend, ref, reporter, deadline=self._given.deadline)
        await self._publish(before_clean_up(outcome))
        if outcome.state is not State.SUCCEEDED:
            # The job's pods may still run, and the task may wait long for a worker. So they are cleaned
            # here. If that fails, the task tries again. The triggerer may stop before the event is stored,
            # and the next trigger must then find the same outcome.
            with contextlib.suppress(ClusterError):
                return await finalize(backend, outcome, no_wait=True, keep_record=True)
        return outcome

    def _known_job(self) -> JobRef | None:
        return JobRef.model_validate_json(self._given.job)

    async def _publish(self, status: Status) -> None:
        if self._task is None:
            return
        self._shown = status.model_copy(update={"outlives_task": not self._given.delete_on_kill})
        value = masked_status(self._shown, self._redact).model_dump(mode="json")
        await self._update_page(partial(xcom.push_for_page, self._task, xcom.STATUS, value))

    async def _keep_try(self, task: TaskKey) -> None:
        """Store what the page shows of this try, which has been stopped from outside."""
        if self._shown:
            status = masked_status(try_records.shortened(self._shown), self._redact)
            record = EarlierTry(number=self._try_number, status=status, ended_at=time.time())
            await self._update_page(partial(try_records.leave_stopped, task, record))

    async def _update_page(self, call: Callable[[], None]) -> None:
        try:
            await call_airflow(call)
        except Exception as error:
            self._log.warning("The job's page is not being updated: %s", error)

    async def abandon(self) -> None:
        """Stop the job of a cancelled trigger, unless a later try or another trigger will wait for it."""
        if self._fired or self._task is None or self._given.version != VERSION:
            return
        ref = self._known_job()
        if ref is None:
            return
        # Airflow cancels on_kill after a second, and again on every pass of the loop.
        await shielded(self._stop_if_abandoned(ref, self._task))

    async def _stop_if_abandoned(self, ref: JobRef, task: TaskKey) -> None:
        if self._given.in_loop:
            # A trigger can learn only the state of the latest pass, which need not be its own. But it does
            # not need the state: an Airflow with loops calls on_kill only once the task is not deferred.
            await self._stop(ref)
            return
        # A triggerer that shuts down, or has stalled and lost the trigger to another, may call on_kill too.
        state = await call_airflow(partial(task_state, task))
        if will_retry(state, in_trigger=True):
            self._log.info("Job %s keeps running, since the task's state is %s.", ref.name, state)
            return
        is_stopped = await self._stop(ref)
        if state != "removed":
            await self._keep_try(task)
        if is_stopped:
            await call_airflow(partial(store.delete_variable_if_finished, task))

    async def _stop(self, ref: JobRef) -> bool:
        """Returns False if the job should have been stopped, and may still run."""
        if not self._given.delete_on_kill:
            self._log.info("Job %s keeps running, since delete_on_kill is off.", ref.name)
            return True
        try:
            async with shared_cluster(await self._cluster_config()) as backend:
                await stop(backend, ref)
        except ClusterError as error:
            self._log.warning("Job %s may still run; `airflow-mpi ls` shows it. %s", ref.name, error)
            return False
        return True


class SensorWait(JobWait):
    """Waits for a sensor's job, through all of its restarts."""

    _may_defer_again = False
    _found: JobRef | None = None

    async def _wait(self, backend: Cluster, reporter: Reporter) -> Outcome:
        address = Address.model_validate_json(self._given.job)
        outcome = await follow(backend, address, reporter, found=self._remember)
        assert outcome is not None
        await self._publish(outcome)
        return outcome

    async def _keep_try(self, task: TaskKey) -> None:
        """A sensor's next try follows the same job, and so has its figures."""

    def _remember(self, ref: JobRef) -> None:
        self._found = ref

    def _known_job(self) -> JobRef | None:
        return self._found
