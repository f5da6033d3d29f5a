"""Verdicts, clocks and clean-up, for snapshots that are written out by hand."""

from dataclasses import replace

import pytest

from airflow_mpi_provider import exceptions
from airflow_mpi_provider.agent import events as agent_events
from airflow_mpi_provider.job.stored.status import Cause, FailureReport, State, Status
from airflow_mpi_provider.job.stored.tracking import Limits
from airflow_mpi_provider.kubernetes.states import cleanup
from airflow_mpi_provider.kubernetes.states.assess import Timers, assess
from airflow_mpi_provider.kubernetes.states.snapshot import Condition, Container, Event, Verdict
from airflow_mpi_provider.runner.status_tracker import MAX_PODS, MAX_STEPS, StatusTracker
from tests.support.snapshots import (
    EVICTED_BY_POLICY,
    LAUNCHER,
    NAME,
    T0,
    WORKERS,
    child,
    deleted,
    evicted,
    exited,
    holds,
    job,
    pending,
    resumed,
    running,
)

W0, W1 = WORKERS
SCHEDULER = running("scheduler")
BACKOFF = holds("Failed", 52, "BackoffLimitExceeded", "Job has reached the specified backoff limit")


def at(seconds, snapshot, **clocks):
    return assess(snapshot, T0 + seconds, Timers(**clocks) if clocks else None)


def warning(kind, name, reason, message):
    return Event(kind, name, reason, message, T0 + 1)


SUCCESSES = {
    "the launcher exits before its Job says so": job(exited(LAUNCHER, 0, 50), *WORKERS),
    "Succeeded and Running both hold": job(conditions=[holds("Succeeded", 50), holds("Running", 51)]),
    "a sidecar never exits": job(
        replace(exited(LAUNCHER, 0, 50), phase="Running", sidecars=(Container("proxy", "running"),)), *WORKERS
    ),
    "it is deleted after its end": job(exited(LAUNCHER, 0, 50), root={"deleting": True}),
    "a worker is evicted after its end": job(exited(LAUNCHER, 0, 50), W0, evicted(W1, 51)),
    "the controller removes the workers in the same second": job(exited(LAUNCHER, 0, 50), deleted(W0, 50)),
    "an in-cluster retry succeeds": job(
        exited(LAUNCHER, 1, 20), exited(running("launcher", since=31, created=30), 0, 50), backoff_limit=1
    ),
    "an elastic job loses a worker": job(exited(LAUNCHER, 0, 50), W0, evicted(W1, 20), elastic=True),
    "MXNet's scheduler and workers exit, and its server does not": job(
        *(exited(pod, 0, 50) for pod in (SCHEDULER, *WORKERS)), running("server"), kind="mxnet"
    ),
}


@pytest.mark.parametrize("case", SUCCESSES)
def test_success(case):
    verdict = at(60, SUCCESSES[case])
    assert (verdict.state, verdict.finished_at) == (State.SUCCEEDED, T0 + 50)


def told(snapshot, **state):
    """The agent has judged that a rank exited with 100."""
    verdict = agent_events.Verdict(agent_events.EXIT, exit_code=100)
    return replace(snapshot, agent=agent_events.AgentState("running", at=T0 + 45, verdict=verdict, **state))


