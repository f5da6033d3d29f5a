"""What a supervisor makes of the statuses that controllers and kubelets write."""

import time
from datetime import datetime, timedelta
from email.utils import parsedate_to_datetime

import pytest

from airflow_mpi_provider import exceptions
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.kubernetes.states import pending
from tests.support.kube import wait_for
from tests.support.stage import Stage, condition, stamp

BACKENDS = pytest.mark.parametrize("where", ["native", "kubeflow"])


@pytest.fixture(autouse=True)
def log(proxy):
    return proxy.script_log()


def wait_for_server_clock(kube, timestamp, seconds):
    """Return once the API server's clock is more than ``seconds`` past the timestamp."""
    moment = datetime.fromisoformat(timestamp) + timedelta(seconds=seconds)
    wait_for(lambda: parsedate_to_datetime(kube.request("GET", "/version").headers["Date"]) > moment)


def test_conditions_that_end_with_running_after_succeeded_are_a_success(runner, kube):
    stage = Stage(kube, runner.start(backend="kubeflow"))
    stage.conditions(condition("Created"), condition("Succeeded"), condition("Running"))
    assert runner.supervise(stage.ref).result().state == "Succeeded"


def test_an_mxjob_that_says_succeeded_fails_if_a_worker_exited_with_1(runner, kube):
    stage = Stage(kube, runner.start(kind="mxnet", workers=2, backend="kubeflow")).run()
    for role, index, code in (("worker", 1, 1), ("worker", 0, 0), ("server", 0, 0), ("scheduler", 0, 0)):
        stage.exit(role, code, index)
    stage.conditions(condition("Succeeded"))
    error = runner.supervise(stage.ref).result().error()
    assert isinstance(error, exceptions.JobFailedError)
    assert stage.name("worker", 1) in str(error).splitlines()[0]


def test_an_mpijob_that_failed_by_eviction_is_disrupted_and_its_pods_are_stopped(runner, kube):
    stage = Stage(kube, runner.start(backend="kubeflow", clean_pod_policy="None")).run()
    stage.conditions(condition("Failed", "MPIJobEvicted", "1/1 workers are evicted"))
    outcome = runner.finalize(runner.supervise(stage.ref).result())
    assert (outcome.state, outcome.will_restart) == ("Disrupted", True)
    assert kube.pods() == []


@BACKENDS
def test_a_suspended_job_is_queued_past_its_start_limit(runner, kube, where):
    stage = Stage(kube, runner.start(backend=where, time_limits={"start": 1}))
    suspend = {"suspend": True}
    kube.patch(
        stage.plural, stage.ref.name, {"spec": suspend if where == "native" else {"runPolicy": suspend}}
    )
    stage.conditions(condition("Suspended", ago=3600))
    wait_for_server_clock(kube, stage.root["metadata"]["creationTimestamp"], 1)
    assert runner.supervise(stage.ref, once=True).result().state == "Queued"


def test_a_job_that_stays_queued_past_its_limit_times_out_and_is_deleted(runner, kube):
    stage = Stage(kube, runner.start(time_limits={"queued": "30m"}))
    kube.patch("jobs", stage.ref.name, {"spec": {"suspend": True}})
    stage.conditions(condition("Suspended", ago=3600))
    error = runner.finalize(runner.supervise(stage.ref).result()).error()
    assert isinstance(error, exceptions.JobTimeoutError)
    assert "time_limits.queued" in str(error)
    assert stage.root is None


@BACKENDS
@pytest.mark.parametrize(
    ("limit", "state", "cause"), [("4h", "Running", None), ("2h", "Failed", "run-timeout")]
)
def test_a_new_supervisor_counts_from_the_true_start(runner, kube, where, limit, state, cause):
    stage = Stage(kube, runner.start(backend=where, time_limits={"start": 1, "run": limit})).run(ago=3 * 3600)
    wait_for_server_clock(kube, stage.root["metadata"]["creationTimestamp"], 1)
    status = runner.supervise(stage.ref, once=True).result()
    assert (status.state, status.cause) == (state, cause)
    assert status.run_seconds >= 3 * 3600


@BACKENDS
def test_a_job_that_is_deleted_while_it_runs_fails_saying_so(runner, kube, where):
    stage = Stage(kube, runner.start(backend=where)).run()
    watching = runner.supervise(stage.ref).wait_for("Running")
    kube.delete(stage.plural, stage.ref.name)
    error = watching.result().error()
    assert isinstance(error, exceptions.JobFailedError)
    assert "deleted" in str(error).splitlines()[0]


def test_the_deadline_fails_a_running_job(runner, kube):
    stage = Stage(kube, runner.start()).run()
    error = runner.supervise(stage.ref, deadline=time.time() + 1).result().error()
    assert isinstance(error, exceptions.JobTimeoutError)
    assert "execution_timeout" in str(error)


def test_an_oom_killed_worker_is_named_with_its_limit(runner, kube):
    stage = Stage(kube, runner.start(workers=2, resources_per_worker={"memory": "64Mi"})).run()
    stage.exit("worker", 137, index=1, reason="OOMKilled")
    stage.exit("launcher", 143, message=f"worker-lost {stage.name('worker', 1)}")
    outcome = runner.supervise(stage.ref).result()
    assert (outcome.state, outcome.will_restart) == ("Failed", False)
    assert stage.name("worker", 1) in outcome.report.headline
    assert "64Mi" in outcome.report.headline


