"""Launch lines as their authors wrote them, with the real torchrun, Accelerate and DeepSpeed on CPUs."""

import pytest

from tests.support.manifests import pytorch_job
from tests.support.training import (
    ACCELERATE,
    DDP,
    EXTRA_IMAGE,
    IMAGE,
    REPORT,
    assert_trained_together,
    training,
)

pytestmark = pytest.mark.kind("pytorch")
matrix = pytest.mark.matrix

OPTIONS = (
    "--nnodes $NNODES --node_rank $NODE_RANK --nproc_per_node $NPROC_PER_NODE "
    "--master_addr $MASTER_ADDR --master_port $MASTER_PORT"
)
FSDP_CONFIG = """
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: SIZE_BASED_WRAP
  fsdp_min_num_params: 12345
mixed_precision: bf16
machine_rank: 0
num_machines: 1
num_processes: 8
same_network: true
use_cpu: false
"""
CPU_CONFIG = "distributed_type: MULTI_CPU\nuse_cpu: true\nnum_processes: 2\n"
SETTINGS = """
import os
fsdp = map(os.environ.get, ("ACCELERATE_USE_FSDP", "FSDP_MIN_NUM_PARAMS"))
print("settings", accelerator.mixed_precision, *fsdp)
"""
DEEPSPEED = """
import argparse, os, deepspeed, torch
parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, required=True)
parser.add_argument("--rate", type=float, required=True)
options = parser.parse_args()
# On a CPU, DeepSpeed would compile this extension, and the image has no compiler.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
torch.manual_seed(int(os.environ["RANK"]))
model, rows = torch.nn.Linear(4, 1), torch.randn(32, 4)
config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": 1}}
optimizer = torch.optim.AdamW(model.parameters(), options.rate)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config, dist_init_required=True)
for batch in rows.split(8):
    engine.backward(engine(batch).square().mean())
    engine.step()
report(engine.global_rank, sum(each.sum() for each in model.parameters()), rows.sum())
"""
STARTS_TORCHRUN = """
import os, subprocess
count = os.environ.get("NPROC_PER_NODE", "2")
subprocess.run(["torchrun", "--nproc_per_node", count, "/train.py"], check=True)
"""


def scripted(program, script, files=(), **params):
    job = training(program, ["bash", "/run.sh"], **params)
    job["files"] |= {"/run.sh": {"text": script}} | {
        path: {"text": text} for path, text in dict(files).items()
    }
    return job


def manifest_with(script, program, image=IMAGE, **files):
    job = pytorch_job(["bash", "/app/run.sh"], {"Master": 1, "Worker": 1}, image, nprocPerNode="2")
    for role in job["spec"]["pytorchReplicaSpecs"].values():
        pod = role["template"]["spec"]
        pod["volumes"] = [{"name": "app", "configMap": {"name": "app"}}]
        pod["containers"][0]["volumeMounts"] = [{"name": "app", "mountPath": "/app"}]
    data = {"run.sh": script, "train.py": REPORT + program, **files}
    config_map = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "app"}, "data": data}
    return {"apiVersion": "v1", "kind": "List", "items": [config_map, job]}


@pytest.mark.parametrize(
    "script",
    [
        f'set -eu\nexport PYTHONPATH=/\nOPTIONS=({OPTIONS})\ntorchrun "${{OPTIONS[@]}}" /train.py\n',
        pytest.param("torchrun /train.py", marks=matrix),
        pytest.param(
            "echo pass >/first.py\ntorchrun --nnodes 1 --nproc_per_node 1 /first.py\ntorchrun /train.py",
            marks=matrix,
        ),
    ],
    ids=["with the variables", "bare", "after a step on one node"],
)
def test_a_script_that_calls_torchrun(run_job, backend, script):
    run = run_job(scripted(DDP, script), backend)

    assert_trained_together(run)
    assert "4 ranks have joined one process group" in run.log
    assert "Starting it again" not in run.log


@matrix
def test_a_scripts_own_log_gets_the_ranks_output(run_job):
    run = run_job(
        scripted(DDP, "torchrun /train.py | tee /tmp/log\necho lines $(grep -o trained /tmp/log | wc -l)")
    )

    assert run.code == 0 and run.log.count("lines 2") == 2


@matrix
@pytest.mark.parametrize("launch", ["auto", "per_pod"])
def test_a_command_that_starts_torchrun_itself(run_job, launch):
    job = training(DDP, ["python", "/cli.py"], launch=launch)
    job["files"]["/cli.py"] = {"text": STARTS_TORCHRUN}

    run = run_job(job)

    assert_trained_together(run)
    assert ("Starting it again" in run.log, run.value["restarts"]) == (launch == "auto", 0)


@pytest.mark.matrix
def test_accelerate_keeps_its_configurations_settings(run_job):
    script = "accelerate launch --config_file /fsdp.yaml /train.py"

    run = run_job(scripted(ACCELERATE + SETTINGS, script, {"/fsdp.yaml": FSDP_CONFIG}))

    assert_trained_together(run)
    assert run.log.count("settings bf16 true 12345") == 4


@matrix
@pytest.mark.parametrize(
    ("script", "slots"),
    [
        ("accelerate launch /train.py", 1),
        ("PYTHONPATH=/ accelerate launch --num_processes 2 --cpu /train.py", 2),
        ("python -m accelerate.commands.launch --config_file /cpu.yaml /train.py", 2),
        (
            "/opt/conda/bin/accelerate launch --num_machines $NNODES --machine_rank $RANK /train.py",
            2,
        ),
    ],
)
def test_other_lines_of_accelerate(run_job, script, slots):
    run = run_job(scripted(ACCELERATE, script, {"/cpu.yaml": CPU_CONFIG}, slots_per_worker=slots))

    assert_trained_together(run, 2 * slots)