FAILURES = {
    "the lead is evicted while the other ranks save": (
        told(job(evicted(LAUNCHER, 50), *WORKERS), failed_at=T0 + 40),
        "exited with code 100",
    ),
    "the lead is deleted while they save, and has ended": (
        told(job(deleted(exited(LAUNCHER, 100, 55), 50), *WORKERS), failed_at=T0 + 40),
        "exited with code 100",
    ),
    "the lead's Job reports an eviction that came while they saved": (
        told(
            job(
                evicted(exited(LAUNCHER, 100, 55), 50),
                conditions=[holds("Failed", 56, "PodFailurePolicy", EVICTED_BY_POLICY)],
            ),
            failed_at=T0 + 40,
        ),
        "exited with code 100",
    ),
    "a worker that nothing replaces is evicted while they save": (
        told(job(LAUNCHER, W0, evicted(W1, 50)), failed_at=T0 + 40),
        "exited with code 100",
    ),
    "the lead has gone, and its Job quotes its own exit code": (
        job(
            W0,
            evicted(W1, 50),
            conditions=[
                holds("Failed", 56, "PodFailurePolicy", "failed with exit code 9 matching FailJob rule")
            ],
            agent=True,
        ),
        "exit code 9",
    ),
    "a process of the lead's outlives SIGKILL": (
        told(job(LAUNCHER, *WORKERS), stuck=(LAUNCHER.name,)),
        "exited with code 100",
    ),
    "the launcher exits 3": (job(exited(LAUNCHER, 3, 50), *WORKERS), "launcher-0 exited with code 3"),
    "a bug, then an eviction": (job(exited(LAUNCHER, 3, 40), W0, evicted(W1, 50)), "exited with code 3"),
    "MXJob says Succeeded, but a worker exited 1": (
        job(
            *(exited(SCHEDULER, 0, 50), exited(W0, 0, 50), exited(W1, 1, 50)),
            conditions=[holds("Succeeded", 51)],
            kind="mxnet",
            backend="kubeflow",
        ),
        f"worker pod {W1.name} exited with code 1",
    ),
    "MXNet's server dies and the others hang": (
        job(SCHEDULER, *WORKERS, exited(running("server"), 2, 50), kind="mxnet"),
        "server-0 exited with code 2",
    ),
    "a worker takes the launcher with it": (
        job(exited(LAUNCHER, 143, 50, "worker-lost w"), W0, exited(W1, 137, 51, reason="OOMKilled")),
        f"{W1.name} exited with code 137 (OOMKilled)",
    ),
    "two workers fail in one second, and their Job deletes one with its log": (
        job(LAUNCHER, deleted(exited(W0, 1, 50), 52), exited(W1, 1, 50)),
        f"{W1.name} exited with code 1",
    ),
    "the worker that their Job deletes had failed first": (
        job(LAUNCHER, deleted(exited(W0, 1, 49), 52), exited(W1, 1, 50)),
        f"{W0.name} exited with code 1",
    ),
    "an init container fails": (
        job(replace(pending("launcher"), init=(Container("code", "terminated", exit_code=128),))),
        "init container code of launcher pod",
    ),
    "only the condition is left": (job(conditions=[BACKOFF]), "BackoffLimitExceeded"),
    "the Job deletes a launcher that has crashed too often": (
        job(deleted(replace(LAUNCHER, restartable=True), 52), conditions=[BACKOFF]),
        "BackoffLimitExceeded",
    ),
    "the workers are deleted in the second of the failure": (
        job(deleted(W0, 52), conditions=[BACKOFF], backend="kubeflow"),
        "BackoffLimitExceeded",
    ),
    "the failed worker is gone, and its Job has since deleted the other": (
        job(
            SCHEDULER,
            exited(deleted(W1, 50), 143, 51, agent_events.TERMINATED),
            children=[child(replace(BACKOFF, type="FailureTarget", at=T0 + 50), BACKOFF)],
            kind="mxnet",
        ),
        "BackoffLimitExceeded",
    ),
    "the launcher vanished unwatched, after the failure": (
        job(LAUNCHER.as_deleted(T0 + 59), conditions=[BACKOFF]),
        "BackoffLimitExceeded",
    ),
    "both conditions hold": (job(conditions=[BACKOFF, holds("Succeeded", 53)]), "BackoffLimitExceeded"),
    "in-cluster retries are used up": (
        job(exited(LAUNCHER, 1, 20), exited(running("launcher", created=30), 4, 50), backoff_limit=1),
        "exited with code 4",
    ),
}


@pytest.mark.parametrize("case", FAILURES)
def test_the_program_is_blamed(case):
    snapshot, words = FAILURES[case]
    verdict = at(60, snapshot)
    assert (verdict.state, verdict.cause) == (State.FAILED, Cause.PROGRAM)
    assert words in verdict.reason


