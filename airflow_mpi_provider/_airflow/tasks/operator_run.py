"""An operator's task: identify, start, wait or defer, and report."""

import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn

from airflow.sdk import BaseOperator, Context

from airflow_mpi_provider._airflow.compat import store, xcom
from airflow_mpi_provider._airflow.compat.masking import is_secret, read_masked
from airflow_mpi_provider._airflow.compat.metrics import send_metrics
from airflow_mpi_provider._airflow.compat.names import airflow_errors, defaults
from airflow_mpi_provider._airflow.compat.rendering import context_variables, secret_sources
from airflow_mpi_provider._airflow.tasks.identity import Identity, JobLocation, Try
from airflow_mpi_provider._airflow.tasks.loop_thread import TaskKilledError
from airflow_mpi_provider._airflow.tasks.orphans import Orphans
from airflow_mpi_provider._airflow.tasks.task_run import TaskRun, no_retry_if_invalid
from airflow_mpi_provider.exceptions import ClusterError, InvalidJobError, JobTimeoutError, TrainingJobError
from airflow_mpi_provider.job.backend_values import JobPlan
from airflow_mpi_provider.job.spec.job import JobSpec, TaskOptions
from airflow_mpi_provider.job.stored.status import JobRef, Outcome, State, Status
from airflow_mpi_provider.job.stored.tracking import Attempt
from airflow_mpi_provider.runner.backend import Cluster
from airflow_mpi_provider.runner.finalize import finalize, stop_all
from airflow_mpi_provider.runner.parsing.parse import parse_task
from airflow_mpi_provider.runner.run import run
from airflow_mpi_provider.runner.start import stop_replaced
from airflow_mpi_provider.triggers.events import read_event
from airflow_mpi_provider.triggers.training_job import TrainingJobTrigger

_TRIGGER_MARGIN = 120.0
"""Seconds past the deadline after which the scheduler ends a deferral that no triggerer has ended."""
_TIMEOUTS = (JobTimeoutError, airflow_errors.AirflowTaskTimeout, airflow_errors.TaskDeferralTimeout)


