"""Restarts in place, hangs, and nodes that die or are faulty."""

import json
import time

import pytest

from airflow_mpi_provider.job.stored import tracking
from tests.support.gate import WAIT_IN_PYTHON
from tests.support.jobs import IMAGE
from tests.support.kube import wait_for

# FAULTS has what rank 1 does in each run. The first also leaves a detached process behind.
PROGRAM = """
import json, os, signal, subprocess, sys, time
from mpi4py import MPI
world, run = MPI.COMM_WORLD, int(os.environ["AIRFLOW_MPI_RESTART"])
faults = json.loads(os.environ["FAULTS"])
survivors = subprocess.run(["pgrep", "-f", "^sleep 777"], capture_output=True).stdout
pods = world.gather([os.environ.get("AIRFLOW_MPI_POD"), os.environ["NODE"], bool(survivors)])
print("run", run, "began")
if run == 0:
    subprocess.Popen(["sleep", "777"], start_new_session=True, env={}, stdout=-3, stderr=-3)
if run < len(faults) and world.rank == 1:
    exec(faults[run])
world.barrier()
if world.rank == 0:
    print("::result::" + json.dumps(pods))
"""
WAIT = "time.sleep(600)"
NODE = {"value_from": {"fieldRef": {"fieldPath": "spec.nodeName"}}}


def faulty(*faults, **params):
    program = {"files": {"/train.py": {"text": PROGRAM}}, "command": ["python", "-m", "mpi4py", "/train.py"]}
    return program | {"workers": 2, "env_vars": {"FAULTS": json.dumps(faults), "NODE": NODE}} | params


def names(kube, role="worker"):
    return sorted(pod["metadata"]["name"] for pod in kube.pods(role, "Running"))


def test_a_crash_and_a_stall_restart_in_place_while_nothing_watches(runner, kube):
    ref = runner.start(**faulty("os._exit(42)", WAIT, restart_on=[42, "stall"], time_limits={"stall": 12}))
    kube.wait_for_pods(2, "worker")
    workers = names(kube)
    kube.wait_for_pods(role="launcher", phase="Succeeded")

    watching = runner.supervise(ref)
    outcome = watching.result()

    assert (outcome.state, outcome.restarts) == ("Succeeded", 2)
    assert [[pod, survivors] for pod, _, survivors in outcome.result] == [[name, False] for name in workers]
    steps = [(step.state, step.restart) for step in outcome.timeline][1:]
    assert steps == [
        ("Running", 0),
        ("Disrupted", 0),
        ("Running", 1),
        ("Disrupted", 1),
        ("Running", 2),
        ("Succeeded", 2),
    ]
    assert f"rank 1 in pod {workers[1]} exited with code 42; restart 1 of 3 follows, in place" in watching.log
    assert f"rank 1 in pod {workers[1]} hangs at " in watching.log
    assert outcome.lost_seconds >= 12 and 0 < outcome.goodput < 1


def test_an_evicted_worker_is_replaced_and_one_budget_covers_every_restart(runner, kube):
    running = runner.run(**faulty(WAIT, WAIT, "os._exit(42)", restart_on=[42], max_restarts=2))
    running.wait_for("run 0 began")
    launcher, (kept, taken) = names(kube, "launcher"), names(kube)

    kube.evict(taken)

    running.wait_for("run 1 began")
    assert names(kube, "launcher") == launcher and kept in names(kube)
    kube.evict(launcher[0])
    outcome = running.result()
    assert (outcome.state, outcome.restarts, outcome.will_restart) == ("Failed", 2, False)
    failure = outcome.error().failure
    assert (failure["cause"], failure["rank"], failure["node"]) == ("program", 1, "sandbox")
    assert "no restart is left (2 of 2 used)" in failure["summary"]
    assert kube.pods() == []


@pytest.mark.matrix
@pytest.mark.parametrize("image", [IMAGE, "airflow-mpi-nopython:dev"])
def test_a_worker_that_was_replaced_before_the_start_does_not_excuse_a_bug(runner, kube, gate, image):
    running = runner.run(image=image, command="sleep 2; exit 7", worker={"template": gate.template})
    (worker,) = wait_for(lambda: [pod for pod in kube.pods("worker") if "startTime" in pod["status"]])

    kube.evict(worker["metadata"]["name"])
    kube.wait_for_end(worker["metadata"]["name"])
    gate.open()

    outcome = running.result()
    assert (outcome.state, outcome.restarts, outcome.will_restart) == ("Failed", 0, False)
    assert outcome.report.exit_code == 7


HANGS = """
import os, sys, time
if os.environ["OMPI_COMM_WORLD_RANK"] == "1" and sys.argv[1] == "leaves":
    sys.exit(0)
from mpi4py import MPI
while MPI.COMM_WORLD.rank == 1:
    print("retrying"); time.sleep(1)
MPI.COMM_WORLD.barrier()
"""


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("loops", "hangs at /hangs.py, line 7"),
        pytest.param("leaves", "ended while the others wait", marks=pytest.mark.matrix),
    ],
)
def test_a_hang_names_its_rank_with_the_stacks_below(runner, how, words):
    job = {"files": {"/hangs.py": {"text": HANGS}}, "command": ["python", "/hangs.py", how], "workers": 2}

    outcome = runner.run(**job, progress_pattern="^step", time_limits={"stall": 12}).result()

    assert (outcome.cause, outcome.report.rank) == ("stall-timeout", 1)
    assert outcome.report.headline.startswith(f"Rank 1 in pod {outcome.report.pod} on node sandbox {words}")
    assert "rank 0, innermost call first:" in outcome.report.stacks