DISRUPTIONS = {
    "a rank fails as the lead is evicted": (
        told(job(evicted(LAUNCHER, 50), *WORKERS), failed_at=T0 + 49),
        "was evicted",
    ),
    "eviction": (job(LAUNCHER, W0, evicted(W1, 50)), f"{W1.name} on node node-1 was evicted"),
    "preemption": (job(LAUNCHER, W0, evicted(W1, 50, "PreemptionByScheduler")), "was preempted"),
    "node loss": (job(LAUNCHER, W0, evicted(W1, 50, "DeletionByTaintManager")), "lost its node"),
    "deletion without a mark": (job(LAUNCHER, W0, deleted(W1, 50)), "was deleted"),
    "the launcher fails because of it": (job(exited(LAUNCHER, 1, 52), W0, evicted(W1, 50)), "was evicted"),
    "the program saves and exits 0": (job(exited(LAUNCHER, 0, 52), W0, evicted(W1, 50)), "was evicted"),
    "the Job counts an evicted launcher's 0 as success": (
        job(exited(evicted(LAUNCHER, 50), 0, 52), *WORKERS, conditions=[holds("Complete", 53)]),
        "was evicted",
    ),
    "a dead node is noticed after the failure": (
        job(exited(LAUNCHER, 1, 20), W0, replace(W1, node_lost_at=T0 + 55)),
        "stopped answering",
    ),
    "MPIJobEvicted": (job(conditions=[holds("Failed", 50, "MPIJobEvicted")], backend="kubeflow"), "evicted"),
    "only the workers' Job remembers": (
        job(exited(LAUNCHER, 1, 50), children=[child(holds("Failed", 52, "", EVICTED_BY_POLICY))]),
        "evicted",
    ),
    "only the launcher remembers": (
        job(exited(LAUNCHER, 143, 50, "worker-terminated w-1"), conditions=[BACKOFF]),
        "worker w-1 was evicted or deleted",
    ),
    "the Job fails in the second that its launcher is deleted, which is still saving": (
        job(deleted(LAUNCHER, 52), *WORKERS, children=[child(BACKOFF)], backend="kubeflow"),
        f"{LAUNCHER.name} on node node-0 was deleted",
    ),
    "only events remember the launcher, which vanished while the watch was cut": (
        replace(job(LAUNCHER.as_deleted(T0 + 59), conditions=[BACKOFF]), lost_pod=LAUNCHER.name),
        f"{LAUNCHER.name} was evicted or deleted",
    ),
    "the kubelet has stamped a worker's deletion anew": (
        job(
            exited(LAUNCHER, 143, 52, "worker-terminated w-1"), exited(deleted(W1, 54), 143, 53, "terminated")
        ),
        "worker w-1 was evicted or deleted",
    ),
    "the launcher is deleted in the second of its release, before it has started": (
        job(deleted(replace(pending("launcher"), phase="Failed"), 1), conditions=[resumed(1), BACKOFF]),
        "was deleted",
    ),
    "the launcher was made a second before its release was stamped": (
        job(exited(deleted(LAUNCHER, 50), 143, 51), *WORKERS, conditions=[resumed(1), BACKOFF]),
        "was deleted",
    ),
}


@pytest.mark.parametrize("case", DISRUPTIONS)
def test_the_cluster_is_blamed(case):
    snapshot, words = DISRUPTIONS[case]
    verdict = at(60, snapshot)
    assert (verdict.state, verdict.cause) == (State.DISRUPTED, Cause.DISRUPTION)
    assert words in verdict.reason


