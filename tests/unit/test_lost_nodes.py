"""Verdicts on dead and faulty nodes, from pods as the API server shows them and on a clock of our own."""

from dataclasses import replace
from datetime import UTC, datetime
from itertools import product

import pytest

from airflow_mpi_provider.agent import events as agent_events
from airflow_mpi_provider.agent.events import AgentState, Fault
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.job.stored.status import Cause, State
from airflow_mpi_provider.kubernetes.backend import decode
from airflow_mpi_provider.kubernetes.states import cleanup, healing, nodes
from airflow_mpi_provider.kubernetes.states.assess import Timers, assess
from airflow_mpi_provider.kubernetes.states.snapshot import Container, JobObject
from airflow_mpi_provider.runner.status_tracker import StatusTracker
from tests.support.snapshots import NAME, T0, deleted, evicted, exited, holds, job, pending, running

LEAD = running("launcher", node="lead")
W0 = running("worker", 0, owner=f"{NAME}-worker")
W1 = running("worker", 1, owner=f"{NAME}-worker")
HEALS = {"agent": True, "replaces_workers": True}
CUT = 1000


def marked(pod, at):
    return replace(pod, node_lost_at=T0 + at)


def status_at(snapshot, seconds):
    tracker = StatusTracker(snapshot)
    verdict = assess(snapshot, T0 + seconds)
    tracker.note(snapshot, verdict, T0 + seconds)
    return tracker.status(snapshot, verdict, T0 + seconds)


def first_end(view):
    """The second at which ``view(second)`` first has a verdict, and its status."""
    ends = (second for second in range(CUT, CUT + 1000) if assess(view(second), T0 + second).state.terminal)
    second = next(ends)
    return second - CUT, status_at(view(second), second)


@pytest.mark.parametrize("record", [HEALS, {"agent": True}, HEALS | {"clean_pod_policy": "None"}, {}])
@pytest.mark.parametrize("cuts", list(product([0, 4], [None, 0, 4], [None, 0, 4])), ids=str)
def test_a_lead_that_is_lost_with_any_of_its_workers_restarts_within_a_minute_of_the_last(cuts, record):
    reports = record.get("agent") and "clean_pod_policy" not in record

    def view(now):
        def seen(pod, cut):
            if cut is not None:
                return marked(pod, CUT + cut + 50) if now >= CUT + cut + 50 else pod
            ended_at = CUT + cuts[0] + 17
            return exited(pod, 0, ended_at, agent_events.LEAD_LOST) if reports and now >= ended_at else pod

        return job(*map(seen, (LEAD, W0, W1), cuts), **{"clean_pod_policy": "All"} | record)

    after, status = first_end(view)

    dead = {pod.node for pod, cut in zip((LEAD, W0, W1), cuts, strict=True) if cut is not None}
    assert after <= max(cut or 0 for cut in cuts) + 60
    assert (status.cause, status.will_restart) == (Cause.DISRUPTION, True)
    assert "lead" in status.avoid_nodes
    assert set(status.avoid_nodes) <= dead
    assert status.lost_seconds >= 17


@pytest.mark.parametrize("kind", ["mxnet", "pytorch"])
@pytest.mark.parametrize("lost", [each for each in product([False, True], repeat=3) if any(each)], ids=str)
def test_without_the_agent_any_marked_pod_restarts_the_job(kind, lost):
    lead = running("scheduler" if kind == "mxnet" else "master", node="lead")
    pods = [marked(pod, CUT) if is_lost else pod for pod, is_lost in zip((lead, W0, W1), lost, strict=True)]
    snapshot = job(*pods, kind=kind)

    due = assess(snapshot, T0 + CUT).recheck_at

    status = status_at(snapshot, due - T0)
    assert (due - T0, status.will_restart) == (CUT + 5, True)
    assert set(status.avoid_nodes) == {pod.node for pod in pods if pod.node_lost_at}


def test_the_successor_of_an_evicted_worker_does_not_vouch_for_a_lead_that_it_never_reached():
    successor = running("worker", 0, since=CUT + 11, created=CUT + 10)
    snapshot = job(marked(LEAD, CUT + 54), successor, pods={"launcher": 1, "worker": 1}, **HEALS)
    assert status_at(snapshot, CUT + 64).will_restart


@pytest.mark.parametrize("workers", [(W0, W1), (exited(W0, 0, CUT + 20, "released"), W1)])
def test_a_lead_whose_kubelet_alone_is_down_is_waited_for_but_not_for_ever(workers):
    after, status = first_end(lambda _: job(marked(LEAD, CUT), *workers, clean_pod_policy="All", **HEALS))
    assert (after, status.cause) == (300, Cause.DISRUPTION)