@BACKENDS
@pytest.mark.parametrize(
    ("conditions", "words"),
    [
        ([("DisruptionTarget", "PreemptionByScheduler", "True")], "was preempted"),
        ([("DisruptionTarget", "DeletionByTaintManager", "True")], "lost its node"),
        ([("Ready", "NodeNotReady", "False"), ("ContainersReady", "Ready", "True")], "lost its node"),
    ],
)
def test_preemption_and_node_loss_are_named_with_the_restart_that_follows(
    runner, kube, where, conditions, words
):
    stage = Stage(kube, runner.start(backend=where)).run(ago=60)
    marks = [condition(kind, reason, ago=10, status=status) for kind, reason, status in conditions]
    kube.patch_status("pods", stage.name("worker"), {"conditions": marks})
    stage.exit("launcher", 1)
    headline = runner.supervise(stage.ref).result().report.headline
    for part in (stage.name("worker"), "node-1", words, "restart 1 of 3 follows"):
        assert part in headline


@pytest.mark.parametrize(("role", "code"), [("worker", 1), ("launcher", 0)])
def test_a_deletion_is_a_disruption_though_the_kubelet_stamps_it_anew(runner, kube, role, code):
    stage = Stage(kube, runner.start(backend="kubeflow")).run()
    pod = stage.name(role)
    kube.patch("pods", pod, {"metadata": {"annotations": {tracking.WRAPPED: None}}})
    # Held, so that the read which confirms the verdict finds the new stamp too.
    kube.patch("pods", pod, {"metadata": {"finalizers": ["example.com/hold"]}})
    watching = runner.supervise(stage.ref).wait_for("Running")
    kube.delete("pods", pod, grace=30)
    stage.exit(role, code)
    wait_for_server_clock(kube, kube.get("pods", pod)["metadata"]["deletionTimestamp"], -30)
    kube.delete("pods", pod, grace=0)
    outcome = watching.result()
    kube.patch("pods", pod, {"metadata": {"finalizers": None}})
    assert outcome.state == "Disrupted"
    assert f"{pod} on node node-1 was deleted" in outcome.report.headline


def test_a_definition_without_a_controller_fails_saying_so(runner, kube, monkeypatch):
    monkeypatch.setattr(pending, "CONTROLLER_SILENCE", 2)
    error = runner.run(backend="kubeflow").result().error()
    assert isinstance(error, exceptions.ClusterError)
    assert "no controller" in str(error)
    assert kube.list("mpijobs") == []


def test_a_job_that_the_controller_rejects_with_only_an_event_fails_with_its_message(runner, kube):
    stage = Stage(kube, runner.start(backend="kubeflow"))
    watching = runner.supervise(stage.ref).wait_for("waiting for the MPIJob controller")
    stage.warn("ValidationError", "Found validation errors: spec.slotsPerWorker")
    error = watching.result().error()
    assert isinstance(error, exceptions.InvalidJobError)
    assert "spec.slotsPerWorker" in str(error)


def test_a_controller_that_ignores_the_gang_request_fails_the_job(runner, kube):
    stage = Stage(kube, runner.start(backend="kubeflow", scheduling={"gang": "volcano"}))
    stage.create_pods()
    assert "ignored the request for gang scheduling" in str(runner.supervise(stage.ref).result().error())


def test_one_failed_pull_is_logged_and_the_job_keeps_running(runner, kube):
    stage = Stage(kube, runner.start())
    launcher, *others = sorted(stage.create_pods())
    stage.container(launcher, "Pending", {"waiting": {"reason": "ErrImagePull", "message": "i/o timeout"}})
    watching = runner.supervise(stage.ref).wait_for("ErrImagePull: i/o timeout")
    for pod in (launcher, *others):
        stage.container(pod, "Running", {"running": {"startedAt": stamp()}})
    watching.wait_for("Running")
    stage.finish()
    assert watching.result().state == "Succeeded"


def test_the_first_recorded_outcome_stands(runner, kube):
    stage = Stage(kube, runner.start()).run()
    stage.finish(code=3)
    failure = runner.finalize(runner.supervise(stage.ref).result())
    assert runner.finalize(failure.model_copy(update={"state": "Succeeded"})) == failure
    assert kube.pods() == []
    assert runner.supervise(stage.ref).result() == failure


@pytest.mark.parametrize(
    ("server", "where", "chosen"),
    [
        ("api_server", "auto", "kubeflow.org/v2beta1"),
        ("api_server_v1", "auto", "kubeflow.org/v1"),
        ("api_server_without_crds", "auto", "batch/v1"),
    ],
    indirect=["server"],
)
def test_auto_takes_what_the_cluster_serves_and_says_why(runner, server, where, chosen):
    starting = runner.starting(backend=where)
    assert starting.result().api_version == chosen
    assert "since the cluster" in starting.said[0]


def test_kubeflow_fails_at_once_where_the_kind_is_not_served(api_server_without_crds, runner, kube):
    with pytest.raises(exceptions.ClusterError, match=r"does not serve MPIJob.*it serves none"):
        runner.start(backend="kubeflow")
    assert kube.list("jobs") == []