UNDECIDED = {
    "MXJob says Succeeded while a worker runs": job(
        exited(SCHEDULER, 0, 50), exited(W0, 0, 50), W1, conditions=[holds("Succeeded", 51)], kind="mxnet"
    ),
    "a false condition": job(LAUNCHER, *WORKERS, conditions=[Condition("Complete", False, T0 + 50)]),
    "an in-cluster retry is due": job(exited(LAUNCHER, 1, 50), *WORKERS, backoff_limit=1),
    "the workers end just before the launcher": job(LAUNCHER, exited(W0, 0, 59), exited(W1, 0, 59)),
    "the controller has yet to say why it deletes": job(LAUNCHER, W0, deleted(W1, 59)),
    "a worker went without a word": job(exited(LAUNCHER, 143, 50, "worker-lost w-1"), *WORKERS),
}


@pytest.mark.parametrize("case", UNDECIDED)
def test_no_verdict_yet(case):
    assert at(60, UNDECIDED[case]).state is State.RUNNING


@pytest.mark.parametrize("case", list(UNDECIDED)[3:])
def test_an_open_verdict_is_decided_at_its_recheck_time(case):
    due = at(60, UNDECIDED[case]).recheck_at
    assert assess(UNDECIDED[case], due).state.terminal


@pytest.mark.parametrize("launcher", [LAUNCHER, pending("launcher"), replace(LAUNCHER, node_lost_at=T0 + 40)])
def test_released_workers_are_not_blamed_while_the_launchers_status_is_late(launcher):
    snapshot = job(launcher, *(exited(pod, 0, 50, "released") for pod in WORKERS))
    assert not at(300, snapshot).state.terminal


def by_the_kubelet(pod, at, message):
    mark = holds("DisruptionTarget", at, "TerminationByKubelet", message)
    return replace(pod, disruption=mark, reason="Evicted", message=message)


def test_the_kubelets_mark_counts_though_it_comes_after_the_exit():
    shut_down = by_the_kubelet(
        exited(W1, 137, 50), 58, "Pod was terminated in response to imminent node shutdown."
    )

    assert at(60, job(exited(LAUNCHER, 1, 51), W0, shut_down)).cause is Cause.DISRUPTION


@pytest.mark.parametrize("backend", ["native", "kubeflow"])
def test_a_worker_past_its_own_storage_limit_has_failed(backend):
    message = 'Usage of EmptyDir volume "scratch" exceeds the limit "1Mi". '
    full = replace(exited(W1, 143, 50, "terminated"), reason="Evicted", message=message)
    lead = exited(LAUNCHER, 143, 51, f"worker-terminated {W1.name}")

    verdict = at(60, job(lead, W0, full, backend=backend, conditions=[holds("Failed", 51, "Evicted")]))

    assert (verdict.state, verdict.cause, verdict.pod) == (State.FAILED, Cause.PROGRAM, full)


def test_time_spent_starting_adds_up_when_a_queue_keeps_taking_the_job_back():
    starting = job(pending("launcher", created=1000), conditions=[resumed(1000)])

    assert at(1010, starting, starting_since=T0 + 1000).state is State.STARTING
    assert at(1010, starting, starting_since=T0 + 400).cause is Cause.START_TIMEOUT


def test_a_job_that_vanishes_has_failed():
    before = job(LAUNCHER, *WORKERS)
    gone = replace(before, root=None, pods=())
    for snapshot in (gone, gone.with_deleted_from(before, T0 + 60)):
        verdict = at(60, snapshot)
        assert (verdict.cause, verdict.reason) == (Cause.DELETED, "the job was deleted before it ended")


def test_someone_elses_job_ends_when_its_controller_says():
    theirs = job(exited(LAUNCHER, 1, 50), W0, evicted(W1, 55), backend="kubeflow")
    theirs = replace(
        theirs, ref=theirs.ref.model_copy(update={"ours": False}), root=replace(theirs.root, record=None)
    )
    assert at(1e6, theirs).state is State.RUNNING
    assert at(60, replace(theirs, root=replace(theirs.root, conditions=(BACKOFF,)))).cause is Cause.PROGRAM


