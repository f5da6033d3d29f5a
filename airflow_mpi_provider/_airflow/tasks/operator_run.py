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

from airflow_mpi_provider._airflow.compat import store, try_records, xcom
from airflow_mpi_provider._airflow.compat.masking import (
    Redact,
    hide_all,
    is_secret,
    mask_sources,
    read_masked,
    redact,
)
from airflow_mpi_provider._airflow.compat.metrics import send_metrics
from airflow_mpi_provider._airflow.compat.names import airflow_errors, code_reader, defaults, local_volumes
from airflow_mpi_provider._airflow.compat.page_values import before_clean_up, manifest_value
from airflow_mpi_provider._airflow.compat.rendering import context_variables, secret_sources
from airflow_mpi_provider._airflow.tasks import tries
from airflow_mpi_provider._airflow.tasks.checkpoint_folders import (
    CheckpointFolders,
    Choice,
    Site,
    note_success,
)
from airflow_mpi_provider._airflow.tasks.identity import Identity, JobLocation, Try
from airflow_mpi_provider._airflow.tasks.loop_thread import TaskKilledError
from airflow_mpi_provider._airflow.tasks.orphans import Orphans
from airflow_mpi_provider._airflow.tasks.task_owner import TaskOwner
from airflow_mpi_provider._airflow.tasks.task_run import TaskRun, no_retry_if_invalid
from airflow_mpi_provider.exceptions import ClusterError, InvalidJobError, JobTimeoutError, TrainingJobError
from airflow_mpi_provider.job.spec.alternatives import DEFAULT_CONNECTION, Alternative, ParsedTask
from airflow_mpi_provider.job.stored.status import (
    Cause,
    EarlierTry,
    JobRef,
    Outcome,
    State,
    Status,
    TaskError,
    Whereabouts,
)
from airflow_mpi_provider.job.stored.tracking import Attempt
from airflow_mpi_provider.runner.connect import Backends
from airflow_mpi_provider.runner.finalize import finalize, has_stopped, stop_all
from airflow_mpi_provider.runner.moves import Moves
from airflow_mpi_provider.runner.parsing.parse import parse_task
from airflow_mpi_provider.runner.start import stop_replaced
from airflow_mpi_provider.triggers.events import read_event
from airflow_mpi_provider.triggers.training_job import TrainingJobTrigger

_TRIGGER_MARGIN = 120.0
"""Seconds past the deadline after which the scheduler ends a deferral that no triggerer has ended."""
_TIMEOUTS = (JobTimeoutError, airflow_errors.AirflowTaskTimeout, airflow_errors.TaskDeferralTimeout)
_MAX_ABANDONED = 5
"""How many abandoned jobs that could not be stopped are remembered for the next try."""