def test_a_worker_that_has_lost_the_lead_is_never_blamed():
    _, status = first_end(lambda _: job(LEAD, exited(W0, 0, CUT, agent_events.LEAD_LOST), W1, agent=True))
    assert (status.cause, status.avoid_nodes) == (Cause.DISRUPTION, ())


def in_phase(snapshot, phase):
    faults = (Fault(cause="disruption", reason="a pod was evicted", restart=0, began_at=T0 + 50, at=T0 + 50),)
    return replace(snapshot, agent=AgentState(phase=phase, started_at=T0 + 5, faults=faults))


@pytest.mark.parametrize(
    ("worker", "due"),
    [
        (pending("worker", 1, unreported_since=T0 + CUT), CUT + 60),
        (evicted(W1, CUT), CUT + 60),
        (marked(evicted(W1, CUT), CUT + 45), CUT + 45),
    ],
    ids=["given to a dead node", "evicted from one", "evicted, and then marked"],
)
def test_a_worker_that_nobody_else_will_replace_is_replaced(worker, due):
    snapshot = in_phase(job(LEAD, W0, worker, **HEALS), "restarting")
    assert assess(snapshot, T0 + CUT + 1).recheck_at == T0 + due
    assert [healing.to_replace(snapshot, T0 + now) for now in (due - 1, due)] == [[], [worker]]
    assert assess(snapshot, T0 + due).state is State.RUNNING
    successor = JobObject("successor", "uid", T0 + due, hostname=worker.hostname)
    assert healing.to_replace(replace(snapshot, children=(successor,)), T0 + due) == []


def test_a_marked_worker_that_the_agent_still_hears_stays():
    snapshot = in_phase(job(LEAD, W0, marked(W1, CUT), **HEALS), "running")
    assert healing.to_replace(snapshot, T0 + CUT + 200) == []
    assert assess(snapshot, T0 + CUT + 200).state is State.RUNNING


def test_a_lead_that_was_given_to_a_dead_node_restarts_the_job():
    lead = pending("launcher", node="lead", unreported_since=T0 + CUT)
    after, status = first_end(lambda _: job(lead, W0, W1, limits=tracking.Limits(), **HEALS))
    assert (after, status.will_restart, status.avoid_nodes) == (60, True, ("lead",))


def stamp(seconds):
    return f"{datetime.fromtimestamp(T0 + seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


def condition(kind, status, at, reason=""):
    return {"type": kind, "status": str(status), "lastTransitionTime": stamp(at), "reason": reason}


def decoded(role, status):
    metadata = {"name": f"{NAME}-{role}-1", "uid": "decoded", "creationTimestamp": stamp(0)}
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "checkpoints"}}]
    spec = {"nodeName": "bad", "restartPolicy": "Never", "containers": [{"name": "main"}], "volumes": volumes}
    status = {"conditions": [condition("PodScheduled", True, 40)]} | status
    labels = {tracking.ROLE: role}
    return decode.pod({"metadata": metadata | {"labels": labels}, "spec": spec, "status": status})


def start_error(message):
    ended = {"exitCode": 128, "reason": "StartError", "message": message, "finishedAt": stamp(41)}
    ended["startedAt"] = "1970-01-01T00:00:00Z"
    return {"phase": "Failed", "containerStatuses": [{"name": "main", "state": {"terminated": ended}}]}


NODE_FAULTS = [
    *(
        {"phase": "Failed", "reason": reason, "message": "Allocate failed"}
        for reason in ("UnexpectedAdmissionError", "OutOfnvidia.com/gpu", "TopologyAffinityError")
    ),
    {"phase": "Failed", "reason": "Evicted", "message": "Pod was rejected: The node had condition: [Disk]"},
    start_error("nvidia-container-cli: detection error: nvml error: gpu is lost: unknown"),
    start_error("nvidia-container-cli: device error: GPU-4cf8: unknown device: unknown"),
    start_error("failed to generate spec: lstat /dev/nvidia3: no such file or directory"),
]


@pytest.mark.parametrize("status", NODE_FAULTS)
def test_a_pod_that_its_node_cannot_run_goes_to_another(status):
    worker = decoded("worker", status)
    healing_job = job(LEAD, W0, worker, **HEALS)
    assert healing.to_replace(healing_job, T0 + 42) == [worker]
    assert status_at(healing_job, 42).state is State.STARTING

    for snapshot in (job(LEAD, W0, worker), job(decoded("launcher", status), W0, W1, **HEALS)):
        ended = status_at(snapshot, 42)
        assert (ended.cause, ended.will_restart, ended.avoid_nodes) == (Cause.DISRUPTION, True, ("bad",))