def test_an_hour_in_a_queue_is_no_start_timeout():
    queued = job(conditions=[holds("Suspended", 0)], root={"suspended": True, "queue": "gpus"})
    assert at(3600, queued) == Verdict(State.QUEUED, "waiting to be admitted by queue gpus")
    # Until the controller stamps the admission, the clock has not started.
    assert at(3600, job(conditions=[holds("Suspended", 0)])).state is State.STARTING
    admitted = job(pending("launcher"), conditions=[resumed(3600)])
    assert at(4199, admitted).recheck_at == T0 + 4200
    assert at(4200, admitted).cause is Cause.START_TIMEOUT


def test_the_queued_limit():
    queued = job(conditions=[holds("Suspended", 0)], root={"suspended": True}, limits=Limits(queued=60))
    assert (at(59, queued).state, at(60, queued).cause) == (State.QUEUED, Cause.QUEUED_TIMEOUT)


def test_a_new_supervisor_counts_from_the_true_start():
    old = job(LAUNCHER, *WORKERS, limits=Limits(start=600, run=36_000))
    assert at(20_000, old) == Verdict(State.RUNNING, started_at=T0 + 5, recheck_at=T0 + 36_005)
    assert at(36_005, old).cause is Cause.RUN_TIMEOUT


def test_the_run_limit_is_summed_over_restarts():
    assert at(10, job(LAUNCHER, *WORKERS, limits=Limits(run=100), run_seconds=80)).recheck_at == T0 + 25


def test_the_clusters_own_deadline_is_a_timeout_and_no_disruption():
    stopped = job(deleted(LAUNCHER, 50), *WORKERS, conditions=[holds("Failed", 50, "DeadlineExceeded")])
    assert at(60, stopped).cause is Cause.RUN_TIMEOUT


def test_stall_counts_only_while_the_log_is_known_to_be_silent():
    quiet = job(LAUNCHER, *WORKERS, limits=Limits(stall=30))
    assert at(1000, quiet).state is State.RUNNING
    assert at(1000, quiet, silent_since=T0 + 980).recheck_at == T0 + 1010
    assert at(1010, quiet, silent_since=T0 + 980).cause is Cause.STALL_TIMEOUT


def test_an_agent_that_waits_for_its_workers_has_not_stalled_until_it_falls_silent_itself():
    waiting = replace(
        job(LAUNCHER, *WORKERS, limits=Limits(stall=3)), agent=agent_events.AgentState("waiting")
    )
    assert at(25, waiting, silent_since=T0 + 10).state is State.RUNNING
    assert at(163, waiting, silent_since=T0 + 10).cause is Cause.STALL_TIMEOUT


@pytest.mark.parametrize("snapshot", [job(root={"suspended": True}), job(), job(LAUNCHER, *WORKERS)])
def test_the_tasks_deadline_holds_in_every_state(snapshot):
    assert at(50, snapshot, deadline=T0 + 50).cause is Cause.DEADLINE


def test_a_success_outweighs_a_limit_that_passed_while_nobody_looked():
    done = job(exited(LAUNCHER, 0, 50), limits=Limits(run=100))
    assert at(5000, done, deadline=T0 + 200).state is State.SUCCEEDED


def test_suspension_is_no_failure():
    going = (exited(deleted(LAUNCHER, 50), 143, 51, "terminated"), deleted(W0, 50), deleted(W1, 50))
    suspended = job(*going, conditions=[holds("Suspended", 50)], root={"suspended": True}, backend="kubeflow")
    assert at(60, suspended).state is State.QUEUED
    assert at(90, job(*going, conditions=[resumed(80)], backend="kubeflow")).state is State.STARTING


def test_a_native_job_whose_workers_left_during_a_suspension_restarts_for_free():
    successor = running("launcher", since=82, created=79)
    snapshot = job(successor, exited(W0, 0, 52), exited(W1, 0, 52), conditions=[resumed(80)], restarts=3)
    status = status_at(snapshot, 90)
    assert (status.cause, status.will_restart) == (Cause.SUSPENSION, True)


