"""The commands that manage jobs, which must touch ours and no others."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from airflow_mpi_provider.agent.output.lines import BEGIN
from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.hooks.training_job import TrainingJobHook
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.job.stored.tracking import Attempt, TaskKey, new_job_id
from tests.support.stage import Stage, condition


@pytest.fixture(autouse=True)
def log(proxy):
    return proxy.script_log()


@pytest.fixture
def job(runner, kube):
    """``job(code)`` makes another job of ours that has ended with that code, or with None still runs."""

    def make(code, finalized=True, **params):
        task = TaskKey(dag_id="nightly", task_id="train", run_id="run 1")
        runner.attempt = Attempt(job_id=new_job_id(), task=task)
        stage = Stage(kube, runner.start(**params)).run(ago=10)
        if code is not None:
            stage.finish(code)
            if finalized:
                runner.finalize(runner.supervise(stage.ref).result())
        return stage.ref.name

    return make


@pytest.fixture
def theirs(kube):
    role = {"replicas": 1, "template": {"spec": {"containers": [{"name": "main", "image": "theirs"}]}}}
    kube.add("MPIJob", "theirs", spec={"mpiReplicaSpecs": {"Launcher": role}})
    return kube.patch_status("mpijobs", "theirs", {"conditions": [condition("Succeeded", ago=10**7)]})


def test_ls_lists_our_jobs_and_no_others(cli, job, theirs):
    names = {job(0): "Succeeded", job(None, backend="kubeflow"): "Running", job(1, finalized=False): "Failed"}
    listed = cli("ls", "--json").value
    assert {each["name"]: each["state"] for each in listed} == names
    assert listed[0]["task"]["run_id"] == "run 1"
    header, *rows = cli("ls").out.splitlines()
    assert header.split()[0] == "NAME"
    assert {row.split()[0]: row.split()[3] for row in rows} == names


def test_why_prints_the_tasks_report_after_the_pods_are_gone(cli, job, runner, kube, log):
    log.write(BEGIN, "Traceback (most recent call last):", '  File "a.py", line 1', "KeyError: 'lr'")
    name = job(1)
    assert kube.pods() == []
    assert cli("why", name).out == f"{runner.calls[-1].result().error()}\n"
    assert "KeyError: 'lr'" in cli("why", name, "--json").value["report"]["headline"]
    assert "no output" in cli("logs", name).log


def test_why_and_logs_work_on_a_running_job(cli, job, log):
    log.write(BEGIN, "epoch 1")
    name = job(None)
    assert cli("why", name).out == f"Job {name}: Running.\n"
    assert cli("logs", name).out == "epoch 1\n"


def test_delete_refuses_all_names_if_one_is_not_ours(cli, job, theirs, kube):
    name = job(None)
    assert cli("delete", name, "theirs").code == 2
    assert cli("delete", name, "nothing").code == 2
    assert f"did you mean {name}?" in cli("delete", name.replace("-0-", "-7-")).log
    assert cli("delete", name, "--dry-run").out.startswith("Would delete")
    assert kube.get("jobs", name)
    assert cli("delete", name).code == 0
    assert kube.get("jobs", name) is None
    assert kube.get("mpijobs", "theirs") == theirs


def test_gc_removes_only_our_ended_jobs_whose_time_is_up(cli, job, theirs, kube):
    brief = {"time_limits": {"keep": 0}}
    due = {job(0, **brief), job(1, finalized=False, **brief)}
    kept = job(0, backend="kubeflow")
    live = job(None, **brief)

    def remaining():
        return {each["name"] for each in cli("ls", "--json").value}

    assert {line.rpartition("/")[2] for line in cli("gc", "--dry-run").out.splitlines()} == due
    assert remaining() == {*due, kept, live}
    cli("gc")
    assert remaining() == {kept, live}
    assert cli("gc", "--older-than", "soon").code == 2
    cli("gc", "--older-than", "0")
    assert remaining() == {live}
    assert kube.get("mpijobs", "theirs") == theirs


def test_a_later_run_of_the_task_removes_an_expired_kubeflow_job(job, kube):
    old = job(0, backend="kubeflow")
    kube.patch("mpijobs", old, {"metadata": {"labels": {tracking.EXPIRES: "1"}}})
    new = job(None, backend="kubeflow")
    assert kube.names("mpijobs") == [new]


@pytest.mark.parametrize("method", ["GET", "DELETE"])
def test_failing_to_remove_an_expired_job_is_a_warning(job, kube, proxy, caplog, method):
    old = job(0, backend="kubeflow")
    kube.patch("mpijobs", old, {"metadata": {"labels": {tracking.EXPIRES: "1"}}})
    proxy.answer(400, method=method, path=f"{tracking.EXPIRES}|mpijobs/{old}")
    new = job(None, backend="kubeflow")
    assert set(kube.names("mpijobs")) == {old, new}
    assert "Could not delete" in caplog.text


def test_failing_to_remove_an_earlier_attempt_is_a_warning(runner, kube, proxy):
    old = runner.start()
    kube.patch("jobs", old.name, {"metadata": {"finalizers": ["example.org/hold"]}})
    second = runner.starting(image="other:2").wait_for("left by an earlier attempt")
    proxy.answer(400, path=f"/jobs/{old.name}")
    kube.patch("jobs", old.name, {"metadata": {"finalizers": None}})
    assert kube.get("jobs", second.result().name)
    assert "Could not delete an earlier attempt" in second.warned[0]


def test_gc_goes_on_after_a_job_that_it_cannot_delete(cli, job, kube, proxy):
    stuck = job(0)
    job(0)
    proxy.answer(400, method="DELETE", path=stuck)
    assert cli("gc", "--older-than", "0").code == 3
    assert kube.names("jobs", tracking.KIND) == [stuck]


def test_jobs_that_cannot_be_read_are_shown_as_unknown_and_left_alone(cli, job, runner, kube):
    def changed(key, **fields):
        return lambda stored: {"annotations": {key: json.dumps(json.loads(stored[key]) | fields)}}

    changes = [
        lambda _: {"labels": {tracking.KIND: "jax"}},
        changed(tracking.OUTCOME, cause="meteor"),
        changed(tracking.OUTCOME, state="Paused"),
        changed(tracking.OUTCOME, version=2),
        changed(tracking.RECORD, version=2),
        lambda _: {"annotations": {tracking.OUTCOME: None, tracking.PROGRESS: "[1"}},
        lambda _: {"annotations": {tracking.RECORD: None}},
        lambda _: {"annotations": {tracking.RECORD: "{"}},
    ]
    readable = job(0)
    unknown = {}
    for change in changes:
        name = job(0)
        stored = kube.get("jobs", name)["metadata"]["annotations"]
        unknown[name] = kube.patch("jobs", name, {"metadata": change(stored)})

    listed = cli("ls", "--json").value
    assert {e["name"]: e["state"] for e in listed} == dict.fromkeys(unknown, "Unknown") | {
        readable: "Succeeded"
    }
    assert len({tuple(each) for each in listed}) == 1
    assert cli("ls").out.count("Unknown") == len(changes)
    assert cli("gc", "--older-than", "0").out == f"Deleted {kube.namespace}/{readable}\n"
    assert "cannot be read, and was left alone" in cli("delete", name).log
    with pytest.raises(ClusterError, match="cannot be read"):
        runner.start()  # Its own task must not train again beside it.
    assert {name: kube.get("jobs", name) for name in unknown} == unknown
    assert cli("why", job(None)).code == 0


def test_the_hook_lists_a_job_that_cannot_be_read_as_unknown(job, kube, route, monkeypatch):
    connection = {"conn_type": "kubernetes", "extra": {"kube_config_path": str(route)}}
    monkeypatch.setenv("AIRFLOW_CONN_CLUSTER", json.dumps(connection))
    readable = job(0)
    damaged = job(0)
    kube.patch("jobs", damaged, {"metadata": {"annotations": {tracking.RECORD: "{"}}})

    listed = {each["name"]: each for each in TrainingJobHook("cluster").list()}

    assert {name: each["state"] for name, each in listed.items()} == {
        readable: "Succeeded",
        damaged: "Unknown",
    }
    assert listed[damaged].keys() == listed[readable].keys()


def test_bad_input_is_exit_code_2_with_every_problem_and_no_request(cli, job_file, proxy):
    finished = cli("run", job_file({"comand": "true", "workers": 0, "wait": "perhaps"}))
    assert finished.code == 2
    for problem in ("comand: unknown key; did you mean command?", "workers: must be", "wait: must be"):
        assert problem in finished.log
    assert proxy.requests == []


@pytest.mark.parametrize(
    ("flags", "first"),
    [
        ((), "kubeflow.org/v2beta1"),
        (("--api-version", "v1"), "kubeflow.org/v1"),
        (("--backend", "native"), "batch/v1"),
    ],
)
def test_render_prints_manifests_and_the_shape_without_a_request(cli, job_file, proxy, flags, first):
    finished = cli(
        "render", job_file({"command": "true", "workers": 2, "resources_per_worker": {"cpu": 3}}), *flags
    )
    assert next(yaml.safe_load_all(finished.out))["apiVersion"] == first
    assert "3 pods" in finished.log
    assert "CPU 6/6" in finished.log
    assert "PRIVATE KEY" not in finished.out
    assert proxy.requests == []


def test_the_cluster_can_come_from_an_airflow_connection(job, kubeconfig):
    name = job(None)
    connection = {"conn_type": "kubernetes", "extra": {"kube_config_path": str(kubeconfig)}}
    listed = subprocess.run(
        [Path(sys.executable).with_name("airflow-mpi"), "ls", "--json", "--conn-id", "gpus"],
        env=os.environ | {"AIRFLOW_CONN_GPUS": json.dumps(connection)},
        capture_output=True,
        check=True,
    )
    assert [each["name"] for each in json.loads(listed.stdout)] == [name]
