"""A job whose Jobs give each successor a new index: what is rendered, and what its pods' states mean."""

from dataclasses import replace
from pathlib import Path

import pytest

from airflow_mpi_provider.agent import events
from airflow_mpi_provider.agent.events import AgentState
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.kubernetes.renderer import Target, render
from airflow_mpi_provider.kubernetes.states import healing
from airflow_mpi_provider.kubernetes.states.assess import assess
from airflow_mpi_provider.runner.parsing.parse import parse_job
from airflow_mpi_provider.runner.report.report import diagnose
from tests.support.snapshots import NAME, T0, child, deleted, evicted, exited, holds, job, pending, running
from tests.unit.test_lost_nodes import marked, status_at

LEAD = running("launcher", node="lead", owner=NAME)
W0, W1, W2 = (running("worker", index, owner=f"{NAME}-worker", wrapped=False) for index in range(3))
RUNNING = AgentState(events.RUNNING, started_at=T0 + 5)
NOW = 1000


def renumbering(*pods, agent=RUNNING, **record):
    usual = {"agent": True, "replaces_workers": True, "renumbers_workers": True, "replaces_lead": True}
    workers = replace(child(), workers=2, parallelism=2)
    return replace(job(*pods, children=[workers], **usual | record), agent=agent)


def plan_of(attempt=None, target=None, **params):
    spec = parse_job(None, {"kind": "mpi", "image": "image", "command": "true"} | params, Path())
    return render(spec, tracking.Attempt(job_id="a" * 32, **attempt or {}), target or Target("native", "ns"))


@pytest.mark.parametrize(
    ("options", "replaced"),
    [
        ({}, (True, True, True)),
        ({"attempt": {"restarts": 3}}, (True, True, True)),
        ({"scheduling": {"kueue": "team"}}, (True, True, True)),
        ({"launcher": {"node_name": "one"}}, (True, True, False)),
        ({"target": Target("native", "ns", has_success_policy=False)}, (True, False, False)),
        ({"workers": 5001}, (True, False, False)),
        ({"attempt": {"restarts": 3}, "max_restarts": 3}, (False, False, False)),
        ({"backoff_limit": 1}, (False, False, False)),
        ({"target": Target("kubeflow", "ns")}, (False, False, False)),
    ],
    ids=str,
)
def test_which_pods_get_successors(options, replaced):
    record = plan_of(**options).record
    assert (record.replaces_workers, record.renumbers_workers, record.replaces_lead) == replaced


@pytest.mark.parametrize("backend", ["native", "kubeflow"])
def test_a_node_is_avoided_by_a_blocker_and_the_jobs_own_pods_are_unchanged(backend):
    target = Target(backend, "ns", container_minimum={"cpu": "50m"})
    plan = plan_of({"avoid_nodes": ("bad",)}, target, resources_per_worker={"gpu": 8})

    (blocker,) = plan.blockers
    pod = blocker["spec"]["template"]
    (term,) = pod["spec"]["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    assert pod["spec"]["nodeName"] == "bad"
    assert term["labelSelector"] == {"matchLabels": {tracking.JOB: plan.root["metadata"]["name"]}}
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"cpu": "50m", "memory": "16Mi"}
    assert {tracking.JOB, tracking.ROLE}.isdisjoint(pod["metadata"]["labels"])
    assert "affinity" not in str(plan.manifests)


def parallelism(snapshot, at=NOW):
    return [wanted for _, wanted in healing.wanted_parallelism(snapshot, T0 + at)]


REFUSED = replace(W1, phase="Failed", node_fault="OutOfcpu", main=replace(W1.main, state="waiting"))
PARALLELISM = {
    "all is well": ((W0, W1), 2),
    "a worker saves": ((W0, evicted(W1, NOW)), 3),
    "its successor is there": ((W0, evicted(W1, NOW), W2), 2),
    "it has asked for one itself": ((W0, exited(W1, events.SUCCESSOR_EXIT, NOW)), 2),
    "its index is backing off": ((W0, REFUSED), 3),
    "a dead node keeps a pod": ((W0, marked(deleted(W1, NOW - 40), NOW), W2), 3),
    "that node is back": ((W0, exited(deleted(W1, NOW - 40), 137, NOW), W2), 2),
}


@pytest.mark.parametrize("case", PARALLELISM)
def test_the_parallelism_makes_room_for_successors(case):
    workers, wanted = PARALLELISM[case]
    assert parallelism(renumbering(LEAD, *workers)) == [wanted]
    assert not assess(renumbering(LEAD, *workers), T0 + NOW).state.terminal