@pytest.mark.parametrize("launcher", [running("launcher", since=1), pending("launcher")])
def test_a_short_job_whose_release_is_stamped_late_is_not_run_again(launcher):
    workers = [exited(running("worker", index, since=1), 0, 2, "released") for index in range(2)]
    assert not at(3, job(launcher, *workers, conditions=[resumed(2)])).state.terminal


UNSCHEDULABLE = Condition("PodScheduled", False, T0, "Unschedulable", "1 Insufficient nvidia.com/gpu")
UNSEEN_JOB = f'admission webhook "mpod.kb.io" denied the request: Job.batch "{NAME}" not found'
PENDING_REASONS = {
    "mpod.kb.io": job(events=[warning("Job", NAME, "FailedCreate", UNSEEN_JOB)]),
    "Insufficient nvidia.com/gpu": job(LAUNCHER, W0, pending("worker", 1, unscheduled=UNSCHEDULABLE)),
    "ErrImagePull": job(pending("launcher", 0, "ErrImagePull", "connection reset")),
    'secret "key" not found': job(
        pending("launcher"), events=[warning("Pod", LAUNCHER.name, "FailedMount", 'secret "key" not found')]
    ),
    "exceeded quota": job(events=[warning("Job", NAME, "FailedCreate", "forbidden: exceeded quota: gpus")]),
    "the controller's log": job(events=[warning("MPIJob", NAME, "FailedCreatePod", "Created worker pod: ")]),
}


@pytest.mark.parametrize("words", PENDING_REASONS)
def test_the_pending_reason_is_given_for_the_wait_and_for_the_timeout(words):
    waiting, late = at(2, PENDING_REASONS[words]), at(600, PENDING_REASONS[words])
    assert (waiting.state, late.cause) == (State.STARTING, Cause.START_TIMEOUT)
    assert words in waiting.reason
    assert words in late.reason


@pytest.mark.parametrize(
    ("snapshot", "cause", "words"),
    [
        (job(pending("launcher", 0, "InvalidImageName", "bad")), Cause.REJECTED, "InvalidImageName"),
        (job(events=[warning("MPIJob", NAME, "ValidationError", "slots")]), Cause.REJECTED, "slots"),
        (job(pending("worker"), backend="kubeflow", gang="volcano"), Cause.CLUSTER, "ignored the request"),
    ],
)
def test_what_cannot_succeed_fails_at_once(snapshot, cause, words):
    verdict = at(2, snapshot)
    assert verdict.cause is cause
    assert words in verdict.reason


def test_an_absent_controller_is_told_from_a_busy_one():
    unanswered = job(backend="kubeflow")
    assert at(29, unanswered).state is State.STARTING
    assert "no controller has seen the job" in at(30, unanswered).reason
    assert at(300, replace(unanswered, controller_seen_at=T0 + 290)).state is State.STARTING


def status_at(snapshot, seconds, report=None):
    tracker, verdict = StatusTracker(snapshot), at(seconds, snapshot)
    tracker.note(snapshot, verdict, T0 + seconds)
    return tracker.status(snapshot, verdict, T0 + seconds, report)


def outcome(cause, **fields):
    return Status(job=job().ref, state=State.FAILED if cause else State.SUCCEEDED, cause=cause, **fields)


@pytest.mark.parametrize(("code", "cause"), [(0, None), (1, Cause.PROGRAM)])
@pytest.mark.parametrize(("policy", "left"), [("All", 0), ("Running", 1), ("None", 3)])
def test_exactly_the_promised_pods_remain(policy, left, code, cause):
    snapshot = job(exited(LAUNCHER, code, 50), W0, exited(W1, 0, 50))
    doomed = cleanup.pods_to_delete(snapshot, cleanup.effective_policy(policy, outcome(cause)))
    assert [pod for pod in snapshot.pods if pod not in doomed] == list(snapshot.pods[:left])


@pytest.mark.parametrize("cause", sorted(set(Cause) - {Cause.PROGRAM}))
def test_a_job_that_did_not_end_by_itself_is_stopped_under_any_policy(cause):
    snapshot = job(LAUNCHER, *WORKERS)
    assert cleanup.pods_to_delete(snapshot, cleanup.effective_policy("None", outcome(cause))) == list(
        snapshot.pods
    )


