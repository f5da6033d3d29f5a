"""Evictions restart the job, within a budget that bugs do not use."""

import pytest

from airflow_mpi_provider import exceptions
from airflow_mpi_provider.job.stored import tracking
from tests.support.kube import wait_for
from tests.support.matrix import usually

# It exits with 0 when told to stop, as a program that saves a checkpoint does.
PROGRAM = """
echo "restart $AIRFLOW_MPI_RESTART of job $AIRFLOW_MPI_JOB_ID"
echo "::metric::{\\"seen_$AIRFLOW_MPI_RESTART\\": 1}"
[ "$AIRFLOW_MPI_RESTART" != "$LAST" ] || exit 0
trap 'exit 0' TERM
sleep 600 & wait
"""


def take(kube, role, how):
    name = kube.wait_for_pods(role=role)[0]["metadata"]["name"]
    kube.evict(name) if how == "evict" else kube.delete("pods", name)
    return name


def test_evicted_workers_and_launchers_restart_the_job_until_it_succeeds(runner, kube, backend):
    running = runner.run(command=PROGRAM, env_vars={"LAST": 2}, backend=backend)
    for restart, role in enumerate(("worker", "launcher")):
        running.wait_for(f"restart {restart} of job {runner.attempt.job_id}")
        taken = take(kube, role, "evict")
        running.wait_for(f"restart {restart + 1} of 3 follows")
        assert any(taken in line and "evicted" in line for line in running.said)

    outcome = running.result()
    assert (outcome.state, outcome.restarts) == ("Succeeded", 2)
    assert outcome.metrics == {"seen_0": 1, "seen_1": 1, "seen_2": 1}
    assert [step.restart for step in outcome.timeline if step.state == "Disrupted"] == [0, 1]
    assert kube.names("jobs" if backend == "native" else "mpijobs", tracking.KIND) == [outcome.job.name]
    assert kube.pods() == []


@pytest.mark.parametrize("role", ["worker", pytest.param("launcher", marks=pytest.mark.matrix)])
def test_a_deleted_pod_with_no_restart_left_is_a_disruption_and_nothing_keeps_running(
    runner, kube, backend, role
):
    running = runner.run(command=PROGRAM, max_restarts=0, clean_pod_policy="None", backend=backend)
    running.wait_for("restart 0 of job")
    take(kube, role, "delete")
    error = running.result().error()
    assert isinstance(error, exceptions.JobDisruptedError)
    assert "no restart is left" in str(error)
    assert kube.pods(phase="Running") == kube.pods(phase="Pending") == []


@pytest.mark.matrix
def test_a_deleted_launcher_restarts_the_job_however_long_the_program_saves(runner, kube, backend):
    slow = PROGRAM.replace("'exit 0'", "'sleep 8; exit 0'")
    running = runner.run(command=slow, env_vars={"LAST": 1}, backend=backend)
    running.wait_for("restart 0 of job")
    take(kube, "launcher", "delete")
    outcome = running.result()
    assert (outcome.state, outcome.restarts) == ("Succeeded", 1)


UNWATCHED = {
    "deleted while it runs": ({"command": PROGRAM, "max_restarts": 0}, "Running", "Disrupted"),
    "deleted before it starts": ({"launcher": {"image": "airflow-mpi-absent:dev"}}, "Pending", "Disrupted"),
    "deleted after it failed": ({"command": "exit 3"}, "Failed", "Failed"),
}


def lose_launcher(kube, phase):
    name = kube.wait_for_pods(role="launcher", phase=phase)[0]["metadata"]["name"]
    kube.delete("pods", name)
    wait_for(lambda: not kube.pods("launcher"), "the launcher to go")
    return name


@pytest.mark.matrix
def test_an_unwatched_deletion_is_a_disruption_with_in_cluster_retries_too(runner, kube):
    ref = runner.start(command=PROGRAM, backoff_limit=2)
    name = lose_launcher(kube, "Running")
    assert f"{name} was evicted or deleted" in runner.supervise(ref).result().report.headline


@pytest.mark.parametrize("case", usually(["deleted while it runs"], UNWATCHED))
def test_a_launcher_that_goes_while_nothing_watches_is_told_from_a_bug(runner, kube, backend, case):
    params, phase, state = UNWATCHED[case]
    ref = runner.start(backend=backend, **params)
    name = lose_launcher(kube, phase)
    outcome = runner.supervise(ref).result()
    assert outcome.state == state
    assert (name in outcome.report.headline) == (state == "Disrupted")


@pytest.mark.matrix
@pytest.mark.parametrize("transport", ["agent", "ssh"])
def test_a_worker_that_goes_while_nothing_watches_is_replaced_or_named(runner, kube, backend, transport):
    ref = runner.start(command=PROGRAM, env_vars={"LAST": 1}, backend=backend, transport=transport)
    launcher = kube.wait_for_pods(role="launcher")[0]["metadata"]["name"]
    wait_for(lambda: "restart 0 of job" in kube.log(launcher), "the program to start")
    take(kube, "worker", "delete")
    kube.wait_for_no_pods("launcher", "Running")
    outcome = runner.supervise(ref).result()
    if backend == "native":
        assert (outcome.state, outcome.restarts) == ("Succeeded", 1)
    else:
        assert outcome.state == "Disrupted"
        assert "-worker-0" in outcome.report.headline


@pytest.mark.matrix
@pytest.mark.kind("mxnet")
@pytest.mark.parametrize("role", ["scheduler", "worker"])
@pytest.mark.parametrize("how", ["evict", "delete"])
def test_an_mxnet_pod_that_goes_while_nothing_watches_is_a_disruption(runner, kube, backend, role, how):
    ref = runner.start(kind="mxnet", command="sleep 600", backend=backend)
    kube.wait_for_pods(3)
    name = take(kube, role, how)
    wait_for(lambda: kube.get("pods", name) is None, "the pod to go")
    assert runner.supervise(ref).result().state == "Disrupted"


@pytest.mark.matrix
@pytest.mark.kind("mxnet")
def test_an_mxnet_worker_that_fails_and_is_removed_unwatched_is_still_a_bug(runner, kube, backend):
    worker = {"command": '[ "$DMLC_WORKER_ID" = 0 ] || sleep 600; sleep 5; exit 3'}
    ref = runner.start(kind="mxnet", command="sleep 600", workers=2, worker=worker, backend=backend)
    kube.wait_for_pods(role="scheduler", phase="Failed")
    for pod in kube.pods("worker"):
        kube.delete("pods", pod["metadata"]["name"])
    wait_for(lambda: not kube.pods("worker"), "the workers to go")
    assert runner.supervise(ref).result().state == "Failed"


def test_a_bug_uses_no_restart_and_the_retry_stops_what_the_policy_left(runner, kube, backend):
    params = {"command": "echo oops; exit 1", "clean_pod_policy": "None", "backend": backend}
    failure = runner.run(**params).result()
    assert (failure.state, failure.restarts, failure.will_restart) == ("Failed", 0, False)
    assert kube.pods("worker", "Running")

    assert runner.start(**params).uid != failure.job.uid
    assert kube.list("pods", f"{tracking.JOB}={failure.job.name}", "status.phase=Running") == []
