"""Faulty GPUs, as a stand-in for nvidia-smi shows them, and the nodes that a job is then kept off."""

import json
import time

import pytest

from airflow_mpi_provider.job.stored import tracking
from tests.support.kube import wait_for
from tests.support.nvidia_smi import Gpus
from tests.support.placement import preferring

HEALTHY = "sandbox"
NEEDS_RESET = {"gpu_recovery_action": "Reset"}
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# In the first run, the last rank does what FAULT says.
PROGRAM = """
import os, time
run, node = os.environ["AIRFLOW_MPI_RESTART"], os.environ["AIRFLOW_MPI_NODE"]
print("run", run, "on", node)
def set_gpus(text, node=node):
    with open(f"/gpus/{node}", "w") as file:
        print(text, file=file)
if run == "0" and os.environ["OMPI_COMM_WORLD_RANK"] == os.environ.get("RANK_AT_FAULT", "0"):
    exec(os.environ.get("FAULT", ""))
"""
UNSPECIFIED = "raise RuntimeError('CUDA error: unspecified launch failure')"


@pytest.fixture
def gpus(tmp_path):
    return Gpus(tmp_path / "gpus")


def job(gpus, fault="", rank=0, **params):
    variables = gpus.environment("/gpus", PATH) | {"FAULT": fault, "RANK_AT_FAULT": str(rank)}
    mounts = {"/gpus": {"host_path": str(gpus.folder)}}
    files = {"/train.py": {"text": PROGRAM}}
    return {
        "command": ["python", "/train.py"],
        "files": files,
        "mounts": mounts,
        "env_vars": variables,
    } | params


def runs(running):
    return [line.partition("] ")[2] for line in running.lines if "] run " in line]


def assert_nothing_is_left(kube):
    kube.wait_for_no_pods()
    assert kube.names("jobs", tracking.BLOCKS) == []


@pytest.mark.parametrize("transport", ["agent", pytest.param("ssh", marks=pytest.mark.matrix)])
def test_no_rank_starts_on_a_faulty_gpu_and_the_move_uses_no_restart(runner, kube, nodes, gpus, transport):
    bad = nodes.names[0]
    gpus.set(NEEDS_RESET, node=bad, gpu=1)

    running = runner.run(**job(gpus, worker=preferring(bad), transport=transport))

    outcome = running.result()
    assert (outcome.state, outcome.restarts, outcome.avoid_nodes) == ("Succeeded", 0, (bad,))
    assert f"on node {bad} has a faulty GPU: GPU 1 " in running.log
    assert len(runs(running)) == 1 and bad not in runs(running)[0]
    assert_nothing_is_left(kube)


@pytest.mark.parametrize(
    "then", [UNSPECIFIED, pytest.param("time.sleep(600)", marks=pytest.mark.matrix)], ids=["fails", "hangs"]
)
@pytest.mark.parametrize("get_logs", [False, pytest.param(True, marks=pytest.mark.matrix)])
def test_a_gpu_that_is_lost_under_a_rank_moves_the_job(runner, kube, nodes, gpus, then, get_logs):
    bad = nodes.names[0]
    ref = runner.start(
        **job(gpus, f"set_gpus('lost 1'); {then}", worker=preferring(bad), time_limits={"stall": 12})
    )

    watching = runner.supervise(ref, get_logs=get_logs)

    outcome = runner.finalize(watching.result())
    assert (outcome.state, outcome.restarts, outcome.avoid_nodes) == ("Succeeded", 1, (bad,))
    (fault,) = [step.reason for step in outcome.timeline if step.state == "Disrupted"]
    assert f"on node {bad} has a faulty GPU" in fault
    assert_nothing_is_left(kube)


@pytest.mark.matrix
@pytest.mark.parametrize("when", ["before", "during"])
def test_the_lead_leaves_a_faulty_gpu_and_its_worker_stays(runner, kube, nodes, gpus, when):
    bad = nodes.names[0]
    if when == "before":
        gpus.set(NEEDS_RESET, node=bad)
    fault = f"set_gpus('lost 0'); {UNSPECIFIED}" if when == "during" else ""
    pods = {"kind": "chainer", "master": preferring(bad), "worker_sets": {"a": preferring(HEALTHY)}}

    running = runner.run(**job(gpus, fault, **pods))

    outcome = running.result()
    assert (outcome.state, outcome.restarts, outcome.avoid_nodes) == ("Succeeded", when == "during", (bad,))
    assert running.log.count("Created job") == 1
    assert_nothing_is_left(kube)


