"""Every wait shows its reason, and what cannot succeed fails."""

import pytest

from airflow_mpi_provider import exceptions
from airflow_mpi_provider.job.stored import tracking
from tests.support.matrix import usually

PENDING_REASONS = {
    "pvc": ({"mounts": {"/data": {"pvc": "absent"}}}, 'persistentvolumeclaim "absent" not found'),
    "secret": ({"env_vars": {"KEY": {"secret": "absent", "key": "k"}}}, 'secret "absent" not found'),
    "priority class": ({"pod": {"priority_class_name": "absent"}}, "no PriorityClass with name absent"),
    "gpus": ({"resources_per_worker": {"example.org/gpu": 8}}, "Insufficient example.org/gpu"),
    "quota": ({}, "exceeded quota"),
}


@pytest.mark.parametrize("reason", usually(["pvc", "quota"], PENDING_REASONS))
def test_a_pending_reason_is_logged_and_is_in_the_error_when_start_passes(runner, kube, backend, reason):
    params, words = PENDING_REASONS[reason]
    if backend == "kubeflow" and kube.serves("mpijobs") == "v1" and reason in ("quota", "priority class"):
        words = "only the controller's log says why"
    if reason == "quota":
        kube.add("ResourceQuota", "none", spec={"hard": {"pods": "0"}})
        kube.wait_for(lambda: kube.get("resourcequotas", "none")["status"].get("used"))
    ref = runner.start(backend=backend, **params)
    runner.supervise(ref).wait_for(words).interrupt()

    # The limit is shortened only now, so that a slow machine cannot reach it before the cluster has spoken.
    plural = "jobs" if backend == "native" else "mpijobs"
    record = kube.get(plural, ref.name)["metadata"]["annotations"][tracking.RECORD]
    shortened = tracking.Record.model_validate_json(record).model_copy(
        update={"limits": tracking.Limits(start=1)}
    )
    kube.patch(
        plural, ref.name, {"metadata": {"annotations": {tracking.RECORD: shortened.model_dump_json()}}}
    )
    error = runner.finalize(runner.supervise(ref).result()).error()
    assert isinstance(error, exceptions.JobTimeoutError)
    assert words in str(error).splitlines()[0]
    assert kube.get(plural, ref.name) is None
    kube.wait_for_no_pods()


def test_an_invalid_image_name_fails_at_once(runner, kube, backend):
    error = runner.run(image="Not:An:Image", backend=backend).result().error()
    assert isinstance(error, exceptions.InvalidJobError)
    assert "InvalidImageName" in str(error)
    kube.wait_for_no_pods()


def test_the_main_container_decides_and_a_sidecar_that_never_exits_is_stopped(runner, kube, backend):
    sidecar = {"name": "sidecar", "image": "airflow-mpi-demo:dev", "command": ["sleep", "3600"]}
    pod = {"template": {"spec": {"containers": [sidecar]}}, "termination_grace_period": 1}
    assert runner.run(pod=pod, backend=backend, clean_pod_policy="Running").result().state == "Succeeded"
    assert kube.pods(phase="Running") == []


def test_an_mpirun_that_hangs_after_a_rank_has_failed_is_stopped(runner, kube):
    stuck = {"/usr/local/bin/mpirun": {"text": '#!/bin/sh\n/usr/bin/mpirun "$@"\nsleep 600\n'}}
    outcome = runner.run(command="exit 3", files=stuck).result()
    assert (outcome.state, outcome.report.rank) == ("Failed", 0)
    assert "exit code 3" in outcome.report.headline
    assert kube.pods() == []


def test_a_silent_rank_is_stopped_by_stall_whatever_the_policy(runner, kube, backend):
    params = {"command": "sleep 600", "time_limits": {"stall": 5}, "clean_pod_policy": "None"}
    error = runner.run(backend=backend, **params).result().error()
    assert isinstance(error, exceptions.JobTimeoutError)
    assert "time_limits.stall" in str(error)
    assert kube.pods(phase="Running") == []


# Airflow keeps the stall limit itself for a lead without Python, and for pods that have no common lead.
LEADS = {
    "agent": {},
    "no python": {"image": "airflow-mpi-nopython:dev"},
    "each pod alone": {"kind": "mxnet", "server": {"image": "airflow-mpi-nosshd:dev"}},
}


@pytest.mark.parametrize("lead", usually(["no python"], LEADS))
def test_stall_spares_a_silent_setup_and_then_ends_a_silent_program(run_job, lead):
    job = {"setup": "sleep 20", "command": "echo training; sleep 600", "time_limits": {"stall": 15}}

    run = run_job(job | LEADS[lead])

    assert run.value["failure"]["cause"] == "stall-timeout"
    assert "] training" in run.log
    assert "program-start" not in run.log + run.out
