"""`checkpoints` as a parameter: what counts as the same training, what is refused, and what is rendered."""

from copy import deepcopy
from pathlib import Path

import pytest

from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.job.spec.checkpoints import Checkpoints
from airflow_mpi_provider.job.spec.training import training_digest
from airflow_mpi_provider.job.stored.tracking import Attempt, Folder, TaskKey
from airflow_mpi_provider.kubernetes.renderer import Target, render
from airflow_mpi_provider.runner.parsing.parse import parse_job, parse_task

JOB = {"image": "a", "command": "python train.py", "checkpoints": {"pvc": "models"}}
KINDS = ("pytorch", "mpi", "mxnet")
_REPLICAS = {"template": {"spec": {"containers": [{"name": "pytorch", "image": "a", "command": ["train"]}]}}}
MANIFEST = {
    "apiVersion": "kubeflow.org/v1",
    "kind": "PyTorchJob",
    "metadata": {"name": "a"},
    "spec": {"pytorchReplicaSpecs": {"Master": deepcopy(_REPLICAS), "Worker": deepcopy(_REPLICAS)}},
}


def training(kind, folder=Path(), **changes):
    return training_digest(parse_job(kind, JOB | changes, folder))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "change",
    [
        {"image": "b"},
        {"command": "python other.py"},
        {"args": ["--lr", "0.2"]},
        {"env_vars": {"LR": "0.2"}},
        {"worker": {"env_vars": {"LR": "0.2"}}},
        {"pod": {"env_from": [{"configMapRef": {"name": "rates"}}]}},
        {"files": {"/config.yaml": {"text": "lr: 0.2"}}},
        {"code": {"git": "https://git.example/a", "ref": "v2"}},
        {"setup": "export LR=0.2"},
        {"requirements": ["torch==2.0"]},
    ],
    ids=str,
)
def test_what_a_program_is_given_makes_another_training(kind, change):
    assert training(kind, **change) != training(kind)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "change",
    [
        {"workers": 4},
        {"resources_per_worker": {"gpu": 8, "memory": "1Gi"}},
        {"pod": {"node_selector": {"pool": "a100"}, "tolerations": "all", "shm_size": "1Gi"}},
        {"worker": {"priority_class_name": "high"}},
        {"scheduling": {"kueue": "team"}, "labels": {"a": "b"}, "name": "other"},
        {"time_limits": {"run": "9h"}, "max_restarts": 9, "metric_limits": {"loss": {"max": 9}}},
        {"checkpoints": {"pvc": "models", "resume": "always"}},
    ],
    ids=str,
)
def test_resources_placement_and_size_do_not(kind, change):
    assert training(kind, **change) == training(kind)


def test_a_training_follows_the_content_of_its_code_and_files_and_not_their_place(tmp_path):
    def of(name, code, file):
        (tmp_path / name).mkdir()
        (tmp_path / name / "train.py").write_text(code)
        (tmp_path / f"{name}.yaml").write_text(file)
        return training("pytorch", tmp_path, code={"path": name}, files={"/c": {"path": f"{name}.yaml"}})

    assert of("a", "1", "1") == of("b", "1", "1")
    assert len({of("c", "1", "1"), of("d", "2", "1"), of("e", "1", "2")}) == 3


def test_a_manifests_training_is_in_its_containers():
    def of(**fields):
        manifest = deepcopy(MANIFEST)
        manifest["spec"]["pytorchReplicaSpecs"]["Worker"]["replicas"] = fields.pop("replicas", 1)
        manifest["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"]["containers"][0].update(fields)
        return training_digest(parse_job(None, {"manifest": manifest}, Path()))

    assert of() == of(replicas=3) == of(resources={"limits": {"cpu": "2"}})
    assert len({of(), of(image="b"), of(args=["1"]), of(env=[{"name": "LR", "value": "1"}])}) == 4


def test_the_stored_digest_of_a_training_stays_the_same_in_later_releases():
    given = {"args": ["--lr", "0.1"], "env_vars": {"A": "b"}, "files": {"/c": {"text": "d"}}}

    assert training("pytorch", **given) == "a757b2f849eb2adeef864f6271935f27"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"checkpoints": {}}, "exactly one of pvc, host_path"),
        ({"checkpoints": {"secret": "a"}}, "unknown key"),
        ({"checkpoints": {"pvc": "a", "sub_path": "../b"}}, "a relative path"),
        ({"checkpoints": {"pvc": "a", "resume": "never"}}, "one of unchanged, always"),
        ({"mounts": {"/checkpoints/": {"pvc": "a"}}}, "it gives pods /checkpoints"),
        (
            {"pod": {"volume_mounts": [{"name": "a", "mountPath": "/checkpoints"}]}},
            "it gives pods /checkpoints",
        ),
        (
            {"checkpoints": {"pvc": "a", "previous": True}, "files": {"/previous/a": {"text": ""}}},
            "read-only",
        ),
        ({"checkpoints": {"pvc": "a", "previous": True}, "wait": False}, "needs wait=True"),
    ],
)
def test_what_cannot_work_is_refused(change, cause):
    with pytest.raises(InvalidJobError, match=cause):
        parse_task("pytorch", JOB | change, Path())


@pytest.mark.parametrize("text", ["..", "../../etc", "a/b", "$(HOME)", "-rf", "\u8a13\u7df4", "x" * 250, "."])
def test_ids_stay_names_of_folders(text):
    task = TaskKey(dag_id=text, task_id=text, run_id=text)

    names = Checkpoints(pvc="a", sub_path="team/").new_folder(task, "f" * 32).sub_path.split("/")

    assert (names[0], len(names)) == ("team", 5)
    assert all(name[0] not in ".-" and len(name) < 255 and "$" not in name for name in names)


def _pod_specs(plan):
    return [each["spec"]["template"]["spec"] for each in plan.manifests if each["kind"] == "Job"]


@pytest.mark.parametrize("job", [JOB | {"kind": "pytorch", "workers": 2}, {"manifest": MANIFEST}])
def test_previous_is_read_only_and_a_claim_is_listed_once(job):
    given = {"checkpoints": {"pvc": "models", "previous": True}, "mounts": {"/base": {"pvc": "models"}}}
    attempt = Attempt(job_id="a" * 32, previous=Folder(pvc="models", sub_path="old"))

    plan = render(parse_job(None, job | given, Path()), attempt, Target("native", "default"))

    assert len(_pod_specs(plan)) == 2
    for pod in _pod_specs(plan):
        (volume,) = (each["name"] for each in pod["volumes"] if "persistentVolumeClaim" in each)
        mounts = {each.pop("mountPath"): each for each in pod["containers"][0]["volumeMounts"]}
        assert mounts["/previous"] == {"name": volume, "subPath": "old", "readOnly": True}
        assert mounts["/checkpoints"] == {"name": volume, "subPath": plan.record.checkpoints.sub_path}