@matrix
@pytest.mark.parametrize(
    "line",
    [
        "deepspeed /train.py --rate 0.1",
        "cd / && deepspeed --num_gpus=2 --master_port 29555 --module train --rate 0.1",
        "deepspeed --include localhost:0,1 /train.py --rate 0.1",
    ],
)
def test_deepspeed(run_job, extra_images, line):
    assert_trained_together(run_job(training(DEEPSPEED, line, image=EXTRA_IMAGE)))


@matrix
@pytest.mark.parametrize(
    ("script", "program"),
    [
        (f"torchrun {OPTIONS} /app/train.py", DDP),
        ("accelerate launch --config_file /app/fsdp.yaml /app/train.py", ACCELERATE),
        ("deepspeed /app/train.py --rate 0.1", DEEPSPEED),
    ],
    ids=["torchrun", "accelerate", "deepspeed"],
)
def test_a_manifests_script(run_job, extra_images, script, program):
    job = manifest_with(script, program, EXTRA_IMAGE, **{"fsdp.yaml": FSDP_CONFIG})

    assert_trained_together(run_job(job), tag=False)


SAVES = """
import os, signal, sys, time, torch.distributed as dist
dist.init_process_group("gloo")
rank, restart = dist.get_rank(), int(os.environ["AIRFLOW_MPI_RESTART"])
def save(*_):
    time.sleep(2)
    print(f"saved rank {rank}.\\n", end="", flush=True)
    os._exit(0)
signal.signal(signal.SIGTERM, save)
dist.barrier()
if restart == 0 and rank == 3:
    os._exit(75)
if restart == 0:
    time.sleep(600)
dist.barrier()
"""
LAUNCHERS = [
    "torchrun",
    pytest.param("accelerate launch", marks=matrix),
    pytest.param("deepspeed --no_local_rank", marks=matrix),
]


def below(launcher, program, request, **params):
    if launcher.startswith("deepspeed"):
        request.getfixturevalue("extra_images")
        params["image"] = EXTRA_IMAGE
    return scripted(program, f"{launcher} /train.py\necho the script has ended", **params)


@matrix
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_ranks_below_a_launcher_save_and_restart_in_place(run_job, request, launcher):
    run = run_job(below(launcher, SAVES, request, restart_on=[75]))

    assert (run.code, run.value["restarts"], run.log.count("Created job")) == (0, 1, 1)
    assert all(f"saved rank {rank}." in run.log for rank in range(3))


@matrix
@pytest.mark.parametrize("launcher", [*LAUNCHERS, "torchrun --tee 3", "torchrun --no-python python"])
def test_a_hang_below_a_launcher_is_traced_to_its_rank(run_job, request, launcher):
    variables = {"FAULT": "time.sleep(600)", "TIMEOUT": 8}

    failure = run_job(below(launcher, DDP, request, env_vars=variables)).value["failure"]

    assert failure["rank"] == 3 and "hangs at <string>, line 1" in failure["summary"]
    assert "-worker-0" in failure["pod"]


@matrix
def test_a_stall_below_a_launcher_that_only_the_probe_sees(run_job):
    program = DDP.replace("for step,", 'print("ready")\nfor step,')
    job = training(program, ["python", "/cli.py"], slots_per_worker=None, time_limits={"stall": 30})
    job["files"]["/cli.py"] = {"text": STARTS_TORCHRUN}
    job["env_vars"] = {"FAULT": "time.sleep(600)", "NPROC_PER_NODE": 2}

    failure = run_job(job).value["failure"]

    assert (failure["cause"], failure["rank"]) == ("stall-timeout", 3)


@matrix
def test_a_script_that_ignores_its_launchers_failure_still_fails(run_job, request):
    failure = run_job(below("torchrun", DDP, request, env_vars={"FAULT": "{}['label']"})).value["failure"]

    assert failure["rank"] == 3 and "KeyError: 'label'" in failure["summary"]


def test_a_command_in_each_pod_gets_the_controllers_variables_and_the_users_port(run_job, backend):
    names = "RANK NODE_RANK PET_NODE_RANK WORLD_SIZE NNODES PET_NNODES NPROC_PER_NODE PET_NPROC_PER_NODE"
    line = " ".join(f"${name}" for name in f"{names} MASTER_PORT PET_MASTER_PORT".split())
    job = {
        "kind": "pytorch",
        "workers": 2,
        "slots_per_worker": 3,
        "launch": "per_pod",
        "command": f"echo is {line}",
    }

    run = run_job(job | {"env_vars": {"MASTER_PORT": 2057, "MASTER_ADDR": "localhost"}}, backend)

    assert all(f"is {pod} {pod} {pod} 6 2 2 3 3 2057 2057" in run.log for pod in range(2))
    assert "The job sets MASTER_ADDR itself" in run.log


@pytest.mark.parametrize(("setup", "shown"), [("true", "true"), ("touch /dev/nvidia0", "unset")])
def test_the_pod_decides_whether_accelerate_keeps_to_the_cpu(run_job, setup, shown):
    run = run_job({"kind": "pytorch", "setup": setup, "command": "echo is ${ACCELERATE_USE_CPU-unset}"})

    assert f"is {shown}" in run.log
