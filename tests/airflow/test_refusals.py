"""Tasks that must fail, and say why, with no pod involved: the API server here has no controllers."""

import sqlite3
import time
from contextlib import closing
from datetime import timedelta

import pytest
from airflow.triggers.base import TriggerEvent

from airflow_mpi_provider import MPIJobOperator, MPIJobSensor
from airflow_mpi_provider.exceptions import ClusterError, InvalidJobError, JobTimeoutError, TrainingJobError
from airflow_mpi_provider.job.stored.status import JobRef, State, Status
from airflow_mpi_provider.triggers.events import error_event, outcome_event
from airflow_mpi_provider.triggers.training_job import JobSensorTrigger, TrainingJobTrigger
from tests.support.airflow import AIRFLOW
from tests.support.jobs import IMAGE

RETRIES = {"retries": 1, "retry_delay": timedelta(0)}


@pytest.fixture
def server(api_server):
    return api_server


def train(**parameters):
    usual = {"task_id": "train", "image": IMAGE, "command": "true", "backend": "native"}
    return MPIJobOperator(**usual | parameters)


def test_bad_parameters_fail_together_before_any_request_and_use_no_retries(dag_test, proxy):
    operator = train(workers="{{ params.n }}", time_limits={"strat": "1m"}, get_logs="perhaps", **RETRIES)

    tested = dag_test(operator, params={"n": "many"})

    assert (tested.state, tested.tries["train"]) == ("failed", 1)
    assert isinstance(tested.error, InvalidJobError)
    for words in ("workers", "time_limits.strat", "start", "get_logs"):
        assert words in str(tested.error)
    assert proxy.requests == []


def test_a_missing_connection_is_one_clear_message_and_is_retried(dag_test):
    tested = dag_test(train(kubernetes_conn_id="absent", **RETRIES))

    assert isinstance(tested.error, ClusterError)
    assert "There is no Airflow connection 'absent'" in str(tested.error)
    assert tested.tries["train"] == 2


@pytest.mark.matrix
def test_an_unreachable_cluster_is_one_clear_message(dag_test, proxy):
    proxy.outage()

    tested = dag_test(train())

    assert isinstance(tested.error, ClusterError)
    assert proxy.url in str(tested.error)
    assert "\n" not in str(tested.error)


def test_a_missing_permission_names_the_verb_and_resource(dag_test, proxy, kube):
    proxy.answer(403, method="POST", path="/jobs")

    tested = dag_test(train())

    assert isinstance(tested.error, ClusterError)
    assert "create" in str(tested.error)
    assert "jobs" in str(tested.error)
    assert kube.list("jobs") == []


def test_the_settings_give_the_defaults_of_backend_and_deferrable(dag_test, proxy, monkeypatch):
    monkeypatch.setenv("AIRFLOW__MPI__BACKEND", "native")
    monkeypatch.setenv("AIRFLOW__OPERATORS__DEFAULT_DEFERRABLE", "True")

    tested = dag_test(train(backend=None, time_limits={"start": 1}))

    assert type(tested.error) is JobTimeoutError
    assert tested.error.job["backend"] == "native"
    assert "Pausing task as DEFERRED" in tested.log


def test_a_task_stays_deferred_for_min_deferral_or_half_of_its_timeout(dag_test, monkeypatch):
    monkeypatch.setenv("AIRFLOW__MPI__MIN_DEFERRAL", "3600")
    hours = {}

    async def fire(self):
        hours[self.reader] = round((self.not_before - time.time()) / 3600, 1)
        yield TriggerEvent(None)

    monkeypatch.setattr(TrainingJobTrigger, "run", fire)

    def tasks():
        train(task_id="unlimited", deferrable=True)
        train(task_id="limited", deferrable=True, execution_timeout=timedelta(hours=1))
        MPIJobSensor(task_id="sense", job={"task_id": "absent"}, deferrable=True, timeout=0.4 * 3600)

    dag_test(tasks)

    assert sorted(hours.values()) == [0.2, 0.5, 1]


def test_a_bad_min_deferral_fails_before_any_request(dag_test, proxy, monkeypatch):
    monkeypatch.setenv("AIRFLOW__MPI__MIN_DEFERRAL", "soon")

    tested = dag_test(train(deferrable=True))

    assert "min_deferral" in str(tested.error)
    assert proxy.requests == []


def status(trigger, state):
    return Status(job=JobRef.model_validate_json(trigger.job), state=state)