def test_a_job_that_could_still_start_is_deleted():
    assert cleanup.must_delete(outcome(Cause.START_TIMEOUT), job())
    assert cleanup.must_delete(outcome(Cause.DEADLINE), job())
    assert not cleanup.must_delete(outcome(Cause.DEADLINE, started_at=T0), job(LAUNCHER))
    assert not cleanup.must_delete(outcome(Cause.PROGRAM), job())


def test_clean_up_lets_the_controller_record_the_end_first():
    ended = (exited(LAUNCHER, 0, 50), exited(W0, 0, 50))
    complete = holds("Complete", 52)
    assert not cleanup.is_finishing(job(LAUNCHER, W0))
    assert cleanup.is_finishing(job(*ended))
    assert cleanup.is_finishing(job(*ended, conditions=[complete], children=[child()]))
    assert not cleanup.is_finishing(job(*ended, conditions=[complete], children=[child(complete)]))


def test_a_pod_on_a_dead_node_is_not_waited_for():
    assert [cleanup.stuck_terminating(deleted(W0, 50), T0 + now) for now in (100, 111)] == [False, True]


@pytest.mark.parametrize(
    ("restarts", "sequel"), [(0, "restart 1 of 3 follows"), (3, "no restart is left (3 of 3 used)")]
)
def test_a_disruption_says_which_restart_follows(restarts, sequel):
    status = status_at(
        job(LAUNCHER, evicted(W0, 50), restarts=restarts), 60, FailureReport(headline="Evicted.")
    )
    assert (status.report.headline, status.will_restart) == (f"Evicted; {sequel}", restarts < 3)


def test_a_bug_uses_no_restart():
    assert not status_at(job(exited(LAUNCHER, 1, 50), *WORKERS), 60).will_restart


def test_the_status_of_a_job_that_nobody_watched():
    status = status_at(job(exited(LAUNCHER, 0, 50), *(replace(pod, gpus=4) for pod in WORKERS)), 9000)
    steps = [(step.state, step.at - T0) for step in status.timeline]
    assert steps == [(State.STARTING, 0), (State.RUNNING, 5), (State.SUCCEEDED, 50)]
    assert (status.run_seconds, status.gpu_seconds) == (45, 360)
    assert status.summary()["finished_at"] == "2027-01-15T08:00:50+00:00"


def test_the_status_is_bounded():
    large_job = job(LAUNCHER, *(running("worker", index) for index in range(1000)))
    tracker = StatusTracker(large_job)
    for second in range(200):
        verdict = Verdict([State.QUEUED, State.STARTING][second % 2], "x" * 5000)
        tracker.note(large_job, verdict, T0 + second)
    status = tracker.status(large_job, verdict, T0 + 200)
    assert (len(status.timeline), len(status.pods), status.pod_count) == (MAX_STEPS, MAX_PODS, 1001)
    assert len(status.model_dump_json()) < 25_000


@pytest.mark.parametrize(
    ("cause", "error"),
    [
        (Cause.PROGRAM, exceptions.JobFailedError),
        (Cause.DELETED, exceptions.JobFailedError),
        (Cause.REJECTED, exceptions.InvalidJobError),
        (Cause.CLUSTER, exceptions.ClusterError),
        (Cause.DISRUPTION, exceptions.JobDisruptedError),
        (Cause.STALL_TIMEOUT, exceptions.JobTimeoutError),
        (Cause.DEADLINE, exceptions.JobTimeoutError),
    ],
)
def test_each_cause_has_its_exception(cause, error):
    raised = outcome(cause, report=FailureReport(headline="Why.")).error()
    assert (type(raised), str(raised), raised.job["name"]) == (error, "Why.", NAME)


@pytest.mark.parametrize("state", State)
def test_only_a_success_is_no_error(state):
    assert (Status(job=job().ref, state=state).error() is None) == (state is State.SUCCEEDED)
