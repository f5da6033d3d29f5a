"""A pod is evicted while the ranks of a failed job save. The failure stands, and their output is read."""

import time
from itertools import product

import pytest

from airflow_mpi_provider.job.stored.status import Cause
from tests.support.gate import WAIT_IN_SHELL
from tests.support.kube import wait_for
from tests.support.matrix import usually
from tests.support.placement import preferring

DIVERGES = f"""
trap '{WAIT_IN_SHELL}; sleep 1; echo saved; exit 0' TERM
touch /gate/ready-$OMPI_COMM_WORLD_RANK
until [ -e /gate/ready-0 ]; do sleep 0.2; done
[ "$OMPI_COMM_WORLD_RANK" != 1 ] || echo '::metric::{{"loss": NaN}}'
sleep 600 & wait
"""
BOTH_SAVED = ["[rank 0] saved", "[rank 1] saved"]
STILL_SAVING = "its ranks are still saving"


def diverging(gate, grace=120, **params):
    job = {"workers": 2, "command": DIVERGES, "metric_limits": {"loss": {"max": 100}}, "mounts": gate.mounts}
    return job | {"pod": {"termination_grace_period": grace}} | params


def evict_while_saving(kube, running, role="launcher"):
    running.wait_for("stopping the job")
    name = kube.pods(role)[0]["metadata"]["name"]
    kube.evict(name)
    return name


def saved(running):
    return sorted(line for line in running.lines if line.endswith("] saved"))


@pytest.mark.parametrize(
    ("role", "max_restarts"), usually([("launcher", 3)], list(product(["launcher", "worker"], [3, 0])))
)
def test_the_failure_is_recorded_at_once_and_the_output_follows(runner, kube, gate, role, max_restarts):
    running = runner.run(**diverging(gate, max_restarts=max_restarts))

    evict_while_saving(kube, running, role)

    # A worker that can be replaced singly leaves the job as it is, so nothing is recorded early.
    if role == "launcher" or max_restarts == 0:
        running.wait_for(STILL_SAVING)
        [(_, root)] = runner.call(lambda backend, _: backend.select(kube.namespace)).result()
        assert root.outcome
    gate.open()
    outcome = running.result()
    assert (outcome.cause, outcome.restarts) == (Cause.METRIC, 0)
    assert saved(running) == BOTH_SAVED
    assert "missing" not in running.log
    wait_for(lambda: not kube.pods(phase="Running"), "the pods to end")


@pytest.mark.matrix
def test_another_supervisor_reads_the_rest(runner, kube, gate):
    ref = runner.start(**diverging(gate))
    first = runner.supervise(ref)
    evict_while_saving(kube, first)
    first.wait_for(STILL_SAVING).interrupt()

    second = runner.supervise(ref).wait_for(STILL_SAVING)
    gate.open()

    assert (second.result().cause, saved(second)) == (Cause.METRIC, BOTH_SAVED)


@pytest.mark.matrix
def test_ranks_that_never_finish_are_waited_for_no_longer_than_their_grace_period(runner, kube, gate):
    running = runner.run(**diverging(gate, grace=25))

    evict_while_saving(kube, running)

    assert (running.result().cause, saved(running)) == (Cause.METRIC, [])
    assert kube.pods(phase="Running") == []


@pytest.mark.matrix
@pytest.mark.parametrize("event", ["the deletion is forced", "the job is deleted", "the deadline passes"])
def test_the_wait_ends_long_before_the_grace_period_when(runner, kube, gate, event):
    ref = runner.start(**diverging(gate, grace=3600))
    kube.wait_for_pods(3)
    watching = runner.supervise(ref, deadline=time.time() + 45 if "deadline" in event else None)
    lead = evict_while_saving(kube, watching)
    watching.wait_for(STILL_SAVING)

    if event == "the deletion is forced":
        kube.delete("pods", lead, grace=0)
    elif event == "the job is deleted":
        kube.delete("jobs", ref.name)

    assert watching.result().cause is Cause.METRIC
    gate.open()


@pytest.mark.matrix
def test_the_wait_ends_when_the_leads_node_dies(runner, kube, gate, nodes):
    node = nodes.names[0]
    ref = runner.start(**diverging(gate, grace=3600, launcher=preferring(node)))
    watching = runner.supervise(ref)
    evict_while_saving(kube, watching)
    watching.wait_for(STILL_SAVING)

    nodes.cut(node)

    assert watching.result().cause is Cause.METRIC
    gate.open()