@pytest.mark.matrix
@pytest.mark.parametrize("kind", ["chainer", "mxnet"])
def test_a_new_attempt_is_kept_off_a_faulty_gpu(runner, kube, nodes, gpus, kind):
    bad = nodes.names[0]
    gpus.set(NEEDS_RESET, node=bad)
    # With two images, each of MXNet's pods has an agent that works alone.
    pods = {"worker": preferring(bad) | {"image": "airflow-mpi-nossh:dev"}}
    if kind == "chainer":
        pods = {"master": preferring(bad)}

    outcome = runner.run(**job(gpus, kind=kind, command=["sleep", "3"], **pods)).result()

    assert (outcome.state, outcome.restarts, outcome.avoid_nodes) == ("Succeeded", 1, (bad,))
    assert_nothing_is_left(kube)


@pytest.mark.matrix
def test_a_job_under_its_controller_is_kept_off_a_faulty_gpu(runner, kube, nodes, gpus, need_controller):
    need_controller("mpi")
    bad = nodes.names[0]
    gpus.set(NEEDS_RESET, node=bad)

    running = runner.run(**job(gpus, worker=preferring(bad), backend="kubeflow"))

    outcome = running.result()
    assert (outcome.state, outcome.restarts, outcome.avoid_nodes) == ("Succeeded", 1, (bad,))
    assert len(runs(running)) == 1 and bad not in runs(running)[0]
    assert_nothing_is_left(kube)


def test_the_failure_names_the_node_of_the_gpu_and_not_the_rank_that_noticed(runner, kube, nodes, gpus):
    bad = nodes.names[0]
    pods = {"kind": "chainer", "master": preferring(HEALTHY), "worker_sets": {"a": preferring(bad)}}
    fault = f"set_gpus('value 0 ecc.errors.uncorrected.volatile.total 2', {bad!r}); {UNSPECIFIED}"

    failure = runner.run(**job(gpus, fault, max_restarts=0, **pods)).result().error().failure

    assert (failure["cause"], failure["node"], failure["rank"]) == ("hardware", bad, None)
    assert failure["summary"].startswith(f"Pod {failure['pod']} on node {bad} has a faulty GPU: GPU 0 ")


@pytest.mark.matrix
def test_a_check_that_hangs_counts_as_passed_and_a_bug_stays_a_bug(runner, gpus):
    gpus.set(hang=True)

    outcome = runner.run(**job(gpus, "raise ValueError('no such column')")).result()

    assert (outcome.failure()["cause"], outcome.restarts, outcome.avoid_nodes) == ("program", 0, ())


@pytest.mark.matrix
def test_new_ranks_wait_for_the_old_ones_memory(runner, gpus):
    running = runner.run(**job(gpus, "set_gpus('value 0 memory.used 70000'); os._exit(42)", restart_on=[42]))
    running.wait_for("restart 1 of 3 follows")
    asked = len(gpus.calls())
    wait_for(lambda: len(gpus.calls()) > asked + 5, "the agent to look again")
    assert runs(running) == [f"run 0 on {HEALTHY}"]

    gpus.set(node=HEALTHY)

    assert (running.result().state, len(runs(running))) == ("Succeeded", 2)


def unscheduled(kube):
    def is_unscheduled(pod):
        return any(each.get("reason") == "Unschedulable" for each in pod["status"].get("conditions", ()))

    return wait_for(lambda: list(filter(is_unscheduled, kube.pods("worker"))), "a pod without a node")[0]


@pytest.mark.matrix
def test_the_job_waits_for_a_node_that_is_being_added(runner, kube, nodes, gpus):
    bad, coming = nodes.names
    gpus.set(NEEDS_RESET, node=bad)
    nodes.admin.patch("nodes", coming, {"spec": {"unschedulable": True}})
    try:
        running = runner.run(**job(gpus, worker=nodes.anywhere, time_limits={"start": 60}))
        pod = unscheduled(kube)
        # Karpenter passes over a pod that requires matchFields or a host name, so we have added neither.
        assert pod["spec"]["affinity"] == nodes.anywhere["affinity"]
        assert "matchFields" not in json.dumps(kube.list("jobs"))
        subject = {"kind": "Pod"} | {key: pod["metadata"][key] for key in ("name", "namespace", "uid")}
        kube.add("Event", "promise", involvedObject=subject, reason="Nominated", type="Normal")
        running.wait_for("A node is being added")
        time.sleep(3)  # A blocker that had been deleted would be gone by now.
        assert kube.names("pods", tracking.BLOCKS)
    finally:
        nodes.admin.patch("nodes", coming, {"spec": {"unschedulable": None}})

    assert running.result().state == "Succeeded"
    assert runs(running) == [f"run 0 on {coming}"]
