"""A new framework and a new controller need one module each, and an entry in their registry."""

import json
from pathlib import Path

import pytest

from airflow_mpi_provider.cli.main import main
from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.job.stored.status import State
from airflow_mpi_provider.job.stored.tracking import Attempt
from airflow_mpi_provider.kubernetes.controllers import CONTROLLERS
from airflow_mpi_provider.kubernetes.renderer import Target, render
from airflow_mpi_provider.runner.parsing.parse import parse_job
from tests.extension.toy_controller import ToyJob
from tests.extension.toy_framework import TOY
from tests.support import crds
from tests.support.jobs import IMAGE
from tests.support.stage import Stage

JOB = {"kind": "toy", "image": IMAGE, "command": 'echo "I am a $TOY_ROLE"'}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(FRAMEWORKS, TOY.name, TOY)
    CONTROLLERS.append(controller := ToyJob())
    yield
    CONTROLLERS.remove(controller)


def plan(backend, **params):
    return render(parse_job(None, JOB | params, Path()), Attempt(job_id="a" * 32), Target(backend, "ns"))


def test_the_job_is_checked_and_rendered_for_the_controller_and_natively():
    root = plan("kubeflow", peers=4, peer={"image": "other"}).root
    peers = root["spec"]["toyReplicaSpecs"]["peer"]
    assert (root["apiVersion"], root["kind"], peers["replicas"]) == ("toys.example/v7", "ToyJob", 4)
    assert peers["template"]["spec"]["containers"][0]["image"] == "other"
    assert [each["kind"] for each in plan("native", peers=6).manifests] == [
        "Job",
        "ConfigMap",
        "Secret",
        "Service",
        "Job",
    ]
    with pytest.raises(InvalidJobError, match="ToyJob cannot express this job: it has at most 4 peers"):
        plan("kubeflow", peers=6)
    with pytest.raises(InvalidJobError, match="peers: must be even"):
        plan("native", peers=3)


def test_the_job_runs_as_local_processes(tmp_path, capsys):
    (file := tmp_path / "job.json").write_text(json.dumps(JOB))

    assert main(["run", str(file), "--backend", "local"]) == 0

    output = capsys.readouterr().out
    assert (output.count("I am a coordinator"), output.count("I am a peer")) == (1, 2)


def test_the_job_runs_in_pods_without_its_controller(cluster, run_job):
    end = run_job(JOB, "auto")

    assert (end.code, end.value["kind"], end.value["backend"]) == (0, "toy", "native")
    assert end.log.count("I am a peer") == 2


@pytest.fixture(scope="module")
def toy_resource(api_server):
    api_server.create(crds.open_definition(ToyJob()))
    api_server.wait_for(lambda: api_server.serves(ToyJob.plural), "the definition to be served")
    yield
    api_server.delete("customresourcedefinitions", "toyjobs.toys.example")


@pytest.mark.parametrize(("code", "state"), [(0, State.SUCCEEDED), (3, State.FAILED)])
def test_the_controllers_job_is_submitted_judged_and_expired(
    api_server, toy_resource, kube, runner, code, state
):
    ref = runner.start(**JOB, backend="auto", clean_pod_policy="Running")
    assert (ref.kind, ref.api_version) == ("toy", "toys.example/v7")
    stage = Stage(kube, ref).run()
    assert runner.supervise(ref, once=True, get_logs=False).result().state is State.RUNNING

    stage.finish(code)

    outcome = runner.finalize(runner.supervise(ref, get_logs=False).result())
    assert outcome.state is state
    assert not code or "The coordinator" in outcome.report.headline
    assert stage.root["spec"]["lifetime"] == 86400
