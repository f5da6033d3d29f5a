"""What a PyTorch job's parameters mean, and the command lines with which its pods would train apart."""

import pytest

from airflow_mpi_provider.job.spec.summary import describe
from tests.unit.test_spec import job, problems


def test_the_master_is_one_of_the_workers():
    spec = job("pytorch", workers=3, resources_per_worker={"gpu": 8}, worker={"env_vars": {"A": "1"}})

    shape = [(group.role, group.replicas, group.slots, list(group.env_vars)) for group in spec.groups()]
    assert shape == [("master", 1, 8, ["A"]), ("worker", 2, 8, ["A"])]
    assert describe(spec).startswith("Size: 3 pods (1 master, 2 workers), 24 slots.")
    assert [(group.role, group.slots) for group in job("pytorch").groups()] == [("master", 1)]


@pytest.mark.parametrize(
    "command",
    [
        ["torchrun", "train.py"],
        ["/opt/conda/bin/torchrun", "--nnodes", "2", "--nproc_per_node=gpu", "train.py", "--standalone"],
        ["python3", "-u", "-m", "torch.distributed.run", "--nnodes=1:4", "-m", "train", "--nnodes=1"],
        ["bash", "-ec", "pip install x && cd code && A=1 exec torchrun --node_rank $NODE_RANK train.py"],
        "uv run torchrun --nnodes=$PET_NNODES train.py",
        "timeout 1h python -m torch.distributed.launch train.py",
    ],
)
def test_a_torchrun_line_is_recognised(command):
    assert job("pytorch", workers=2, command=command).torchrun is not None


@pytest.mark.parametrize(
    "command",
    [
        ["python", "train.py", "--launcher", "torchrun"],
        ["python", "-m", "train", "--deepspeed", "ds.json", "--strategy", "deepspeed"],
        ["litgpt", "finetune", "--strategy", "deepspeed"],
        "echo torchrun; which torchrun; python train.py",
        "python -m pip install deepspeed && uv pip install deepspeed && ./train.sh torchrun",
        ["python"],
    ],
)
def test_a_launcher_that_is_only_named_is_not_taken_for_the_program(command):
    assert job("pytorch", workers=2, command=command).torchrun is None


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("torchrun --standalone --nproc-per-node 2 train.py", "--standalone"),
        ("torchrun --nnodes 1 train.py", "--nnodes=1"),
        ("torchrun --nproc_per_node 2 --nnodes=3 train.py", "--nnodes=3"),
        ("torchrun --nnodes=2 --node_rank=0 train.py", "--node-rank=0"),
        ("torchrun --rdzv-backend c10d --rdzv_endpoint=localhost:0 train.py", "localhost:0"),
        ("accelerate launch train.py", "start accelerate launch"),
        ("cd code && deepspeed --num_gpus 8 train.py", "start deepspeed"),
        (["mpirun", "python", "train.py"], "start mpirun"),
    ],
)
def test_a_line_with_which_the_pods_would_not_train_together_is_refused(command, named):
    assert named in problems("pytorch", workers=2, command=command)["command"]


def test_one_pod_may_stand_alone():
    assert job("pytorch", command="torchrun --standalone --nnodes=1 train.py").torchrun


def test_the_command_is_the_jobs():
    assert list(problems("pytorch", command=None, worker={"command": ["x"]})) == ["command", "worker.command"]
