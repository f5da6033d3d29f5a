"""What the task of an operator and that of a sensor have in common."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator
from datetime import timedelta
from functools import cache, partial
from typing import Any, NoReturn, TypeVar

from airflow.sdk import Asset, BaseOperator, Context

from airflow_mpi_provider import exceptions
from airflow_mpi_provider._airflow.compat import xcom
from airflow_mpi_provider._airflow.compat.connection import cluster_config
from airflow_mpi_provider._airflow.compat.deferral import note_deferral
from airflow_mpi_provider._airflow.compat.link import JobPageLink
from airflow_mpi_provider._airflow.compat.masking import Redact, redact
from airflow_mpi_provider._airflow.compat.names import airflow_errors, min_deferral
from airflow_mpi_provider._airflow.compat.page_values import masked_status, task_error
from airflow_mpi_provider._airflow.compat.task_log import task_reporter
from airflow_mpi_provider._airflow.compat.task_state import task_key, task_state, will_retry
from airflow_mpi_provider._airflow.tasks.detached import run_detached
from airflow_mpi_provider._airflow.tasks.loop_thread import LoopThread, TaskKilledError
from airflow_mpi_provider.job.stored.status import Outcome, Status, TaskError
from airflow_mpi_provider.runner.backend import Cluster
from airflow_mpi_provider.runner.connect import with_cluster
from airflow_mpi_provider.runner.reporter import Reporter

T = TypeVar("T")


class InvalidJobError(exceptions.InvalidJobError, airflow_errors.AirflowFailException):
    """The form of the error for which Airflow skips its retries."""


@contextlib.contextmanager
def no_retry_if_invalid() -> Iterator[None]:
    try:
        yield
    except exceptions.InvalidJobError as error:
        raise InvalidJobError(str(error), error.job) from None


class TaskRun:
    def __init__(self, operator: BaseOperator, context: Context) -> None:
        self.operator = operator
        self.context = context
        self.ti = context["ti"]
        self.log = operator.log
        self.loop = LoopThread()
        self._config = cache(cluster_config)
        self._min_deferral = min_deferral()
        self.key = task_key(self.ti)
        self.reader = f"{self.key.instance}-{self.ti.try_number}"
        """Names this try's log. Each try has a log of its own, which gets all that the cluster still has."""
        self._try_ended = False
        self._links_pushed = False
        self.shown: Status | None = None
        """The status that this process has last put on the page."""
        self._reported: BaseException | None = None
        """The error that the failure report on the page stands for."""
        for ending in ("success", "failure", "skipped", "retry"):
            attribute = f"on_{ending}_callback"
            our_callback = partial(self._on_callback, ending == "retry")
            setattr(operator, attribute, [our_callback, *getattr(operator, attribute)])

    def _on_callback(self, retrying: bool, _: Context) -> None:
        self._try_ended = True
        self.after_try(retrying)

    def after_try(self, retrying: bool) -> None:
        """Called once Airflow has decided how the try ends, which may depend on a ``retry_policy``."""

    def while_job_stops(self) -> None:
        """Called while another process stops the job. This one may be ended before that has finished."""

    def reporter(self, *, get_logs: bool) -> Reporter:
        async def publish(status: Status) -> None:
            self.loop.call_on_main_thread(lambda: self.show(status))

        return task_reporter(self.log, get_logs=get_logs, reader=self.reader, publish=publish)

    def deletes_on_kill(self) -> bool:
        return bool(getattr(self.operator, "delete_on_kill", False))

    def redaction(self) -> Redact:
        """What hides the job's secrets in a text."""
        return redact

    def show(self, status: Status) -> None:
        """Put this status on the job's page."""
        if not self._links_pushed:
            self._links_pushed = True
            self._push_links()
        if not self.deletes_on_kill():
            status = status.model_copy(update={"outlives_task": True})
        with self.updating_page():
            self.shown = masked_status(status, self.redaction())
            self.push_for_page(xcom.STATUS, self.shown.model_dump(mode="json"))

    def show_error(self, error: BaseException) -> TaskError | None:
        """Put the error that ends this try on the page, unless the page tells of it already."""
        is_reported = self._reported is not None and str(self._reported) == str(error)
        if is_reported or isinstance(error, TaskKilledError):
            return None
        shown = task_error(error)
        self.push_for_page(xcom.ERROR, shown.model_dump(mode="json"))
        return shown

    @contextlib.contextmanager
    def updating_page(self) -> Iterator[None]:
        """No trouble with the page may change how the task ends."""
        try:
            yield
        except Exception as error:
            self.log.warning("The job's page is not being updated: %s", error)

    def _push_links(self) -> None:
        """Airflow pushes a task's links only when the task ends, and the page is of use before that."""
        for link in self.operator.operator_extra_links:
            if isinstance(link, JobPageLink):
                self.push_for_page(link.xcom_key, link.get_link(self.operator, ti_key=self.ti))

    def push_for_page(self, key: str, value: Any) -> None:
        if self.loop.killed:
            return  # The few seconds that are left are needed to stop the job.
        with self.updating_page():
            xcom.push_for_page(self.key, key, value)

    def on_cluster(
        self,
        conn_id: str | None,
        work: Callable[[Cluster], Awaitable[T]],
        *,
        retry_outages: bool = False,
        knows_deadline: bool = False,
    ) -> T:
        config = self._config(conn_id)
        coroutine = with_cluster(config, work, retry_outages=retry_outages)
        return self.loop.run(coroutine, knows_deadline=knows_deadline)

    def on_cluster_detached(self, conn_id: str | None, work: Callable[[Cluster], Awaitable[None]]) -> None:
        """Like `on_cluster`, for what must be done though Airflow will soon end this process."""
        config = self._config(conn_id)
        process_ends_soon = self.loop.killed or self._try_ended
        if process_ends_soon and run_detached(config, work, self.while_job_stops):
            return
        # The task's own loop thread cancels all work once the task has been killed.
        LoopThread().run(with_cluster(config, work))

    def earliest_resumption(self, seconds_left: float) -> float:
        """The Unix time before which a trigger must not fire, well within the time that the task has left.

        Airflow's scheduler takes a deferring worker's exit for the death of the task if, by the time that it
        hears of it, the task is queued or running again (apache/airflow#67287, #72716).
        """
        return time.time() + min(self._min_deferral, seconds_left / 2)

    def defer_to(self, trigger: Any, timeout: timedelta | None) -> NoReturn:
        note_deferral(self.context)
        self.loop.check()
        raise airflow_errors.TaskDeferred(trigger=trigger, method_name="execute_complete", timeout=timeout)

    def will_retry(self, retrying: bool | None = None) -> bool:
        """Whether a later try of this task will look for the job again.

        :param retrying: what Airflow has decided for this try, if it has.
        """
        if retrying is None:
            retrying = self.ti.try_number <= self.ti.max_tries
        if not self.loop.killed:
            return retrying
        return will_retry(task_state(self.key), otherwise=retrying)

    def finish(self, outcome: Outcome) -> Outcome:
        """Push the results of a success.

        :raises TrainingJobError: for anything else.
        """
        self.loop.check()
        self.show(outcome)
        if error := outcome.error():
            self._reported = error
            raise error
        self.push_results(outcome.summary())
        return outcome

    def push_results(self, summary: dict[str, Any]) -> None:
        if self.operator.do_xcom_push:
            for key in ("result", "metrics"):
                xcom.push(self.context, key, summary[key])
        self.push_checkpoints(summary)
        for outlet in self.operator.outlets:
            if isinstance(outlet, Asset):
                extra = self.context["outlet_events"][outlet].extra
                extra.update({key: summary[key] for key in ("name", "namespace", "result", "metrics")})
                if summary.get("checkpoints"):
                    extra["checkpoints"] = summary["checkpoints"]

    def push_checkpoints(self, summary: dict[str, Any]) -> None:
        """For ``task.output["checkpoints"]``. A sensor may have a summary of 0.2.0, without that key."""
        if self.operator.do_xcom_push and summary.get("checkpoints"):
            xcom.push(self.context, "checkpoints", summary["checkpoints"])
