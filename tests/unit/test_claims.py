"""Pods that wait for a claim in vain end the job, and those that wait for a volume's release do not."""

from dataclasses import replace

import pytest

from airflow_mpi_provider.agent import events
from airflow_mpi_provider.agent.events import AgentState
from airflow_mpi_provider.job.stored.tracking import Folder
from airflow_mpi_provider.kubernetes.states.assess import assess
from airflow_mpi_provider.kubernetes.states.snapshot import Condition, Event
from tests.support.snapshots import LAUNCHER, T0, deleted, job, pending, running

CHECKPOINTS = Folder(pvc="models", sub_path="train/checkpoints")
HOLDER = running("worker", 0, claims=("models",))
WAITING = pending("worker", 1, claims=("models",))
MULTI_ATTACH = 'Multi-Attach error for volume "pvc-1" '
UNNAMED = MULTI_ATTACH + "Volume is already exclusively attached to one node and can't be attached to another"
ONE_POD = "3 node has pod using PersistentVolumeClaim with the same name and ReadWriteOncePod access mode."
OTHER_NODES = "1 Insufficient nvidia.com/gpu, 2 node(s) had volume node affinity conflict."


def used_by(name):
    return f"{MULTI_ATTACH}Volume is already used by pod(s) {name}"


def unattached(message, *others, **record):
    error = Event("Pod", WAITING.name, "FailedAttachVolume", message, T0 + 10)
    return job(LAUNCHER, *others, WAITING, events=[error], checkpoints=CHECKPOINTS, **record)


def unscheduled(message, *others):
    pod = replace(WAITING, node="", unscheduled=Condition("PodScheduled", False, T0 + 10, message=message))
    return job(LAUNCHER, *others, pod, checkpoints=CHECKPOINTS)


@pytest.mark.parametrize(
    ("snapshot", "seconds", "words"),
    [
        (unattached(used_by(HOLDER.name), HOLDER), 10, "claim models is ReadWriteOnce, so"),
        (unattached(UNNAMED, HOLDER), 10, f"with pod {HOLDER.name} on node node-0"),
        (unscheduled(ONE_POD, HOLDER), 10, "claim models is ReadWriteOncePod"),
        (unscheduled('persistentvolumeclaim "models" not found.'), 10, "is missing in namespace ns"),
        (unscheduled(OTHER_NODES, HOLDER), 180, "only on some nodes, such as node-0"),
    ],
    ids=["named holder", "unnamed holder", "one pod", "missing", "node-local"],
)
def test_a_vain_wait_ends_the_job_soon(snapshot, seconds, words):
    due = T0 + 10 + seconds
    before = assess(snapshot, due - 1)
    verdict = assess(snapshot, due)

    assert (before.state, before.recheck_at) == ("Starting", due)
    assert (verdict.state, verdict.cause) == ("Failed", "rejected")
    assert words in verdict.reason


RESTARTING = AgentState(events.RESTARTING, started_at=T0 + 5, left=(HOLDER.name,))


@pytest.mark.parametrize(
    "snapshot",
    [
        unattached(UNNAMED),
        unattached(used_by("notebook")),
        unattached(UNNAMED, replace(HOLDER, node=WAITING.node)),
        unattached(UNNAMED, pending("worker", 0, claims=("models",))),
        unattached(used_by(HOLDER.name), deleted(HOLDER, 9), replaces_workers=True),
        replace(unattached(used_by(HOLDER.name), HOLDER, replaces_workers=True), agent=RESTARTING),
        unattached(used_by(HOLDER.name), HOLDER, elastic=True),
        unscheduled(ONE_POD),
        unscheduled(OTHER_NODES),
        unscheduled('persistentvolumeclaim "data" not found.'),
    ],
    ids=[
        "an earlier pod's volume",
        "another job's pod",
        "a pod on the same node",
        "a pod that waits too",
        "a deleted pod",
        "a pod on a silent node",
        "an elastic job",
        "one pod of another job",
        "a full node",
        "a claim of mounts",
    ],
)
def test_a_wait_that_may_end_goes_on(snapshot):
    assert not assess(snapshot, T0 + 30).state.terminal
    assert assess(snapshot, T0 + 400).cause != "rejected"
