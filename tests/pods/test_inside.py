"""Real pods seen from inside: `top`, stragglers, progress, memory, and limits while nobody watches."""

import re

import pytest

from airflow_mpi_provider.job.stored.status import Cause
from tests.pods.test_saving_ranks import diverging
from tests.support.kube import wait_for
from tests.support.matrix import usually

TORCH = {"kind": "pytorch", "image": "airflow-mpi-torch:dev"}
MIB = 2**20
# It prints nothing while it trains. Rank 0 saves in every tenth step, and rank SLOW is late in each.
# With a gate it trains on after STEPS, until the gate is open.
TRAINS = """
import os, threading, time
def say_starting():
    while not started.wait(1): print("starting")
started = threading.Event()
threading.Thread(target=say_starting, daemon=True).start()
import torch, torch.distributed as dist
def main(rank=None):
    if rank is not None:
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    started.set()
    for step in steps():
        time.sleep(0.05)
        if str(dist.get_rank()) == os.environ["SLOW"]:
            time.sleep(0.1)
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        if dist.get_rank() == 0 and step % 10 == 0:
            time.sleep(0.3)
def is_held():
    held = torch.tensor([int(not os.path.exists("/gate/open"))])
    dist.broadcast(held, 0)
    return held.item()
def steps():
    count = 0
    while count < int(os.environ["STEPS"]) or (os.path.exists("/gate") and (count % 20 or is_held())):
        yield count
        count += 1
    print("steps:", count)
if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2) if os.environ.get("SPAWNS") else main()
"""
SLOW_LINE = "train.py:18 in main"
LAUNCHES = {
    "python": {"command": "python /train.py", "workers": 2},
    "torchrun": {"command": "torchrun /train.py", "workers": 1, "slots_per_worker": 2},
    "spawn": {
        "command": "SPAWNS=1 python /train.py",
        "workers": 1,
        "slots_per_worker": 2,
        "launch": "per_pod",
    },
}


def trains(steps, slow="", launch="python", **params):
    variables = {"STEPS": steps, "SLOW": slow}
    return (
        TORCH | {"files": {"/train.py": {"text": TRAINS}}, "env_vars": variables} | LAUNCHES[launch] | params
    )


@pytest.mark.parametrize("launch", usually(["python"], LAUNCHES))
def test_a_straggler_is_named_once_and_a_silent_job_that_steps_has_not_stalled(runner, cli, gate, launch):
    ref = runner.start(**trains(200, slow=1, launch=launch, time_limits={"stall": 15}, mounts=gate.mounts))
    first = runner.supervise(ref).wait_for("is a straggler")
    sample = cli("top", ref.name, "--json").value
    first.interrupt()
    gate.open()
    second = runner.supervise(ref)
    outcome = runner.finalize(second.result())

    assert sample["stragglers"] == [1]
    waiting, slow = sample["ranks"]
    assert (slow["rank"], slow["line"]) == (1, SLOW_LINE)
    assert slow["steps"] > 50
    assert 1 < slow["steps_per_second"] < 7
    assert waiting["waiting_share"] > 0.2
    assert (outcome.cause, outcome.restarts, outcome.summary()["stragglers"]) == (None, 0, [1])
    [said] = [line for line in (*first.warned, *second.warned) if "straggler" in line]
    assert f"Rank 1 in pod {slow['pod']} on node {slow['node']}" in said
    assert SLOW_LINE in said
    assert 45 < int(re.search(r"lose (\d+)%", said)[1]) < 75
    steps = int(re.search(r"steps: (\d+)", second.log)[1])
    assert [(rank.rank, rank.steps) for rank in outcome.overview.ranks] == [(0, steps), (1, steps)]
    assert len(outcome.overview.history) > 10
    assert SLOW_LINE in cli("top", ref.name).out


@pytest.mark.matrix
def test_rank_0_that_saves_now_and_then_is_no_straggler(runner):
    outcome = runner.run(**trains(700)).result()
    assert (outcome.cause, outcome.stragglers) == (None, ())


@pytest.mark.matrix
def test_a_straggler_is_found_in_steps_that_are_longer_than_a_round_of_samples(runner):
    program = TRAINS.replace("sleep(0.05)", "sleep(5)").replace("sleep(0.1)", "sleep(1.5)")
    job = trains(12, slow=0) | {"files": {"/train.py": {"text": program}}}
    [straggler] = runner.run(**job).result().stragglers
    assert (straggler.rank, straggler.line) == (0, SLOW_LINE)
    assert straggler.lost_share == pytest.approx(0.23, abs=0.06)


@pytest.mark.matrix
def test_steps_do_not_count_as_progress_beside_a_progress_pattern(runner):
    outcome = runner.run(**trains(10_000, progress_pattern="starting", time_limits={"stall": 5})).result()
    assert outcome.cause is Cause.STALL_TIMEOUT
    assert outcome.overview.training.steps > 10


@pytest.mark.matrix
def test_a_straggler_among_mpi_ranks_is_named(runner):
    program = """
import time
from mpi4py import MPI
for step in range(150):
    time.sleep(0.3 if MPI.COMM_WORLD.rank == 1 else 0.1)
    MPI.COMM_WORLD.Barrier()
"""
    outcome = runner.run(workers=2, command=["python", "-c", program]).result()
    assert [(each.rank, each.line) for each in outcome.stragglers] == [(1, "<string>:5 in <module>")]


