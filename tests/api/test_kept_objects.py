"""What may hold data is never owned or updated. tests/pods/test_manifests.py has the garbage collector."""

import pytest

from airflow_mpi_provider.state import tracking
from airflow_mpi_provider.state.tracking import Attempt, TaskKey, new_job_id
from tests.support import rbac
from tests.support.kube import wait_for
from tests.support.manifests import config_map, mpi_job, role
from tests.support.stage import Stage

KEPT = {"persistentvolumeclaims": "data", "poddisruptionbudgets": "unknown"}


@pytest.fixture(autouse=True)
def log(proxy):
    return proxy.script_log()


@pytest.fixture
def start(runner):
    def with_objects(size=2, kinds=2, **params):
        spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": f"{size}Gi"}}}
        claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}}
        budget = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "unknown"}}
        kept = [claim | {"spec": spec}, budget | {"spec": {"minAvailable": size}}][:kinds]
        launcher = role("main", 1, command=["mpirun", "hostname"])
        volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
        manifest = [
            mpi_job(launcher=launcher, worker=role("main", 1, pod={"volumes": volumes})),
            config_map(n=str(size)),
            *kept,
        ]
        return runner.start(kind=None, image=None, command=None, manifest=manifest, **params)

    return with_objects


def as_first_release(kube, ref, plurals=KEPT):
    """Make the job and its objects what release c4185fe leaves."""
    stage = Stage(kube, ref)
    owner = {"apiVersion": ref.api_version, "kind": stage.root["kind"], "name": ref.name, "uid": ref.uid}
    for plural in plurals:
        kube.patch(
            plural,
            KEPT[plural],
            {"metadata": {"labels": {tracking.SHARED: "true"}, "ownerReferences": [owner]}},
        )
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


@pytest.mark.parametrize("way", ["adoption", "gc", "delete", "next run"])
def test_an_old_job_loses_its_data_and_keeps_its_configuration(start, runner, kube, cli, way):
    task = TaskKey(dag_id="nightly", task_id="train", run_id="1")
    runner.attempt = Attempt(job_id=new_job_id(), task=task)
    ref = start(backend="kubeflow")
    as_first_release(kube, ref)
    if way == "adoption":
        assert start(backend="kubeflow") == ref
    elif way == "next run":
        kube.patch("mpijobs", ref.name, {"metadata": {"labels": {tracking.EXPIRES: "1"}}})
        runner.attempt = Attempt(job_id=new_job_id(), task=task)
        assert [runner.start(backend="kubeflow").name] == kube.names("mpijobs")
    else:
        assert cli(*(["gc"] if way == "gc" else ["delete", ref.name])).code == 0
    assert owned(kube) == []
    assert kube.get("configmaps", "settings")["metadata"]["ownerReferences"]


def test_waiting_for_an_old_job_releases_its_claim_under_the_old_roles(start, runner, kube, tmp_path):
    ref = start(kinds=1)
    as_first_release(kube, ref, ["persistentvolumeclaims"]).run()
    token = rbac.grant(kube, ["native"])
    rule = {"apiGroups": [""], "resources": ["persistentvolumeclaims"], "verbs": ["create", "get", "patch"]}
    rules = [rule, *kube.get("roles", "airflow-mpi-native")["rules"]]
    kube.patch("roles", "airflow-mpi-native", {"rules": rules})
    wait_for(lambda: len(rbac._namespaced_rules(kube, token)) == len(rules))
    runner.kubeconfig = kube.write_kubeconfig(tmp_path / "limited", token)
    runner.supervise(ref, get_logs=False)
    wait_for(lambda: not owned(kube), "the claim to be released")


def test_waiting_for_a_new_job_asks_nothing_about_claims(start, runner, kube, proxy):
    stage = Stage(kube, start()).run()
    proxy.requests.clear()
    watching = runner.supervise(stage.ref, get_logs=False).wait_for("Running")
    stage.finish()
    runner.finalize(watching.result())
    assert proxy.seen(path="persistentvolumeclaims|selfsubject") == []


def test_a_job_whose_claim_cannot_be_released_is_not_deleted(start, kube, cli, proxy):
    stage = as_first_release(kube, start())
    proxy.answer(422, method="PATCH", path="persistentvolumeclaims")
    assert cli("delete", stage.ref.name).code == 3
    assert stage.root
