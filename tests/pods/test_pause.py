"""``airflow-mpi pause`` frees a job's pods, and ``resume`` has its task start it again."""

import json
import time
from datetime import datetime

import pytest

from tests.support.matrix import usually

KINDS = {"pytorch": {"workers": 2}, "mpi": {"workers": 2}, "chainer": {"worker_sets": {"a": {}}}}


def listed(cli):
    return json.loads(cli("ls", "--json").out)[-1]


def live_pods(kube):
    return kube.pods(phase="Running") + kube.pods(phase="Pending")


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(
            kind, marks=[pytest.mark.kind(kind), *([pytest.mark.matrix] if kind != "pytorch" else [])]
        )
        for kind in KINDS
    ],
)
def test_ranks_save_the_pods_go_and_the_clocks_stop(start_job, cli, kube, pool, training, backend, kind):
    pool.resize(3)
    job = training.job(
        kind, **KINDS[kind], max_restarts=int(kind != "mpi"), env_vars={"SAVE_SECONDS": 2}, **pool.one_each
    )
    running = start_job(job, backend)
    training.pods(0)
    name = listed(cli)["name"]

    assert cli("pause", name).code == 0

    assert live_pods(kube) == []
    running.wait_for_log("saved step")
    paused = listed(cli)
    assert (paused["state"], paused["pods"], paused["gpus"]) == ("Paused", 0, 0)
    assert "Paused" in cli("ls").out
    time.sleep(4)
    assert listed(cli)["gpu_seconds"] == paused["gpu_seconds"] > 0
    assert cli("pause", name).code == 0

    assert cli("resume", name).code == 0

    training.pods(1)
    assert "is not paused" in cli("resume", name).out
    training.end()
    run = running.wait()
    value = run.value
    assert (run.code, value["restarts"]) == (0, 1), run
    assert training.first_step(1) > 0
    seconds = (
        datetime.fromisoformat(value["finished_at"]) - datetime.fromisoformat(value["started_at"])
    ).seconds
    assert paused["gpu_seconds"] < value["gpu_seconds"] < 2 * (seconds - 5)
    assert "evicted or deleted; restart" not in run.log
    assert "has ended" in cli("pause", name).log


@pytest.mark.matrix
def test_no_time_limit_passes_while_nothing_watches_a_paused_job(runner, cli, kube, training):
    job = training.job(workers=2, max_restarts=1, time_limits={"run": 40, "stall": 40})
    ref = runner.start(**job)
    kube.evict(training.pods(0)[1])
    training.pods(1)
    assert cli("pause", ref.name).code == 0
    time.sleep(42)

    running = runner.run(**job).wait_for("Paused")
    cli("resume", ref.name)

    training.pods(2)
    training.end()
    outcome = running.result()
    assert (outcome.state, outcome.restarts, outcome.uncounted_restarts) == ("Succeeded", 2, 1)
    assert outcome.paused_seconds > 42
    assert outcome.run_seconds + outcome.lost_seconds < 42
    states = [step.state for step in outcome.timeline]
    assert states[states.index("Paused") - 1 :] == ["Running", "Paused", "Starting", "Running", "Succeeded"]


@pytest.mark.parametrize("then", usually([], ["resume", "delete", "deadline"]))
def test_a_job_that_waits_for_nodes_can_be_paused(runner, cli, kube, pool, training, then):
    pool.resize(0)
    job = training.job(workers=2, time_limits={"start": 8}, **pool.one_each)
    ref = runner.start(**job)
    kube.wait_for_pods(2, phase="Pending")
    assert cli("pause", ref.name).code == 0
    assert live_pods(kube) == []

    if then == "deadline":
        outcome = runner.supervise(ref, deadline=time.time() + 9).result()
        assert outcome.cause == "deadline"
        return
    running = runner.run(**job | {"time_limits": {"start": 8}}).wait_for("Paused")
    time.sleep(8)
    pool.resize(2)
    training.end()
    cli(then, ref.name)

    outcome = running.result()
    assert (outcome.cause, outcome.restarts) == ("deleted" if then == "delete" else None, 0)


@pytest.mark.matrix
def test_the_task_finishes_a_pause_that_was_cut_short(runner, cli, kube, training):
    running = runner.run(**training.job(workers=2))
    training.pods(0)
    name = listed(cli)["name"]

    mark = {"airflow-mpi/pause": json.dumps({"at": time.time()})}
    kube.patch("jobs", name, {"metadata": {"annotations": mark}})

    running.wait_for("until `airflow-mpi resume")
    assert live_pods(kube) == []
    assert (training.folder / "saved").exists()
