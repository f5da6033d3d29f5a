"""A sensor's task: follow a job that something else started."""

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, NoReturn

from airflow.sdk import BaseSensorOperator, Context
from pydantic import ValidationError

from airflow_mpi_provider._airflow.compat import loops, store
from airflow_mpi_provider._airflow.compat.task_state import last_pass
from airflow_mpi_provider._airflow.tasks.task_run import TaskRun, no_retry_if_invalid
from airflow_mpi_provider.exceptions import ClusterError, InvalidJobError, JobFailedError, TrainingJobError
from airflow_mpi_provider.job.spec.job import PolicyInAnyCase, TaskOptions
from airflow_mpi_provider.job.spec.values import parse_literal
from airflow_mpi_provider.job.stored.status import Outcome
from airflow_mpi_provider.job.stored.tracking import LoopPass, TaskKey
from airflow_mpi_provider.runner.finalize import finalize
from airflow_mpi_provider.runner.follow import Address, check_kind, follow, locate_and_stop
from airflow_mpi_provider.runner.reporter import Reporter
from airflow_mpi_provider.triggers.events import read_event
from airflow_mpi_provider.triggers.training_job import JobSensorTrigger


class SensorOptions(TaskOptions):
    clean_pod_policy: PolicyInAnyCase | None = None


class SensorRun(TaskRun):
    operator: BaseSensorOperator
    _between_pokes = False
    _stopped_job = False

    def __init__(self, operator: BaseSensorOperator, context: Context, kind: str | None, job: object) -> None:
        super().__init__(operator, context)
        self._kind = kind
        self._job = job

    @cached_property
    def _options(self) -> SensorOptions:
        names = ("kubernetes_conn_id", "get_logs", "delete_on_kill", "clean_pod_policy")
        try:
            return SensorOptions.model_validate({name: getattr(self.operator, name) for name in names})
        except ValidationError as error:
            problems = [f"{problem['loc'][0]}: {problem['msg']}" for problem in error.errors()]
            raise InvalidJobError("; ".join(problems)) from None

    @cached_property
    def _address(self) -> Address:
        address = Address.of(self._job, self._kind, dag_id=self.key.dag_id, run_id=self.key.run_id)
        if address.task is None or address.iteration is not None:
            return address
        loop_pass = self._pass_meant(address.task)
        if loop_pass is None:
            return address
        return address.model_copy(update={"iteration": loop_pass.iteration, "region_id": loop_pass.region_id})

    def _pass_meant(self, task: TaskKey) -> LoopPass | None:
        """The pass whose job the sensor waits for, if the task is in a loop of this DAG.

        A sensor inside the loop means its own pass, and a sensor outside it means the last pass.
        """
        dag = self.operator.dag
        if task.dag_id != dag.dag_id:
            return None
        gate_id = loops.gate_of(dag, task.task_id)
        if gate_id is None:
            return None
        if task.run_id == self.key.run_id and gate_id == loops.gate_of(dag, self.key.task_id):
            return self.key.loop_pass
        if last := last_pass(task.dag_id, task.run_id, gate_id):
            return last
        raise InvalidJobError(
            f"job: task {task.task_id} is in a loop that has not ended, and each pass has a job of its own. "
            "Put the sensor into the loop or after it, or name a pass with job.iteration."
        )

    def poke(self) -> dict[str, Any] | None:
        """What the sensor returns, once the job has succeeded."""
        self._between_pokes = False
        with self.stopping_job_on_kill():
            value = self._look()
            self._between_pokes = value is None
            self.loop.check()
            return value

    def _look(self) -> dict[str, Any] | None:
        job = parse_literal(self._job)
        if isinstance(job, dict) and job.get("state") == "Succeeded" and "finished_at" in job:
            return self._accept_success(job)
        outcome = self._outcome(self.reporter(get_logs=self._options.get_logs))
        if outcome is None:
            return None
        return self._conclude(outcome)

    def _accept_success(self, summary: dict[str, Any]) -> dict[str, Any]:
        """The task that returned this summary has waited for the job's success. The job may be gone."""
        check_kind(summary, self._kind)
        if self._options.clean_pod_policy and summary.get("backend") != "local":
            with contextlib.suppress(JobFailedError):
                if outcome := self._outcome(Reporter()):
                    self._finalize(outcome)
        self.push_results(summary)
        return summary

    def _conclude(self, outcome: Outcome) -> dict[str, Any]:
        outcome = self._finalize(outcome)
        return self.finish(outcome).summary()

    def _outcome(self, reporter: Reporter) -> Outcome | None:
        work = partial(follow, address=self._address, reporter=reporter, once=True)
        return self.on_cluster(self._options.kubernetes_conn_id, work)

    def defer(self) -> NoReturn:
        options = self._options
        limits = (timedelta(seconds=self.operator.timeout), self.operator.execution_timeout)
        limit = min(each for each in limits if each)
        trigger = JobSensorTrigger(
            job=self._address.model_dump_json(),
            kubernetes_conn_id=options.kubernetes_conn_id,
            get_logs=options.get_logs,
            delete_on_kill=options.delete_on_kill,
            reader=self.reader,
            in_loop=self.key.loop_pass is not None,
            not_before=self.earliest_resumption(limit.total_seconds()),
        )
        self.defer_to(trigger, limit)

    def resume(self, event: Any) -> dict[str, Any]:
        with self.stopping_job_on_kill():
            return self._conclude(read_event(event))

    def kill(self) -> None:
        """Called by a signal handler. That may have interrupted a call to Airflow, so this makes none."""
        self.loop.kill()
        if self._between_pokes:
            self._between_pokes = False
            self.loop.check()  # Its error ends the sensor's sleep.

    @contextlib.contextmanager
    def stopping_job_on_kill(self) -> Iterator[None]:
        try:
            self.loop.check()
            with no_retry_if_invalid():
                yield
        except BaseException as error:
            self._between_pokes = False
            self.after_try(None)
            if isinstance(error, TrainingJobError):
                self.show_error(error)
            raise

    def after_try(self, retrying: bool | None) -> None:
        if self._stopped_job or not self.loop.killed:
            return
        with contextlib.suppress(ClusterError, InvalidJobError):
            if self._options.delete_on_kill and not self.will_retry(retrying):
                self._stopped_job = True
                work = partial(locate_and_stop, address=self._address)
                self.on_cluster_detached(self._options.kubernetes_conn_id, work)

    def _finalize(self, outcome: Outcome) -> Outcome:
        conn_id = self._options.kubernetes_conn_id
        policy = self._options.clean_pod_policy
        if store.CLEAR_NEEDS_VARIABLE:
            # A task with wait=False keeps its Variable for as long as a clear would have something to stop.
            snapshot = self.on_cluster(conn_id, lambda backend: backend.read(outcome.job), retry_outages=True)
            record = snapshot.record
            stops_pods = (policy or record.clean_pod_policy) != "None"
            if record.task and stops_pods:
                store.delete_variable_if_finished(record.task)
        work = partial(finalize, outcome=outcome, policy=policy)
        return self.on_cluster(conn_id, work, retry_outages=True)