ODD_EVENTS = {
    "error": (lambda _: error_event(ClusterError("the cluster is gone")), ClusterError),
    "timeout": (lambda _: error_event(JobTimeoutError("too late")), JobTimeoutError),
    "unknown shape": (lambda _: {"status": "success", "state": "Succeeded"}, TrainingJobError),
    "no payload": (lambda _: None, TrainingJobError),
    "broken outcome": (lambda _: {"version": 1, "outcome": {"state": "Succeeded"}}, TrainingJobError),
    "later version": (
        lambda it: outcome_event(status(it, State.SUCCEEDED)) | {"version": 2},
        TrainingJobError,
    ),
    "not terminal": (lambda it: outcome_event(status(it, State.RUNNING)), TrainingJobError),
}


@pytest.mark.parametrize("name", ODD_EVENTS)
def test_an_odd_trigger_event_is_never_a_success_and_its_job_is_stopped(dag_test, kube, monkeypatch, name):
    payload, error = ODD_EVENTS[name]

    async def fire(self):
        assert kube.list("jobs", "airflow-mpi/kind")
        yield TriggerEvent(payload(self))

    monkeypatch.setattr(TrainingJobTrigger, "run", fire)

    tested = dag_test(train(deferrable=True))

    assert tested.state == "failed"
    assert type(tested.error) is error
    assert live_jobs(kube) == []


def test_a_trigger_of_a_later_version_is_refused(dag_test, kube, monkeypatch):
    def serialize(self, serialize=TrainingJobTrigger.serialize):
        path, arguments = serialize(self)
        return path, arguments | {"version": 2}

    monkeypatch.setattr(TrainingJobTrigger, "serialize", serialize)

    tested = dag_test(train(deferrable=True))

    assert "stored as version 2, and this release reads version 1" in str(tested.error)
    assert live_jobs(kube) == []


@pytest.mark.skipif(AIRFLOW < (3, 3), reason="There are no retry policies.")
def test_a_retry_policy_that_fails_the_task_with_tries_left_has_its_job_stopped(dag_test, kube, monkeypatch):
    from airflow.sdk import ExceptionRetryPolicy, RetryAction, RetryRule

    async def fire(self):
        assert live_jobs(kube)
        yield TriggerEvent(error_event(ClusterError("the cluster is gone")))

    monkeypatch.setattr(TrainingJobTrigger, "run", fire)
    policy = ExceptionRetryPolicy(rules=[RetryRule(exception=ClusterError, action=RetryAction.FAIL)])

    tested = dag_test(train(deferrable=True, retry_policy=policy, **RETRIES))

    assert (tested.state, tested.tries["train"], type(tested.error)) == ("failed", 1, ClusterError)
    assert live_jobs(kube) == []


def test_a_resumption_keeps_the_deadline_and_a_finished_task_leaves_no_variable(
    dag_test, airflow_database, monkeypatch
):
    deadlines = []

    async def fire(self):
        deadlines.append(self.deadline)
        again = len(deadlines) == 1
        ended = status(self, State.FAILED if again else State.SUCCEEDED)
        yield TriggerEvent(outcome_event(ended.model_copy(update={"will_restart": again})))

    monkeypatch.setattr(TrainingJobTrigger, "run", fire)

    tested = dag_test(train(deferrable=True, execution_timeout=timedelta(hours=1)))

    assert tested.state == "success"
    first, second = deadlines
    assert first == second
    with closing(sqlite3.connect(airflow_database)) as database:
        query = "SELECT key FROM variable WHERE description LIKE ?"
        assert database.execute(query, (f"%{tested.run_id}",)).fetchall() == []


def test_a_sensor_takes_no_odd_event_for_a_success_and_leaves_the_job(dag_test, kube, monkeypatch):
    async def fire(self):
        yield TriggerEvent({"status": "success"})

    monkeypatch.setattr(JobSensorTrigger, "run", fire)

    tested = dag_test(lambda: MPIJobSensor(task_id="sense", job=train(wait=False).output, deferrable=True))

    assert tested.states == {"train": "success", "sense": "failed"}
    assert "does not say how the job ended" in str(tested.error)
    assert len(live_jobs(kube)) == 1


def live_jobs(kube):
    return [
        job for job in kube.list("jobs", "airflow-mpi/kind") if "deletionTimestamp" not in job["metadata"]
    ]
