"""Unchanged PyTorch programs, whose ranks must be seen to have trained together."""

import json
import re

import pytest

from tests.support.manifests import pytorch_job

IMAGE = "airflow-mpi-torch:dev"
pytestmark = pytest.mark.kind("pytorch")

# Each program ends by calling this. Ranks start from different weights, or see different data, or both.
REPORT = """
def report(rank, weights, data):
    print(f"trained rank={rank} weights={float(weights):.8f} data={float(data):.4f}")
"""
DDP = """
import datetime, os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
group = dist.new_group(timeout=datetime.timedelta(seconds=int(os.environ.get("TIMEOUT", 600))))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
rows = torch.randn(32, 4)
for step, batch in enumerate(torch.utils.data.DataLoader(rows, 8, num_workers=1)):
    if rank == dist.get_world_size() - 1 and step == 2:
        exec(os.environ.get("FAULT", ""))
    if "TIMEOUT" in os.environ and step == 2:
        dist.barrier(group)
    model(batch).square().mean().backward()
    with torch.no_grad():
        for each in model.parameters():
            each -= 0.1 * each.grad
report(rank, sum(each.sum() for each in model.parameters()), rows.sum())
dist.barrier()
dist.destroy_process_group()
"""
TRAINER = """
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
torch.manual_seed(0)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(0, 50, (32, 8))]
model, seen = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=1, n_head=1)), []
model.register_forward_pre_hook(lambda _, __, given: seen.append(given["input_ids"].sum()), with_kwargs=True)
options = TrainingArguments("/tmp/out", max_steps=2, per_device_train_batch_size=2, learning_rate=0.1)
Trainer(model, options, train_dataset=rows).train()
report(options.process_index, sum(each.sum() for each in model.parameters()), sum(seen))
"""
ACCELERATE = """
import torch
from accelerate import Accelerator
accelerator = Accelerator()
torch.manual_seed(0)
model, loader = torch.nn.Linear(4, 1), torch.utils.data.DataLoader(torch.randn(32, 4), 4)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
for batch in loader:
    accelerator.backward(model(batch).square().mean())
    optimizer.step()
report(accelerator.process_index, sum(each.sum() for each in model.parameters()), batch.sum())
"""
LIGHTNING = """
import lightning, torch
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, batch):
        self.seen = batch.sum()
        return self.layer(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
torch.manual_seed(0)
model = Model()
trainer = lightning.Trainer(max_epochs=1, devices=2, num_nodes=2, strategy="ddp", logger=False)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(32, 4), 4))
report(trainer.global_rank, sum(each.sum() for each in model.parameters()), model.seen)
"""
JAX = """
import os, jax, jax.numpy as jnp
count, own = (int(os.environ[name]) for name in ("JAX_NUM_PROCESSES", "JAX_PROCESS_ID"))
jax.distributed.initialize(num_processes=count, process_id=own)
rows = jax.random.normal(jax.random.key(jax.process_index()), (1, 8, 4))
def step(weights, rows):
    return weights - 0.1 * jax.lax.pmean(jax.grad(lambda w: jnp.square(rows @ w).mean())(weights), "ranks")
report(jax.process_index(), jax.pmap(step, "ranks")(jnp.ones((1, 4)), rows).sum(), rows.sum())
"""


def training(program, command=("python", "/train.py"), **params):
    files = {"/train.py": {"text": REPORT + program}}
    return {
        "kind": "pytorch",
        "image": IMAGE,
        "files": files,
        "command": command,
        "workers": 2,
        "slots_per_worker": 2,
    } | params


def assert_trained_together(run, count=4, tag=True):
    assert run.code == 0, run
    found = re.findall(r"^(.*)trained rank=(\d) weights=(\S+) data=(\S+)$", run.log, re.MULTILINE)
    tags, ranks, weights, data = zip(*found, strict=True)
    assert sorted(map(int, ranks)) == list(range(count))
    assert (len(set(weights)), len(set(data))) == (1, count)
    assert not tag or tags == tuple(f"[rank {rank}] " for rank in ranks)


def test_plain_ddp(run_job, backend):
    assert_trained_together(run_job(training(DDP), backend))


@pytest.mark.parametrize("options", ["", pytest.param("--rdzv-backend c10d", marks=pytest.mark.matrix)])
def test_a_torchrun_line(run_job, options):
    assert_trained_together(run_job(training(DDP, f"torchrun {options} /train.py")))


def test_hugging_faces_trainer(run_job):
    assert_trained_together(run_job(training(TRAINER)))


@pytest.mark.matrix
@pytest.mark.parametrize("program", [ACCELERATE, LIGHTNING, JAX], ids=["accelerate", "lightning", "jax"])
def test_other_libraries(run_job, extra_images, program):
    assert_trained_together(run_job(training(program, image="airflow-mpi-torch-extra:dev")))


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
