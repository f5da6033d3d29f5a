"""What may hold data is never owned or updated. tests/pods/test_manifests.py has the garbage collector."""

import pytest

from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.job.stored.tracking import Attempt, TaskKey, new_job_id
from tests.support.manifests import config_map, mpi_job, role
from tests.support.stage import Stage

KEPT = {"persistentvolumeclaims": "data", "poddisruptionbudgets": "unknown"}


@pytest.fixture(autouse=True)
def log(proxy):
    return proxy.script_log()


@pytest.fixture
def start(runner):
    def with_objects(size=2, **params):
        spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": f"{size}Gi"}}}
        claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}}
        budget = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "unknown"}}
        kept = [claim | {"spec": spec}, budget | {"spec": {"minAvailable": size}}]
        launcher = role("main", 1, command=["mpirun", "hostname"])
        volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
        manifest = [
            mpi_job(launcher=launcher, worker=role("main", 1, pod={"volumes": volumes})),
            config_map(n=str(size)),
            *kept,
        ]
        return runner.start(kind=None, image=None, command=None, manifest=manifest, **params)

    return with_objects


def as_first_release(kube, ref):
    """Its jobs lack this annotation."""
    stage = Stage(kube, ref)
    kube.patch(stage.plural, ref.name, {"metadata": {"annotations": {"airflow-mpi/owns-no-data": None}}})
    return stage


def owned(kube):
    found = {plural: (kube.get(plural, name) or {}).get("metadata", {}) for plural, name in KEPT.items()}
    return [p for p, m in found.items() if "ownerReferences" in m or tracking.SHARED in m.get("labels", {})]


def test_a_later_run_updates_only_configuration(start, runner, kube):
    start()
    before = [kube.get(*each) for each in KEPT.items()]
    runner.attempt = Attempt(job_id=new_job_id())
    start(size=1)
    assert [kube.get(*each) for each in KEPT.items()] == before
    assert all(before)
    assert owned(kube) == []
    settings = kube.get("configmaps", "settings")
    assert (settings["data"], len(settings["metadata"]["ownerReferences"])) == ({"n": "1"}, 2)


@pytest.mark.parametrize("backend", ["native", "kubeflow"])
def test_a_job_of_the_first_release_is_halted_in_place_of_its_deletion(start, kube, cli, backend):
    stage = as_first_release(kube, start(backend=backend))
    refused = cli("delete", stage.ref.name)
    assert refused.code == 3
    assert "`airflow-mpi ls -n" in refused.log
    assert "0.2.0" in refused.log
    assert "deletionTimestamp" not in stage.root["metadata"]
    spec = stage.root["spec"]
    assert spec.get("activeDeadlineSeconds") == 1 or spec["runPolicy"]["suspend"]


def test_it_succeeds_and_gets_no_time_to_live(start, runner, kube, cli):
    stage = as_first_release(kube, start()).run()
    watching = runner.supervise(stage.ref, get_logs=False)
    stage.finish()
    assert runner.finalize(watching.result()).state == "Succeeded"
    assert cli("gc", "--older-than", "0").code == 3
    assert "ttlSecondsAfterFinished" not in stage.root["spec"]


def test_the_next_run_leaves_it_though_it_has_expired(start, runner, kube):
    task = TaskKey(dag_id="nightly", task_id="train", run_id="1")
    runner.attempt = Attempt(job_id=new_job_id(), task=task)
    old = as_first_release(kube, start(backend="kubeflow")).ref
    kube.patch("mpijobs", old.name, {"metadata": {"labels": {tracking.EXPIRES: "1"}}})
    runner.attempt = Attempt(job_id=new_job_id(), task=task)
    new = runner.start(backend="kubeflow")
    assert set(kube.names("mpijobs")) == {old.name, new.name}


def test_reading_it_changes_nothing(start, kube, cli, proxy):
    stage = as_first_release(kube, start())
    proxy.requests.clear()
    assert [cli("ls").code, cli("why", stage.ref.name).code] == [0, 0]
    assert proxy.seen(method="PATCH") == []
