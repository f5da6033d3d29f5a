"""Nodes that are cut off and go on computing: two generations of ranks never run together."""

import time

import pytest

from tests.pods.test_lost_nodes import HEALTHY, three_pods
from tests.support.kube import wait_for
from tests.support.placement import preferring

# Each rank notes the time in a file for its run. It saves for 25 s on SIGTERM, and goes on noting meanwhile.
WRITES = """
import os, signal, time
run = os.environ["AIRFLOW_MPI_RESTART"]
end = time.time() + (900 if run == "0" else 8)
def save(*_):
    global end
    end = time.time() + 25
signal.signal(signal.SIGTERM, save)
print("run", run, "began")
while time.time() < end:
    with open(f"/notes/{run}", "a") as file:
        print(time.time(), file=file)
    time.sleep(0.2)
"""


@pytest.fixture
def notes(tmp_path):
    (tmp_path / "notes").mkdir()
    return tmp_path / "notes"


def writing(notes):
    return {"command": ["python", "-c", WRITES], "mounts": {"/notes": {"host_path": str(notes)}}}


def times(notes, run):
    return [float(line) for line in (notes / str(run)).read_text().split()]


@pytest.mark.parametrize(
    "has_worker_elsewhere", [True, pytest.param(False, marks=pytest.mark.matrix)], ids=["most", "all"]
)
def test_ranks_on_a_cut_node_stop_before_the_next_attempt_starts(runner, nodes, notes, has_worker_elsewhere):
    cut, _ = nodes.names
    pods = three_pods(cut, cut, HEALTHY if has_worker_elsewhere else cut)
    running = runner.run(**writing(notes), **pods).wait_for("run 0 began")

    nodes.cut(cut)

    outcome = running.result()
    assert (outcome.state, outcome.restarts, outcome.avoid_nodes) == ("Succeeded", 1, (cut,))
    assert max(times(notes, 0)) < min(times(notes, 1))


@pytest.mark.matrix
@pytest.mark.parametrize("seconds", [18, 21])
def test_a_short_cut_of_the_leads_node_avoids_no_healthy_node(runner, nodes, notes, seconds):
    cut, _ = nodes.names
    job = writing(notes) | {"launcher": preferring(cut), "worker": preferring(HEALTHY), "workers": 2}
    running = runner.run(**job).wait_for("run 0 began")

    nodes.cut(cut)
    time.sleep(seconds)
    nodes.mend(cut)

    outcome = running.result()
    assert (outcome.state, outcome.restarts) == ("Succeeded", 1)
    assert HEALTHY not in outcome.avoid_nodes
    assert max(times(notes, 0)) < min(times(notes, 1))


@pytest.mark.matrix
def test_a_successor_that_dials_while_the_others_save_joins_and_the_lost_time_counts_once(
    runner, kube, nodes, notes
):
    cut, _ = nodes.names
    running = runner.run(**writing(notes), **three_pods(HEALTHY, cut, HEALTHY)).wait_for("run 0 began")
    [lost] = [pod["metadata"]["name"] for pod in kube.pods("worker") if pod["spec"]["nodeName"] == cut]

    nodes.cut(cut)
    cut_at = time.time()
    # The cut node would take the successor, since the cluster does not know of its loss yet.
    nodes.admin.patch("nodes", cut, {"spec": {"unschedulable": True}})
    try:
        # The lead is not told, so its connection to this pod stays half open.
        kube.evict(lost)
        kube.delete("pods", lost, grace=0)
        wait_for(lambda: (notes / "1").exists(), "the second run")
    finally:
        nodes.admin.patch("nodes", cut, {"spec": {"unschedulable": None}})

    outcome = running.result()
    assert (outcome.state, outcome.restarts) == ("Succeeded", 1)
    assert "follows, in place" in running.log and running.log.count("Created job") == 1
    assert max(times(notes, 0)) < min(times(notes, 1))
    assert outcome.lost_seconds == pytest.approx(min(times(notes, 1)) - cut_at, abs=6)
