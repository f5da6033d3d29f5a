"""Faults in jobs with ``checkpoints``: incomplete saves, progress, and volumes that are not shared."""

import pytest

from tests.support.kube import wait_for
from tests.support.matrix import usually
from tests.support.training import training
from tests.support.volumes import claim

# In run 0 it leaves half a save, and in run 1 it saves on SIGTERM. Run 2 ends.
SAVES_WHEN_STOPPED = """
import json, os, pathlib, signal, sys
run = int(os.environ["AIRFLOW_MPI_RESTART"])
rank = os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"]
folder = pathlib.Path("/checkpoints")
def stop(*_):
    if run == 1 and rank == "0":
        (folder / "step.json").write_text("1")
    sys.exit(143)
signal.signal(signal.SIGTERM, stop)
if run == 2:
    print("::result::" + json.dumps(sorted(os.listdir(folder))))
    sys.exit()
if run == 0 and rank == "0":
    (folder / "checkpoint-5").mkdir()
    (folder / "checkpoint-5/training_args.bin").write_bytes(b"PK")
(folder / "train.log").write_text(f"run {run}")
print(f"run {run} rank {rank} waits", flush=True)
signal.pause()
"""
PROGRAM = {"files": {"/train.py": {"text": SAVES_WHEN_STOPPED}}, "command": ["python3", "/train.py"]}
PYTORCH = {"kind": "pytorch", "independent_ranks": True}
JOBS = {
    "a worker": ({"workers": 2}, "worker"),
    "the lead": (PYTORCH | {"workers": 2}, "master"),
    "the only pod": (PYTORCH | {"workers": 1}, "master"),
}


def one_of(kube, role):
    """A pod that is not about to leave."""
    staying = (pod for pod in kube.pods(role) if "deletionTimestamp" not in pod["metadata"])
    return next(pod for pod in staying if pod["status"]["phase"] in ("Pending", "Running"))


def evict_one(kube, role):
    kube.evict(one_of(kube, role)["metadata"]["name"])


@pytest.mark.parametrize("evicted", usually(["a worker"], JOBS))
def test_only_a_whole_new_checkpoint_spares_the_budget(runner, kube, tmp_path, evicted):
    params, role = JOBS[evicted]
    with claim(kube, "models", tmp_path) as volume:
        running = runner.run(**PROGRAM, **params, checkpoints={"pvc": "models"})
        for run in (0, 1):
            for rank in range(params["workers"]):
                running.wait_for(f"run {run} rank {rank} waits")
            evict_one(kube, role)
        outcome = running.result()

    assert (outcome.state, outcome.result) == ("Succeeded", ["step.json", "train.log"])
    assert running.log.index("restart 1 of 3 follows") < running.log.index("an uncounted restart follows")
    assert (outcome.restarts, outcome.uncounted_restarts) == (2, 1)
    assert "the save checkpoint-5 was cut short" in running.log
    assert len(list(volume.glob("**/incomplete/1/checkpoint-5/training_args.bin"))) == 1


# In its first run, rank 0 stays within its second save, with half of the optimizer's state written.
TRAINER = """
import json, os, signal, torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint
class SlowState:
    def __reduce__(self):
        print("rank 0 is saving", flush=True)
        signal.pause()
class Slow(Trainer):
    def _save_optimizer_and_scheduler(self, folder):
        if self.args.should_save and self.state.global_step == 4 and os.environ["AIRFLOW_MPI_RESTART"] == "0":
            torch.save(SlowState(), f"{folder}/optimizer.pt")
        super()._save_optimizer_and_scheduler(folder)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(0, 50, (32, 8))]
model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=1, n_head=1))
options = TrainingArguments("/checkpoints", max_steps=6, save_steps=2, per_device_train_batch_size=2)
last = get_last_checkpoint("/checkpoints")
steps = Slow(model, options, train_dataset=rows).train(resume_from_checkpoint=last).global_step
print("::result::" + json.dumps([last, steps]))
"""


@pytest.mark.matrix
def test_the_trainer_resumes_after_a_worker_is_deleted_while_rank_0_saves(runner, kube, tmp_path):
    with claim(kube, "models", tmp_path) as volume:
        running = runner.run(**training(TRAINER, slots_per_worker=1, checkpoints={"pvc": "models"}))
        running.wait_for("rank 0 is saving")
        wait_for(lambda: list(volume.glob("**/runs-trainer")), "the probe to have seen the Trainer")
        kube.delete("pods", one_of(kube, "worker")["metadata"]["name"])
        outcome = running.result()

    assert (outcome.state, outcome.result) == ("Succeeded", ["/checkpoints/checkpoint-2", 6])
    assert (outcome.restarts, outcome.uncounted_restarts) == (1, 1)
    assert "the save checkpoint-4 was cut short (it lacks trainer_state.json)" in running.log
    assert [path.name for path in volume.glob("**/incomplete/1/*")] == ["checkpoint-4"]


def node_local(kube):
    """Each node of the sandbox has its own /var/lib."""
    return {"host_path": f"/var/lib/{kube.namespace}"}


def test_pods_that_do_not_share_the_volume_start_no_rank(run_job, kube, nodes):
    apart = {"labelSelector": {"matchLabels": {"test": "apart"}}, "topologyKey": "kubernetes.io/hostname"}
    worker = nodes.anywhere
    worker["affinity"]["podAntiAffinity"] = {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}
    job = {"workers": 2, "worker": worker, "labels": {"test": "apart"}, "command": "echo trains"}

    run = run_job(job | {"checkpoints": node_local(kube)})

    failure = run.value["failure"]
    assert (failure["cause"], "] trains" in run.log) == ("cluster", False), run
    for words in (f"do not share host path /var/lib/{kube.namespace}", *nodes.names, "ReadWriteMany"):
        assert words in failure["summary"]


@pytest.mark.matrix
def test_a_successor_on_a_node_without_the_checkpoints_fails_the_job(runner, kube, nodes, cluster):
    running = runner.run(**PROGRAM, workers=1, worker=nodes.anywhere, checkpoints=node_local(kube))
    running.wait_for("run 0 rank 0 waits")
    node = one_of(kube, "worker")["spec"]["nodeName"]
    cluster.patch("nodes", node, {"spec": {"unschedulable": True}})
    try:
        evict_one(kube, "worker")
        outcome = running.result()
    finally:
        cluster.patch("nodes", node, {"spec": {"unschedulable": False}})

    assert (outcome.cause, outcome.restarts) == ("cluster", 0)
    assert f"on node {node} wrote there is missing" in outcome.reason


@pytest.mark.matrix
def test_a_claim_for_one_pod_ends_the_job(run_job, kube, tmp_path):
    storage = {"accessModes": ["ReadWriteOncePod"], "storageClassName": ""}
    size = {"storage": "1Mi"}
    disk = {"hostPath": {"path": str(tmp_path)}, "capacity": size}
    kube.add("PersistentVolume", kube.namespace, spec=storage | disk)
    try:
        wish = {"resources": {"requests": size}, "volumeName": kube.namespace}
        kube.add("PersistentVolumeClaim", "models", spec=storage | wish)
        run = run_job({"workers": 2, "command": "true", "checkpoints": {"pvc": "models"}})
    finally:
        kube.delete("persistentvolumes", kube.namespace)

    assert "claim models is ReadWriteOncePod" in run.value["failure"]["summary"], run