def test_no_room_is_made_without_the_agent_or_under_kueue():
    assert parallelism(renumbering(LEAD, W0, evicted(W1, NOW), agent=None)) == [2]
    assert parallelism(renumbering(LEAD, W0, evicted(W1, NOW), pod_group="team")) == []


@pytest.mark.parametrize("agent", [RUNNING, None])
def test_a_lead_gets_its_grace_period_to_hand_over_and_no_start_limit_follows(agent):
    taken = evicted(LEAD, NOW)
    handed_over = exited(taken, events.SUCCESSOR_EXIT, NOW + 2, events.HANDED_OVER)
    gone = renumbering(W0, W1, agent=agent)
    gone = replace(gone, root=replace(gone.root, failed_indexes=(0,)))

    for snapshot in (
        renumbering(taken, W0, W1, agent=agent),
        renumbering(handed_over, W0, W1, agent=agent),
        gone,
        renumbering(pending("launcher", 1, created=NOW + 3), W0, W1, agent=agent),
    ):
        assert assess(snapshot, T0 + NOW + 30).state == "Running"
    assert assess(renumbering(taken, W0, W1, agent=agent), T0 + NOW + 40).state == "Disrupted"


def test_a_queues_preemption_ends_the_attempt_although_each_pod_asks_for_a_successor():
    mark = holds("TerminationTarget", NOW, "Preempted")
    pods = (replace(deleted(pod, NOW), disruption=mark, queued=True) for pod in (LEAD, W0, W1))
    lead, *workers = (exited(pod, events.SUCCESSOR_EXIT, NOW + 1, events.HANDED_OVER) for pod in pods)

    assert assess(renumbering(lead, *workers, pod_group="team"), T0 + NOW + 2).cause == "suspension"


@pytest.mark.parametrize(("code", "state"), [(0, "Succeeded"), (7, "Failed")])
def test_the_workers_that_their_job_stops_at_the_end_are_no_disruption(code, state):
    released = exited(W0, 0, NOW, events.RELEASED)
    stopped = exited(deleted(W1, NOW + 1), events.SUCCESSOR_EXIT, NOW + 2, events.TERMINATED)

    status = status_at(renumbering(exited(LEAD, code, NOW + 3), released, stopped, agent=None), NOW + 10)

    assert (status.state, status.will_restart) == (state, False)


@pytest.mark.parametrize(("word", "lost"), [(events.LEAD_LOST, "lead"), (events.TERMINATED, None)])
def test_one_workers_report_of_a_lost_lead_needs_those_of_the_workers_that_it_has_stopped(word, lost):
    first = exited(W0, 0, NOW, events.LEAD_LOST)
    second = exited(deleted(W1, NOW + 1), events.SUCCESSOR_EXIT, NOW + 1, word)

    assert assess(renumbering(LEAD, first, second), T0 + NOW + 2).lost_node == lost
    assert assess(renumbering(LEAD, first, second), T0 + NOW + 61).state == "Disrupted"


def test_a_worker_that_runs_out_of_memory_fails_the_job_although_its_job_would_make_it_again():
    killed = exited(W1, 137, NOW, reason="OOMKilled")

    verdict = assess(renumbering(LEAD, W0, killed), T0 + NOW + 1)

    assert (verdict.cause, verdict.pod.name) == ("program", W1.name)


def test_the_workers_that_their_job_has_deleted_still_count_and_can_still_be_blamed():
    culprit = events.Culprit(1, W1.name, 7)
    told = events.Verdict(events.EXIT, exit_code=7, culprit=culprit, nodes={W1.name: W1.node})
    gpus = plan_of(workers=2, resources_per_worker={"gpu": 4}).record.gpus
    snapshot = renumbering(exited(LEAD, 7, NOW), exited(W0, 0, NOW, events.RELEASED), agent=None, gpus=gpus)
    complete = replace(snapshot.children[0], conditions=(holds("SuccessCriteriaMet", NOW),))
    snapshot = replace(snapshot, children=(complete,))
    informed = replace(snapshot, agent=replace(RUNNING, phase=events.ENDED, verdict=told))

    report = diagnose(informed, assess(informed, T0 + NOW + 60), {})

    assert (report.rank, report.pod, report.node) == (1, W1.name, W1.node)
    assert status_at(snapshot, NOW + 60).gpu_seconds == 8 * (NOW - 5)