TRAINER = """
import os, sys, time, torch
from transformers import Trainer, TrainingArguments
class Model(torch.nn.Linear):
    def forward(self, rows):
        is_held = os.path.exists("/gate") and not os.path.exists("/gate/open")
        time.sleep(1 if is_held and trainer.state.global_step > 60 else 0.1)
        has_diverged = trainer.state.global_step >= int(os.environ.get("DIVERGES_AT", 10**6))
        return {"loss": super().forward(rows).square().mean() * (float("nan") if has_diverged else 1)}
arguments = TrainingArguments(
    "/tmp/out", max_steps=int(os.environ["STEPS"]), logging_steps=2, save_steps=40, use_cpu=True,
    learning_rate=0.01, disable_tqdm=True,
)
trainer = Trainer(Model(4, 1), arguments, train_dataset=[{"rows": torch.ones(4)}] * 64)
trainer.train(resume_from_checkpoint=os.environ["AIRFLOW_MPI_RESTART"] != "0")
"""


def fine_tunes(command="python /train.py", **variables):
    return TORCH | {"command": command, "files": {"/train.py": {"text": TRAINER}}, "env_vars": variables}


def test_the_trainer_gives_its_loss_curve_its_step_of_the_total_and_an_estimate(runner, cli, gate):
    ref = runner.start(**fine_tunes(STEPS=100), mounts=gate.mounts)
    running = runner.supervise(ref, get_logs=False)

    def estimate():
        training = cli("top", ref.name, "--json").value["training"]
        return training and training["seconds_left"] and training

    training = wait_for(estimate, "an estimate")
    gate.open()
    outcome = running.result()

    assert training["total_steps"] == 100
    assert training["seconds_left"] >= 0.1 * (100 - training["steps"]) - 1
    times, losses = zip(*outcome.history["loss"], strict=True)
    assert len(losses) == 50
    assert losses[-1] == outcome.metrics["loss"] < losses[0]
    assert times[-1] - times[0] > 9
    assert (outcome.overview.training.steps, outcome.overview.training.total_steps) == (100, 100)


@pytest.mark.matrix
def test_a_trainer_that_resumes_repeats_no_point_and_its_divergence_stops_the_job(runner):
    first_run = '[ "$AIRFLOW_MPI_RESTART" != 0 ] || { STEPS=40 python /train.py; exit 7; }; python /train.py'
    job = fine_tunes(first_run, STEPS=10_000, DIVERGES_AT=60)
    outcome = runner.run(**job, restart_on=[7], metric_limits={"grad_norm": {}}).result()

    assert (outcome.cause, outcome.restarts) == (Cause.METRIC, 1)
    assert "grad_norm was NaN" in outcome.report.headline
    assert len(outcome.history["grad_norm"]) == 30


def test_the_report_of_a_killed_rank_has_its_memory_and_the_limit(runner):
    program = """
import os, time
if os.environ["OMPI_COMM_WORLD_RANK"] == "1":
    held = b"x" * 400 * 2**20
    os.kill(os.getpid(), 9)
time.sleep(600)
"""
    job = {"workers": 2, "command": ["python", "-c", program], "resources_per_worker": {"memory": "450Mi"}}
    outcome = runner.run(**job).result()

    expected = r"Rank 1 .* rank had held 4[012]\dMi, and the pod had held up to 4[0-4]\dMi; .* limit is 450Mi"
    assert re.search(expected, outcome.report.headline), outcome.report.headline
    assert 400 * MIB < outcome.usage.peak_memory_bytes < 450 * MIB


def test_a_limit_stops_the_job_while_airflow_is_down(runner, kube, gate):
    gate.open()
    ref = runner.start(**diverging(gate))

    def have_ended():
        phases = [pod["status"]["phase"] for pod in kube.pods()]
        return len(phases) >= 3 and set(phases) <= {"Succeeded", "Failed"}

    wait_for(have_ended, "all pods to end")
    later = runner.supervise(ref)
    outcome = later.result()

    assert (outcome.cause, outcome.will_restart, outcome.report.rank) == (Cause.METRIC, False, 1)
    assert sorted(line for line in later.lines if "saved" in line) == ["[rank 0] saved", "[rank 1] saved"]


@pytest.mark.matrix
def test_without_python_airflow_keeps_the_metric_limits_and_the_idle_limit_says_that_it_cannot(
    runner, cli, gate
):
    gate.open()
    ref = runner.start(**diverging(gate), image="airflow-mpi-nopython:dev", time_limits={"idle": 1})
    outcome = runner.supervise(ref, get_logs=False).result()

    assert (outcome.cause, outcome.summary()["usage"]["cpu_seconds"]) == (Cause.METRIC, None)
    assert "time_limits.idle cannot stop this job" in cli("logs", ref.name).out


@pytest.mark.matrix
def test_the_usage_and_top_go_on_through_a_new_lead(runner, kube, cli):
    program = """
import os, time
while time.process_time() < 2: pass
time.sleep(3)
print("worked", os.environ["AIRFLOW_MPI_RESTART"])
time.sleep(600 if os.environ["AIRFLOW_MPI_RESTART"] == "0" else 5)
"""
    running = runner.run(workers=1, command=["python", "-c", program]).wait_for("worked 0")
    [lead] = kube.pods("launcher")
    kube.evict(lead["metadata"]["name"])
    running.wait_for("worked 1")
    sample = cli("top", lead["metadata"]["labels"]["airflow-mpi/job"], "--json").value
    outcome = running.result()

    assert (sample["restarts"], len(sample["ranks"])) == (1, 1)
    assert 4 <= outcome.usage.cpu_seconds < 5.5
    assert outcome.overview.history[0].at < outcome.timeline[-2].at < outcome.overview.history[-1].at
