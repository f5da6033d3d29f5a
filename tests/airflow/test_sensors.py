"""Sensors and the hook follow jobs that something else started."""

from datetime import timedelta

import pytest
from airflow.sdk import task

from airflow_mpi_provider import (
    ChainerJobSensor,
    MPIJobOperator,
    MPIJobSensor,
    TrainingJobHook,
    TrainingJobSensor,
)
from airflow_mpi_provider.exceptions import InvalidJobError, JobFailedError, JobTimeoutError
from tests.support.gate import WAIT_IN_SHELL
from tests.support.jobs import IMAGE

MODES = {
    "poke": {"mode": "poke", "poke_interval": 1},
    "reschedule": {"mode": "reschedule", "poke_interval": 2},
    "defer": {"deferrable": True},
}
NAMINGS = {
    "value": lambda submit: submit.output,
    "name": lambda submit: {key: f"{{{{ ti.xcom_pull('submit').{key} }}}}" for key in ("name", "namespace")},
    "task": lambda submit: {"dag_id": "{{ dag.dag_id }}", "task_id": "submit", "run_id": "{{ run_id }}"},
}
USUAL = {("poke", "name", "native"), ("reschedule", "task", "native"), ("defer", "value", "kubeflow")}


def submit_until_released(gate, then, backend):
    """A task that leaves its job waiting for the gate to open."""
    return MPIJobOperator(
        task_id="submit",
        image=IMAGE,
        command=f"{WAIT_IN_SHELL}; {then}",
        mounts=gate.mounts,
        backend=backend,
        wait=False,
    )


@pytest.mark.parametrize(
    ("mode", "naming", "backend"),
    [
        pytest.param(
            mode, naming, backend, marks=() if (mode, naming, backend) in USUAL else pytest.mark.matrix
        )
        for mode in MODES
        for naming in NAMINGS
        for backend in ("native", "kubeflow")
    ],
    indirect=["backend"],
)
def test_a_sensor_waits_for_a_submitted_job_and_applies_its_policy(
    dag_test, kube, gate, monkeypatch, backend, mode, naming
):
    """The job cannot end until the sensor has found it unfinished once."""
    from airflow_mpi_provider._airflow.tasks.sensor_run import SensorRun

    def poke_and_release(self, poke=SensorRun.poke):
        value = poke(self)
        gate.open()
        return value

    monkeypatch.setattr(SensorRun, "poke", poke_and_release)

    def tasks():
        submit = submit_until_released(gate, "echo trained; echo ::result::42", backend)
        submit >> MPIJobSensor(task_id="sense", job=NAMINGS[naming](submit), **MODES[mode])

    tested = dag_test(tasks)

    assert tested.states == {"submit": "success", "sense": "success"}, tested.errors
    submitted, sensed = tested.xcom("submit"), tested.xcom("sense")
    assert (submitted["state"], submitted["result"]) == ("Starting", None)
    assert (sensed["name"], sensed["state"], sensed["result"]) == (submitted["name"], "Succeeded", 42)
    assert tested.xcom("sense", "result") == 42
    assert "trained\n" in tested.log
    assert ("Pausing task as DEFERRED" in tested.log) == (mode == "defer")
    assert ("Rescheduling task" in tested.log) == (mode == "reschedule")
    kube.wait_for_no_pods()


def test_sensors_fail_for_a_failed_job_a_missing_one_or_another_kind_and_time_out_for_a_job_never_made(
    dag_test,
):
    def tasks():
        submit = MPIJobOperator(task_id="submit", image=IMAGE, command="exit 9", backend="native", wait=False)
        TrainingJobSensor(task_id="failed", job=submit.output, deferrable=True)
        ChainerJobSensor(task_id="other_kind", job=submit.output, retries=3)
        MPIJobSensor(task_id="missing", job={"name": "no-such-job"})
        MPIJobSensor(
            task_id="never", job={"task_id": "absent"}, timeout=0.1, poke_interval=0.2, soft_fail=True
        )

    tested = dag_test(tasks)

    assert type(tested.errors["failed"]) is JobFailedError
    assert "code 9" in str(tested.errors["failed"]).splitlines()[0]
    assert isinstance(tested.errors["other_kind"], InvalidJobError)
    assert tested.tries["other_kind"] == 1
    assert "There is no job no-such-job" in str(tested.errors["missing"])
    assert tested.states["never"] == "skipped"
    assert "Waiting for task absent" in tested.log


def test_the_retry_of_a_deferred_sensor_looks_again(dag_test, gate):
    tries = []

    class Sensor(MPIJobSensor):
        def execute(self, context):
            tries.append(context["ti"].try_number)
            try:
                return super().execute(context)
            finally:
                gate.open()

    def tasks():
        submit = submit_until_released(gate, "exit 9", "native")
        Sensor(task_id="sense", job=submit.output, deferrable=True, retries=1, retry_delay=timedelta(0))

    tested = dag_test(tasks)

    assert tested.log.count("Pausing task as DEFERRED") == 1
    assert (tries, type(tested.error)) == ([1, 2], JobFailedError)


def test_a_sensor_checks_the_kind_of_a_succeeded_value_and_applies_its_own_policy(dag_test, kube):
    def tasks():
        train = MPIJobOperator(
            task_id="train", image=IMAGE, command="true", backend="native", clean_pod_policy="None"
        )
        ChainerJobSensor(task_id="other_kind", job=train.output)
        MPIJobSensor(task_id="clean", job=train.output, clean_pod_policy="All")
        gone = {"name": "gone", "state": "Succeeded", "finished_at": None, "result": 1, "metrics": {}}
        MPIJobSensor(task_id="gone", job=gone, clean_pod_policy="All")

    tested = dag_test(tasks)

    assert list(tested.errors) == ["other_kind"]
    assert "it is of kind mpi, and a ChainerJob is wanted" in str(tested.error)
    assert tested.xcom("clean") == tested.xcom("train")
    assert tested.xcom("gone", "result") == 1
    kube.wait_for_no_pods()


def test_the_hook_submits_looks_waits_lists_and_deletes(dag_test, kube, gate):
    @task
    def use_hook():
        hook = TrainingJobHook()
        job = hook.submit(
            image=IMAGE,
            command=f"echo first; {WAIT_IN_SHELL}; echo ::result::7",
            mounts=gate.mounts,
            backend="native",
        )
        kube.wait_for(lambda: "first" in "".join(hook.logs(job)), "the job's first line")
        assert hook.status(job)["state"] == "Running"
        with pytest.raises(JobTimeoutError, match="left running"):
            hook.wait(job, timeout=1)
        gate.open()
        assert hook.wait(job)["result"] == 7
        assert [(each["name"], each["state"]) for each in hook.list()] == [(job["name"], "Succeeded")]
        for _ in range(2):
            hook.delete(job)
        kube.wait_for(lambda: not hook.list(), "the job to go")

    tested = dag_test(use_hook)

    assert (tested.errors, tested.state) == ({}, "success")