def test_a_worker_that_is_refused_again_and_again_uses_up_the_restarts():
    earlier = [JobObject(f"successor-{n}", "uid", T0 - 1, hostname=W1.hostname) for n in range(3)]
    snapshot = job(LEAD, W0, decoded("worker", NODE_FAULTS[1]), children=earlier, **HEALS)
    assert healing.to_replace(snapshot, T0 + 42) == []
    assert status_at(snapshot, 42).cause is Cause.DISRUPTION


def test_a_refused_worker_that_was_replaced_does_not_excuse_a_bug():
    refused = decoded("worker", NODE_FAULTS[0]).as_deleted(T0)
    snapshot = job(exited(LEAD, 7, 50), W0, refused, running("worker", 1), **HEALS)
    assert status_at(snapshot, 60).cause is Cause.PROGRAM


@pytest.mark.parametrize(
    "message",
    [
        'exec: "trian": executable file not found in $PATH',
        "nvidia-container-cli: requirement error: unsatisfied condition: cuda>=13.0",
    ],
)
def test_a_start_error_of_the_image_is_the_job_s_own(message):
    status = status_at(job(LEAD, W0, decoded("worker", start_error(message)), **HEALS), 42)
    assert (status.cause, status.will_restart, status.avoid_nodes) == (Cause.PROGRAM, False, ())


def unready(reason):
    conditions = [condition("Ready", False, 50, reason), condition("ContainersReady", True, 5)]
    main = {"name": "main", "state": {"running": {"startedAt": stamp(5)}}}
    return decoded("worker", {"phase": "Running", "conditions": conditions, "containerStatuses": [main]})


def test_volcano_s_eviction_is_no_dead_node_and_is_waited_for():
    worker = deleted(unready("Evict"), 50)
    status = status_at(job(LEAD, W0, worker), 51)
    assert "was evicted" in status.reason
    assert (status.will_restart, status.avoid_nodes) == (True, ())
    assert not cleanup.stuck_terminating(worker, T0 + 70)
    assert cleanup.stuck_terminating(deleted(unready(""), 50), T0 + 70)


def test_the_volume_of_a_pod_on_a_dead_node_is_named():
    assert "Node bad does not answer, and keeps the volume of claim checkpoints" in nodes.held_claims(
        [unready("")]
    )


def ended_in_init(code, at):
    init = Container("fetch", "terminated", exit_code=code, finished_at=T0 + at)
    return deleted(replace(pending("worker", 1), phase="Failed", init=(init,)), 50)


@pytest.mark.parametrize("record", [{}, HEALS])
@pytest.mark.parametrize(
    ("worker", "cause"),
    [
        (deleted(replace(pending("worker", 1), phase="Failed"), 50), Cause.DISRUPTION),
        (ended_in_init(1, 51), Cause.DISRUPTION),
        (ended_in_init(137, 49), Cause.DISRUPTION),  # The kubelet has stamped the deletion anew.
        (ended_in_init(1, 40), Cause.PROGRAM),
    ],
)
def test_a_worker_that_is_deleted_before_it_starts(worker, cause, record):
    assert status_at(job(LEAD, W0, worker, **record), 60).cause is cause


def test_a_worker_that_went_unwatched_is_missed_at_once_unless_it_has_a_successor():
    workers = JobObject(f"{NAME}-worker", "uid", T0, failed_indexes=(1,))
    successor = JobObject("successor", "uid", T0 + 9, hostname=W1.hostname)
    failed = replace(successor, conditions=(holds("Failed", 20),))
    states = [
        status_at(job(LEAD, W0, children=children, **HEALS), 60).state
        for children in ([workers], [workers, successor], [workers, failed])
    ]
    assert states == [State.DISRUPTED, State.STARTING, State.DISRUPTED]


@pytest.mark.parametrize(
    "lead", [exited(LEAD, 143, 700, f"worker-missing {W1.name}"), evicted(LEAD, 40)], ids=["late", "early"]
)
def test_a_new_attempt_has_its_own_start_clock_after_a_long_wait_for_a_worker(lead):
    tracker = StatusTracker(job())
    for pod, second in ((LEAD, 60), (lead, 710)):
        snapshot = in_phase(job(pod, W0, **HEALS), "restarting")
        verdict = assess(snapshot, T0 + second)
        tracker.note(snapshot, verdict, T0 + second)
    status = tracker.status(snapshot, verdict, T0 + 710)
    assert status.will_restart
    saved = tracker.progress(status, "", {}, None).model_dump_json()
    new = job(pending("launcher", created=711), restarts=1, **HEALS)
    new = replace(new, root=replace(new.root, created_at=T0 + 711, progress=saved))

    tracker = StatusTracker(new)
    for second in (712, 713):
        verdict = assess(new, T0 + second, Timers(starting_since=tracker.starting_since(new, T0 + second)))
        tracker.note(new, verdict, T0 + second)
        assert (verdict.state, verdict.recheck_at) == (State.STARTING, T0 + 711 + 600)