@pytest.mark.matrix
def test_a_pattern_that_would_never_end_holds_nothing_up(run_job):
    job = {"command": f"sleep 1; echo {'a' * 200}b; sleep 2; echo done", "progress_pattern": "(a|aa)+$"}

    run = run_job(job | {"time_limits": {"stall": 60}})

    assert run.code == 0 and "takes too long to match" in run.log


@pytest.mark.matrix
def test_without_python_an_exit_code_restarts_the_whole_job(runner):
    command = '[ "$AIRFLOW_MPI_RESTART" != 0 ] || exit 42'
    outcome = runner.run(command=command, restart_on=[42], image="airflow-mpi-nopython:dev").result()

    assert (outcome.state, outcome.restarts) == ("Succeeded", 1)
    assert outcome.job.name.endswith("-1-launcher")


def on_further_nodes(nodes, role):
    """The role's pods go to the first of them for as long as they may."""
    first = {
        "matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [nodes.names[0]]}]
    }
    options = nodes.anywhere
    options["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"] = [
        {"weight": 100, "preference": first}
    ]
    return {role: options}


def node_of(kube, name):
    return kube.get("pods", name)["spec"]["nodeName"]


@pytest.mark.parametrize(
    ("role", "transport"),
    [
        ("worker", "agent"),
        pytest.param("launcher", "agent", marks=pytest.mark.matrix),
        pytest.param("worker", "ssh", marks=pytest.mark.matrix),
        pytest.param("launcher", "ssh", marks=pytest.mark.matrix),
    ],
)
def test_a_job_survives_a_dead_node_and_its_return(runner, kube, nodes, gate, role, transport):
    job = faulty(WAIT, WAIT_IN_PYTHON, transport=transport, **on_further_nodes(nodes, role))
    running = runner.run(**job, mounts=gate.mounts).wait_for("run 0 began")
    launcher, lost = names(kube, "launcher"), node_of(kube, names(kube, role)[-1])

    nodes.cut(lost)

    wait_for(lambda: running.done or "run 1 began" in running.log, "the second run", 400)
    in_place = role == "worker"
    assert ("in place" in running.log, names(kube, "launcher") == launcher) == (in_place, in_place)
    nodes.restore()
    wait_for(
        lambda: not any("deletionTimestamp" in pod["metadata"] for pod in kube.pods()), "the old pods to go"
    )
    gate.open()
    outcome = running.result()
    assert (outcome.state, outcome.restarts, outcome.avoid_nodes) == ("Succeeded", 1, (lost,))
    assert lost not in [node for _, node, _ in outcome.result]
    assert kube.pods() == []


ECC = "raise RuntimeError('CUDA error: uncorrectable ECC error encountered')"


@pytest.mark.matrix
def test_a_job_leaves_a_faulty_gpus_node(runner, kube, nodes):
    running = runner.run(**faulty(ECC, **on_further_nodes(nodes, "worker")))

    outcome = running.result()

    assert (outcome.state, outcome.restarts) == ("Succeeded", 1)
    assert "reported a hardware fault" in running.log and "in place" in running.log
    assert outcome.avoid_nodes == (nodes.names[0],) and outcome.result[1][1] == nodes.names[1]


@pytest.mark.matrix
@pytest.mark.parametrize(("kind", "attempts"), [("mpi", 1), ("chainer", 3)], ids=["in place", "as a whole"])
def test_with_nowhere_else_to_go_it_returns_and_says_so(runner, kube, kind, attempts):
    job = faulty(ECC, time_limits={"start": 30})
    if kind == "chainer":
        del job["workers"]
        job |= {"kind": kind, "master": {"slots": 2}}
    running = runner.run(**job)

    outcome = running.result()

    assert (outcome.state, outcome.restarts) == ("Succeeded", 1)
    assert "nowhere else to go than sandbox" in running.log
    assert running.log.count("Created job") == attempts and outcome.avoid_nodes == ()
    kube.wait_for_no_pods()


@pytest.mark.matrix
def test_a_blip_a_frozen_agent_and_an_api_outage_raise_no_alarm(runner, kube, nodes, proxy):
    counts = "for n in range(700): print('line', n); time.sleep(0.1)"
    freezes = "sleep 25; kill -STOP $agent; sleep 30; kill -CONT $agent"
    setup = (
        f'(sleep 3; agent=$(pgrep -f "^/usr/bin/python.*agent.zip worker") && {{ {freezes}; }}) >/dev/null '
        "2>&1 &"
    )
    running = runner.run(**faulty(counts, setup=setup, worker=nodes.on(nodes.names[0]))).wait_for("line 5")

    with proxy.outage():
        nodes.cut(nodes.names[0])
        time.sleep(10)  # The fault itself.
        nodes.mend(nodes.names[0])

    outcome = running.result()
    assert (outcome.state, outcome.restarts) == ("Succeeded", 0)
    assert [line for line in running.lines if " line " in line] == [f"[rank 1] line {n}" for n in range(700)]
    assert kube.names("jobs", tracking.KIND) == [outcome.job.name]