class OperatorRun(TaskRun):
    _identity: Identity | None = None
    _job_may_be_live = False
    """Whether a job of this task may be live."""
    _kept_for_retry = False
    """Whether an error has left the job running, because a retry was expected to adopt it."""
    _pods_may_remain = False
    """Whether the job was left running on purpose, or could not be cleaned."""
    _redaction: Redact | None = None
    _is_try_kept = False

    def __init__(
        self,
        operator: BaseOperator,
        context: Context,
        kind: str | None,
        given: Callable[[Context], dict[str, Any]],
    ) -> None:
        """:param given: returns the operator's parameters."""
        super().__init__(operator, context)
        self._kind = kind
        self._given = given

    @cached_property
    def _parameters(self) -> ParsedTask:
        folder = Path(self.operator.dag.fileloc).parent
        return parse_task(self._kind, self._given(self.context), folder, defaults(), code_reader())

    @property
    def _secret_sources(self) -> tuple[str, ...]:
        return (*secret_sources(self.operator), *self._parameters.from_airflow)

    def redaction(self) -> Redact:
        """A task that resumes, or finds an earlier success, has not read the secrets of ``env_vars``."""
        if self._redaction is None:
            self._redaction = redact
            try:
                mask_sources(self._identity.secret_sources if self._identity else ())
            except Exception as error:
                self.log.warning("The page hides the job's texts, since a secret cannot be read: %s", error)
                self._redaction = hide_all
        return self._redaction

    def arguments(self) -> dict[str, Any]:
        """Those of the task's function, if it has one."""
        return {}

    @property
    def _deadline(self) -> float | None:
        limit = self.operator.execution_timeout
        if not limit:
            return None
        this_try = Try.of(self.context)
        stored = self._identity.last_try if self._identity else None
        if stored and stored.id == this_try.id:
            # The stored start is the one from before any deferral.
            this_try = stored
        return this_try.started_at + limit.total_seconds()

    def execute(self) -> Status:
        with self.stopping_job_on_error():
            try:
                identity = self._claim_job()
            finally:
                # The earlier job has been stopped by now, so its trigger has left the record of its try.
                self._show_earlier_tries()
            if identity.success:
                self.log.info("Job %s has succeeded in an earlier try.", identity.success.job.name)
                return self._conclude(identity.success)
            return self._run()

    def _claim_job(self) -> Identity:
        identity = Identity.claim(self.context, self._identity, self._parameters, self._secret_sources)
        self._identity = identity
        if identity.abandoned:
            self._stop_abandoned(identity)
        return identity

    def _show_earlier_tries(self) -> None:
        if self.ti.try_number == 1 or self.loop.killed:
            return
        with self.updating_page():
            self._identity = tries.keep_stopped(self.context, self._identity)
            records = [each.model_dump(mode="json") for each in tries.earlier(self.context, self._identity)]
            if records:
                self.push_for_page(xcom.TRIES, {"version": 1, "tries": records})

    def while_job_stops(self) -> None:
        if self.loop.killed:
            self._keep_try()

    def _keep_try(self, error: TaskError | None = None) -> None:
        """Store what the page shows of this try, which is about to end."""
        if self._is_try_kept or not try_records.ARE_NEEDED:
            return
        self._is_try_kept = True
        with self.updating_page():
            status = self.shown or xcom.shown_status(self.key)
            record = EarlierTry(
                number=self.ti.try_number,
                status=status and try_records.shortened(status),
                error=error,
                ended_at=time.time(),
            )
            if self.loop.killed:
                try_records.leave_stopped(self.key, record)
            else:
                self._identity = tries.keep(self.context, self._identity, record)

    def resume(self, event: Any) -> Status:
        with self.stopping_job_on_error():
            outcome = read_event(event)
            if outcome.will_restart:
                self.show(outcome)
                if outcome.cause not in (Cause.PAUSE, Cause.CAPACITY):
                    self.log.warning("%s", outcome.error())
                if self._identity:
                    self._identity = self._identity.for_restart(
                        self.context, self._parameters, self._secret_sources
                    )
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
            if self._identity and not self._identity.whereabouts.may_exist:
                # The job is between two alternatives, or is a local one, which has ended with its back end.
                self._job_may_be_live = False
            if self._job_may_be_live and self._identity and self._must_stop(error):
                self._stop_for_good(self._identity)
            self._show_end(error)
            raise
        else:
            self._keep_try()

    def _show_end(self, error: BaseException) -> None:
        with self.updating_page():
            is_job_kept = self._job_may_be_live and self._kept_for_retry
            if is_job_kept and (status := self.shown or xcom.shown_status(self.key)):
                self.show(status.model_copy(update={"outlives_task": True}))
            self._keep_try(self.show_error(error))

    def after_try(self, retrying: bool) -> None:
        if self._identity is None or self.will_retry(retrying):
            return
        if self._job_may_be_live and self._kept_for_retry:
            self._stop_for_good(self._identity)
        if self._needs_variable(self._identity):
            return
        stored = Identity.from_variable(self.key)
        if stored is None or stored.last_try != self._identity.last_try:
            return
        if self.loop.killed:
            # The try after a clear must wait for the pods of the job that this one has just stopped.
            store.delete_variable_if_finished(self.key)
        else:
            store.delete_variable(self.key)

    def _needs_variable(self, identity: Identity) -> bool:
        """Whether the task's next run, or the try after a clear, would learn from it what to stop."""
        if identity.stops_with_task and (self._job_may_be_live or identity.abandoned):
            return True
        return store.CLEAR_NEEDS_VARIABLE and self._needed_after_a_clear(identity)

    def _needed_after_a_clear(self, identity: Identity) -> bool:
        """Whether the try after a clear would have something to stop."""
        leaves_pods = self._job_may_be_live or self._pods_may_remain or bool(identity.abandoned)
        try:
            task = self._parameters
        except InvalidJobError:
            return leaves_pods
        keeps_pods = any(each.spec.clean_pod_policy == "None" for each in task.alternatives)
        return task.options.delete_on_kill and (leaves_pods or keeps_pods)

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
        stopped = self._stop(identity.place, stop_all, self.on_cluster_detached)
        self._job_may_be_live = not stopped

    def deletes_on_kill(self) -> bool:
        with contextlib.suppress(InvalidJobError):
            return self._parameters.options.delete_on_kill
        return True

    def _stop(
        self, place: JobLocation, stop: Callable[..., Awaitable[None]], on_cluster: Callable[..., None]
    ) -> bool:
        """Returns False if the job may still run."""
        work = partial(stop, job_id=place.job_id, namespace=place.namespace)
        try:
            on_cluster(place.kubernetes_conn_id, work)
        except ClusterError as error:
            self.log.warning(
                "A job with id %s may still run; `airflow-mpi ls` shows it. %s", place.job_id, error
            )
            return False
        return True

    def _stop_abandoned(self, identity: Identity) -> None:
        task = self._parameters
        not_stopped = []
        # Local jobs are never left behind, and with delete_on_kill=False the others are meant to be.
        if task.options.delete_on_kill and not task.spec.is_local:
            stop = partial(stop_replaced, spec=task.spec, info=partial(self.log.info, "%s"))
            for place in identity.abandoned:
                if not self._stop(place, stop, self.on_cluster):
                    not_stopped.append(place)
        self._identity = identity.saved(self.context, abandoned=tuple(not_stopped[-_MAX_ABANDONED:]))
        is_in_doubt = any(place.is_that_of(each) for place in not_stopped for each in task.alternatives)
        if is_in_doubt and identity.has_alternatives:
            raise ClusterError(
                "This task's earlier job may still run in the cluster of one of its alternatives, so no "
                "other was started. If that cluster is gone for good, remove it from the task."
            )

    @property
    def _claimed(self) -> Identity:
        if self._identity is None:
            raise TrainingJobError("Airflow no longer has the id of this task's job.")
        return self._identity

    def _attempt(self) -> Attempt:
        return Attempt(
            job_id=self._claimed.place.job_id,
            supervised=self._parameters.options.wait,
            stops_with_task=self._claimed.stops_with_task,
            task=self.key,
            context=context_variables(self.context),
            from_airflow={source: read_masked(source) for source in self._parameters.from_airflow},
            is_secret=is_secret,
            local_volumes=local_volumes(),
        )

    def _choose_folders(self, alternative: Alternative, is_restart: bool) -> Choice:
        spec = alternative.spec
        site = Site(is_local=True)
        if not spec.is_local:
            conn_id = alternative.kubernetes_conn_id
            namespace = spec.namespace or self._config(conn_id).namespace
            site = Site(kubernetes_conn_id=conn_id or DEFAULT_CONNECTION, namespace=namespace)
        specs = [each.spec for each in self._parameters.alternatives]
        folders = CheckpointFolders(self.context, spec, specs, site, partial(self.log.info, "%s"))
        return folders.choose(self._claimed.place.job_id, is_restart=is_restart)

    def _save_whereabouts(self, whereabouts: Whereabouts) -> None:
        self._identity = self._claimed.moved(self.context, self._parameters, whereabouts)

    def _show_manifest(self, alternative: Alternative, text: str) -> None:
        with self.updating_page():
            self.push_for_page(xcom.MANIFEST, manifest_value(text, alternative.spec, self.arguments()))

    def _note_if_stopped(self, ref: JobRef) -> None:
        """A later try may then pass this cluster over, if it cannot be reached."""
        identity = self._identity
        if identity is None or not (identity.has_alternatives and identity.whereabouts.may_exist):
            return
        with contextlib.suppress(ClusterError):
            if self.on_cluster(self._conn_id, partial(has_stopped, ref=ref)):
                whereabouts = identity.whereabouts.model_copy(update={"may_exist": False})
                self._identity = identity.saved(self.context, whereabouts=whereabouts)

    def finish(self, outcome: Outcome) -> Outcome:
        self._note_if_stopped(outcome.job)
        send_metrics(self.key, outcome)
        outcome = super().finish(outcome)
        if outcome.checkpoints:
            note_success(self.context, outcome.checkpoints)
        return outcome

    def _run(self, after: Outcome | None = None) -> Status:
        """Start or restart the job, and then wait for it, defer, or leave it."""
        options = self._parameters.options
        # Only a task that has deferred gets here for a restart, so it defers again.
        defers = options.wait and (options.deferrable or after is not None)
        status = self._run_job(after, wait=options.wait and not defers)
        if defers and not isinstance(status, Outcome):
            self._defer(status.job)
        self._job_may_be_live = False
        if isinstance(status, Outcome):
            return self.finish(status)
        self._pods_may_remain = True
        self.show(status.model_copy(update={"outlives_task": True}))
        if status.checkpoints:
            self.push_checkpoints(status.summary())
            note_success(self.context, status.checkpoints)
        return status

    def _run_job(self, after: Outcome | None, *, wait: bool) -> Status:
        alternatives = self._parameters.alternatives
        in_clusters = [each for each in alternatives if not each.spec.is_local]
        backends = Backends(
            {each.kubernetes_conn_id: self._config(each.kubernetes_conn_id) for each in in_clusters}
        )
        owner = TaskOwner(
            loop=self.loop,
            info=partial(self.log.info, "%s"),
            backends=backends,
            had_job=self._job_may_be_live,
            save_whereabouts=self._save_whereabouts,
            choose_folders=self._choose_folders,
            show_manifest=self._show_manifest,
            note_end=self._note_end,
        )
        reporter = self.reporter(get_logs=self._parameters.options.get_logs)
        moves = Moves(alternatives, self._claimed.whereabouts, self._attempt(), owner, reporter)
        deadline = self._deadline

        async def work() -> Status:
            async with backends:
                if after is None:
                    await Orphans(self.key, self.loop, self.log).stop_all(backends, in_clusters)
                return await moves.run(after=after, wait=wait, deadline=deadline)

        self._job_may_be_live = True
        return self.loop.run(work(), knows_deadline=wait or alternatives[-1].spec.is_local)

    def _note_end(self, outcome: Outcome) -> None:
        self._save_success(outcome)
        self.show(before_clean_up(outcome))

    @property
    def _conn_id(self) -> str | None:
        """That of the cluster which has the job."""
        return (self._identity.place if self._identity else self._parameters.options).kubernetes_conn_id

    def _save_success(self, outcome: Outcome) -> None:
        if outcome.state is State.SUCCEEDED and self._identity and self._identity.success is None:
            proof = outcome.model_copy(update={"history": {}, "pods": ()})
            self._identity = self._identity.saved(self.context, success=proof)

    def _conclude(self, outcome: Outcome) -> Outcome:
        """Clean up after an outcome that another process saw."""
        self._save_success(outcome)
        if not outcome.job.is_local:
            try:
                outcome = self.on_cluster(
                    self._conn_id, partial(finalize, outcome=outcome), retry_outages=True
                )
            except ClusterError as error:
                self.log.warning("Pods of job %s may remain. %s", outcome.job.name, error)
                self._pods_may_remain = True
        self._job_may_be_live = False
        return self.finish(outcome)

    def _defer(self, ref: JobRef) -> NoReturn:
        options = self._parameters.options
        deadline = self._deadline
        seconds_left = math.inf
        timeout = None
        if deadline:
            seconds_left = max(0, deadline - time.time())
            timeout = timedelta(seconds=seconds_left + _TRIGGER_MARGIN)
        trigger = TrainingJobTrigger(
            job=ref.model_dump_json(),
            kubernetes_conn_id=self._conn_id,
            get_logs=options.get_logs,
            delete_on_kill=options.delete_on_kill,
            deadline=deadline,
            reader=self.reader,
            in_loop=self.key.loop_pass is not None,
            not_before=self.earliest_resumption(seconds_left),
            secret_sources=self._secret_sources,
        )
        self.defer_to(trigger, timeout)
