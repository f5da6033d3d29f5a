"""Unchanged PyTorch programs, whose ranks must be seen to have trained together."""

import json

import pytest

from tests.support.manifests import pytorch_job
from tests.support.training import (
    ACCELERATE,
    DDP,
    EXTRA_IMAGE,
    IMAGE,
    JAX,
    LIGHTNING,
    REPORT,
    TRAINER,
    assert_trained_together,
    training,
)

pytestmark = pytest.mark.kind("pytorch")


def test_plain_ddp(run_job, backend):
    assert_trained_together(run_job(training(DDP), backend))


@pytest.mark.matrix
@pytest.mark.parametrize("options", ["", "--rdzv-backend c10d"])
def test_a_torchrun_line(run_job, options):
    assert_trained_together(run_job(training(DDP, f"torchrun {options} /train.py")))


@pytest.mark.matrix
def test_hugging_faces_trainer(run_job):
    assert_trained_together(run_job(training(TRAINER)))


@pytest.mark.matrix
@pytest.mark.parametrize("program", [ACCELERATE, LIGHTNING, JAX], ids=["accelerate", "lightning", "jax"])
def test_other_libraries(run_job, extra_images, program):
    assert_trained_together(run_job(training(program, image=EXTRA_IMAGE)))


@pytest.mark.parametrize(
    ("launcher", "variables", "words"),
    [
        ("python", {"FAULT": "time.sleep(600)", "TIMEOUT": 8}, "hangs at /train.py"),
        pytest.param("python", {"FAULT": "{}['label']"}, "KeyError: 'label'", marks=pytest.mark.matrix),
        pytest.param("torchrun", {"FAULT": "{}['label']"}, "KeyError: 'label'", marks=pytest.mark.matrix),
        pytest.param("torchrun", {"FAULT": "os.kill(os.getpid(), 9)"}, "signal 9", marks=pytest.mark.matrix),
    ],
)
def test_the_report_names_the_first_rank_to_fail_and_no_victim(run_job, launcher, variables, words):
    run = run_job(training(DDP, [launcher, "/train.py"], slots_per_worker=1, env_vars=variables))

    failure = run.value["failure"]
    assert (failure["cause"], failure["rank"]) == ("program", 1)
    assert words in failure["summary"].replace("<string>", "/train.py") and "-worker-0" in failure["pod"]


def test_a_job_succeeds_only_when_every_rank_has(run_job):
    job = {"kind": "pytorch", "workers": 2, "command": "[ $RANK = 0 ] || { sleep 3; exit 5; }"}

    assert "Rank 1 " in run_job(job).value["failure"]["summary"]


def stay(backend):
    """Seconds for a master to stay: the controller's workers wait for its name, which a DNS cache may
    deny."""
    return 40 if backend == "kubeflow" else 3


TORCHRUN = ["torchrun", "--no-python", "python", "-c", REPORT + DDP]


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("roles", "fields"),
    [
        ({"Master": 1, "Worker": 1}, {}),
        ({"Worker": 2}, {"elasticPolicy": {"minReplicas": 2, "maxReplicas": 2}}),
    ],
    ids=["static", "elastic"],
)
def test_a_pytorch_job_trains(run_job, backend, roles, fields):
    assert_trained_together(
        run_job(pytorch_job(TORCHRUN, roles, IMAGE, nprocPerNode="1", **fields), backend), 2, tag=False
    )


@pytest.mark.matrix
def test_a_worker_that_fails_after_its_master_has_succeeded_fails_a_manifest(run_job, backend):
    job = pytorch_job(
        ["sh", "-c", f"sleep {stay(backend)}; [ $RANK = 0 ] && exit; sleep 5; exit 3"],
        {"Master": 1, "Worker": 1},
    )
    for each in job["spec"]["pytorchReplicaSpecs"].values():
        each["restartPolicy"] = "Never"

    assert "exit code 3" in run_job(job, backend).value["failure"]["summary"]


@pytest.fixture
def train_job(kube):
    """A TrainJob for a runtime in the test's namespace, whenever Kubeflow Trainer is in the sandbox."""
    if not kube.serves("trainjobs"):
        pytest.skip("Kubeflow Trainer does not run in the sandbox.")
    pods = {"spec": {"restartPolicy": "Never", "containers": [{"name": "node", "image": IMAGE}]}}
    labels = {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}
    node = {
        "name": "node",
        "template": {"metadata": {"labels": labels}, "spec": {"backoffLimit": 0, "template": pods}},
    }
    spec = {"mlPolicy": {"numNodes": 1, "torch": {}}, "template": {"spec": {"replicatedJobs": [node]}}}
    kube.add("TrainingRuntime", "torch", spec=spec)
    trainer = {"numNodes": 2, "numProcPerNode": 1, "command": TORCHRUN}
    spec = {"runtimeRef": {"name": "torch", "kind": "TrainingRuntime"}, "trainer": trainer}
    return {
        "apiVersion": "trainer.kubeflow.org/v1alpha1",
        "kind": "TrainJob",
        "metadata": {"name": "old"},
        "spec": spec,
    }


def test_a_train_job_trains_and_is_cleaned(run_job, kube, train_job):
    assert_trained_together(run_job(train_job, "auto"), 2, tag=False)
    assert kube.pods() == []


def test_a_train_jobs_failure_is_traced_to_its_rank(run_job, kube, train_job):
    train_job["spec"]["trainer"]["env"] = [{"name": "FAULT", "value": "{}['label']"}]

    failure = run_job(train_job, "auto").value["failure"]

    assert failure["rank"] == 1 and "KeyError: 'label'" in failure["summary"], json.dumps(failure)
    assert kube.pods() == []