class OperatorRun(TaskRun):
    _identity: Identity | None = None
    _job_may_be_live = False
    """Whether a job of this task may be live."""
    _kept_for_retry = False
    _pods_may_remain = False
    """Whether the job was left running on purpose, or could not be cleaned."""

    def __init__(
        self,
        operator: BaseOperator,
        context: Context,
        kind: str | None,
        given: Callable[[Context], dict[str, Any]],
    ) -> None:
        """:param given: returns the operator's parameters."""
        super().__init__(operator, context)
        self._kind, self._given = kind, given

    @cached_property
    def _parameters(self) -> tuple[JobSpec, TaskOptions]:
        folder = Path(self.operator.dag.fileloc).parent
        return parse_task(self._kind, self._given(self.context), folder, defaults())

    @property
    def _deadline(self) -> float | None:
        limit = self.operator.execution_timeout
        now, last = Try.of(self.context), self._identity.last_try if self._identity else None
        started_at = last.started_at if last and last.id == now.id else now.started_at
        return started_at + limit.total_seconds() if limit else None

    def execute(self) -> Status:
        with self.stopping_job_on_error():
            spec, options = self._parameters
            identity = Identity.claim(self.context, self._identity, spec, options)
            self._identity = identity
            if identity.tries:
                tries = [each.model_dump(mode="json") for each in identity.tries]
                self.push_for_page(xcom.TRIES, {"version": 1, "tries": tries})
            if identity.abandoned:
                self._stop_abandoned(identity, spec, options)
            if identity.success:
                self.log.info("Job %s has succeeded in an earlier try.", identity.success.job.name)
                return self._conclude(identity.success)
            return self._run()

    def resume(self, event: Any) -> Status:
        with self.stopping_job_on_error():
            outcome = read_event(event)
            if outcome.will_restart:
                self.show(outcome)
                self.log.warning("%s", outcome.error())
                if self._identity:
                    self._identity = self._identity.for_restart(self.context, *self._parameters)
                return self._run(after=outcome)
            return self._conclude(outcome)

    @contextlib.contextmanager
    def stopping_job_on_error(self) -> Iterator[None]:
        """Whatever ends the task early, its job runs on only if someone will come back for it."""
        self._identity = Identity.load(self.context)
        self._job_may_be_live = self._identity is not None
        try:
            with no_retry_if_invalid():
                yield
        except airflow_errors.TaskDeferred:
            raise
        except BaseException as error:
            if self._job_may_be_live and self._identity and self._must_stop(error):
                self._stop_for_good(self._identity)
            raise

    def after_try(self, retrying: bool) -> None:
        if self._identity is None or self.will_retry(retrying):
            return
        if self._job_may_be_live and self._kept_for_retry:
            self._stop_for_good(self._identity)
        if not self._needs_variable(self._identity):
            stored = Identity.from_variable(self.key)
            if stored and stored.last_try == self._identity.last_try:
                # The try after a clear must wait for the pods of the job that this one has just stopped.
                delete = store.delete_variable_if_finished if self.loop.killed else store.delete_variable
                delete(self.key)

    def _needs_variable(self, identity: Identity) -> bool:
        """Whether the task's next run, or the try after a clear, would learn from it what to stop."""
        if identity.stops_with_task and (self._job_may_be_live or identity.abandoned):
            return True
        return store.CLEAR_NEEDS_VARIABLE and self._needed_after_a_clear(identity)

    def _needed_after_a_clear(self, identity: Identity) -> bool:
        """Whether the try after a clear would have something to stop."""
        left = self._job_may_be_live or self._pods_may_remain or bool(identity.abandoned)
        with contextlib.suppress(InvalidJobError):
            spec, options = self._parameters
            return options.delete_on_kill and (left or spec.clean_pod_policy == "None")
        return left

    def _must_stop(self, error: BaseException) -> bool:
        if isinstance(error, (*_TIMEOUTS, InvalidJobError)):
            return True
        if isinstance(error, TaskKilledError) and not self.deletes_on_kill():
            self.log.info("The job keeps running, since delete_on_kill is off.")
            return False
        self._kept_for_retry = self.will_retry()
        return not self._kept_for_retry

    def _stop_for_good(self, identity: Identity) -> None:
        self.log.info("Stopping the job, since no later try will adopt it.")
        self._job_may_be_live = not self._stop(identity.place, stop_all, self.on_cluster_detached)

    def deletes_on_kill(self) -> bool:
        with contextlib.suppress(InvalidJobError):
            return self._parameters[1].delete_on_kill
        return True

    def _stop(
        self, place: JobLocation, stop: Callable[..., Awaitable[None]], on_cluster: Callable[..., None]
    ) -> bool:
        try:
            on_cluster(
                place.kubernetes_conn_id, partial(stop, job_id=place.job_id, namespace=place.namespace)
            )
        except ClusterError as error:
            self.log.warning(
                "A job with id %s may still run; `airflow-mpi ls` shows it. %s", place.job_id, error
            )
            return False
        return True

    def _stop_abandoned(self, identity: Identity, spec: JobSpec, options: TaskOptions) -> None:
        # Local jobs are never left behind, and with delete_on_kill=False the others are meant to be.
        places = identity.abandoned if options.delete_on_kill and not spec.is_local else ()
        stop = partial(stop_replaced, spec=spec, info=partial(self.log.info, "%s"))
        left = tuple(place for place in places if not self._stop(place, stop, self.on_cluster))
        self._identity = identity.saved(self.context, abandoned=left[-5:])

    def _attempt(self) -> Attempt:
        if self._identity is None:
            raise TrainingJobError("Airflow no longer has the id of this task's job.")
        return Attempt(
            job_id=self._identity.place.job_id,
            supervised=self._parameters[1].wait,
            stops_with_task=self._identity.stops_with_task,
            task=self.key,
            context=context_variables(self.context),
            from_airflow={source: read_masked(source) for source in self._parameters[0].from_airflow},
            is_secret=is_secret,
        )

    def _started(self, ref: JobRef, plan: JobPlan) -> None:
        text = xcom.manifest_text(plan)
        for record in ("::group::Manifests", text, "::endgroup::"):
            self.log.info("%s", record)
        value = xcom.manifest_value(text, self._parameters[0])
        self.loop.call_on_main_thread(lambda: self.push_for_page(xcom.MANIFEST, value))

    def finish(self, outcome: Outcome) -> Outcome:
        send_metrics(self.key, outcome)
        if outcome.state is not State.SUCCEEDED and self._identity:
            self._identity = self._identity.saved(self.context, tries=self._identity.with_try(outcome))
        return super().finish(outcome)

    def _run(self, after: Outcome | None = None) -> Status:
        """Start or restart the job, and then wait for it, defer, or leave it."""
        spec, options = self._parameters
        defers = options.wait and (options.deferrable or after is not None) and not spec.is_local
        waits = options.wait and not defers
        work = partial(
            run,
            spec=spec,
            attempt=self._attempt(),
            reporter=self.reporter(get_logs=options.get_logs),
            after=after,
            wait=waits,
            deadline=self._deadline,
            started=self._started,
            ended=lambda outcome: self.loop.call_on_main_thread(lambda: self._save_success(outcome)),
        )

        async def locally() -> Status:
            from airflow_mpi_provider.local.backend import LocalBackend

            async with LocalBackend.open() as backend:
                return await work(backend)

        async def in_cluster(backend: Cluster) -> Status:
            if after is None:
                await Orphans(self.key, self.loop, self.log).stop_all(backend, spec.namespace)
            return await work(backend)

        known, self._job_may_be_live = self._job_may_be_live, not spec.is_local
        if spec.is_local:
            status = self.loop.run(locally(), knows_deadline=True)
        else:
            status = self.on_cluster(
                options.kubernetes_conn_id, in_cluster, retry_outages=known, knows_deadline=waits
            )
        if defers:
            self._defer(status.job)
        self._job_may_be_live = False
        if isinstance(status, Outcome):
            return self.finish(status)
        self._pods_may_remain = True
        self.show(status.model_copy(update={"outlives_task": True}))
        return status

    def _save_success(self, outcome: Outcome) -> None:
        if outcome.state is State.SUCCEEDED and self._identity and self._identity.success is None:
            proof = outcome.model_copy(update={"history": {}, "pods": ()})
            self._identity = self._identity.saved(self.context, success=proof)

    def _conclude(self, outcome: Outcome) -> Outcome:
        """Clean up after an outcome that another process saw."""
        self._save_success(outcome)
        if not outcome.job.is_local:
            place = self._identity.place if self._identity else self._parameters[1]
            try:
                outcome = self.on_cluster(
                    place.kubernetes_conn_id, partial(finalize, outcome=outcome), retry_outages=True
                )
            except ClusterError as error:
                self.log.warning("Pods of job %s may remain. %s", outcome.job.name, error)
                self._pods_may_remain = True
        self._job_may_be_live = False
        return self.finish(outcome)

    def _defer(self, ref: JobRef) -> NoReturn:
        options, deadline = self._parameters[1], self._deadline
        left = max(0, deadline - time.time()) if deadline else math.inf
        trigger = TrainingJobTrigger(
            job=ref.model_dump_json(),
            kubernetes_conn_id=options.kubernetes_conn_id,
            get_logs=options.get_logs,
            delete_on_kill=options.delete_on_kill,
            deadline=deadline,
            reader=self.reader,
            in_loop=self.key.loop_pass is not None,
            not_before=self.earliest_resumption(left),
            secret_sources=(*secret_sources(self.operator), *self._parameters[0].from_airflow),
        )
        timeout = timedelta(seconds=left + _TRIGGER_MARGIN) if deadline else None
        self.defer_to(trigger, timeout)
