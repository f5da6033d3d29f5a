"""One snapshot and the time give one verdict. Every caller that waits for a job gets its verdicts here.

Time limits count from the cluster's timestamps, so they survive a change of supervisor.
"""

from dataclasses import dataclass, replace
from datetime import timedelta

from airflow_mpi_provider.agent import events
from airflow_mpi_provider.agent.events import AgentState
from airflow_mpi_provider.job.stored.status import Cause, Pause, State
from airflow_mpi_provider.job.stored.tracking import Limits
from airflow_mpi_provider.kubernetes.states import capacity, healing, pause
from airflow_mpi_provider.kubernetes.states.nodes import is_marked
from airflow_mpi_provider.kubernetes.states.pending import pending_verdict, running_since
from airflow_mpi_provider.kubernetes.states.snapshot import JobObject, Pod, Snapshot, Verdict
from airflow_mpi_provider.kubernetes.states.termination import (
    next_node_loss,
    over_own_limit,
    termination_verdict,
)

_STOPS_BY_AGENT = {
    events.METRIC: Cause.METRIC,
    events.IDLE: Cause.IDLE_TIMEOUT,
    events.VOLUME: Cause.CLUSTER,
}


@dataclass(frozen=True, slots=True)
class Timers:
    """The times that a snapshot does not show."""

    banked_seconds: float = 0
    """Time spent running in earlier attempts, and before suspensions."""
    silent_since: float | None = None
    """Since when the log has been reachable and silent; None while that is not known."""
    deadline: float | None = None
    starting_since: float | None = None
    """From when the start limit counts, or None if that is not known. It is moved back by the time that the
    job spent starting before a queue suspended it."""


@dataclass(order=True, slots=True)
class _Timeout:
    due: float
    cause: Cause
    reason: str


def assess(snapshot: Snapshot, now: float, timers: Timers | None = None) -> Verdict:
    pods = tuple(pod for pod in snapshot.pods if not _deleted_by_past_suspension(pod, snapshot))
    snapshot = replace(snapshot, pods=pods)
    snapshot = _with_agents_verdict(snapshot)
    current = healing.current(snapshot, now)
    verdict = _end_of_attempt(snapshot, current, now)
    if snapshot.pause and not pause.outweighs_pause(snapshot, verdict):
        return _paused_or_timed_out(snapshot, snapshot.pause, now, timers)
    if verdict is None:
        verdict = _pending_or_timed_out(current, now, timers)
    else:
        verdict = healing.after_last_save(snapshot, _with_agents_stop(snapshot, verdict), now)
        verdict = replace(verdict, started_at=running_since(current))
    if verdict.state.terminal:
        return replace(verdict, finished_at=now) if verdict.finished_at is None else verdict
    room_due = healing.room_due(snapshot) or now
    rechecks = (
        room_due if room_due > now else None,
        verdict.recheck_at,
        healing.next_replacement(snapshot, now),
        healing.handover_due(snapshot),
        next_node_loss(current, now),
    )
    return replace(verdict, recheck_at=min(filter(None, rechecks), default=None))


def _with_agents_verdict(snapshot: Snapshot) -> Snapshot:
    """The snapshot in which the lead has ended as its agent says, where its container would mislead."""
    agent = snapshot.agent
    lead = snapshot.lead
    if agent is None or agent.verdict is None or lead is None:
        return snapshot
    # A process that outlives SIGKILL keeps its container from ending.
    is_stuck = lead.name in agent.stuck and lead.main.state == "running"
    if not is_stuck and not _is_disrupted_after_failure(snapshot, agent, lead):
        return snapshot
    main = replace(
        lead.main,
        state="terminated",
        exit_code=agent.verdict.container_exit_code,
        message=agent.verdict.termination_message,
        finished_at=agent.failed_at or agent.at,
    )
    ended = replace(lead, main=main, phase="Failed")
    return replace(snapshot, pods=tuple(ended if pod is lead else pod for pod in snapshot.pods))


def _with_agents_stop(snapshot: Snapshot, verdict: Verdict) -> Verdict:
    """A lead that stops the job for one of these causes exits as if the program had failed.

    A disruption can make a rank fail, but it explains none of them, however close the two are in time.
    """
    told = snapshot.agent.verdict if snapshot.agent else None
    if told is None or told.cause not in _STOPS_BY_AGENT or verdict.cause in (None, Cause.DELETED):
        return verdict
    if told.cause == events.VOLUME:
        # The reason names the pods in question, and the lead need not be among them.
        verdict = replace(verdict, pod=None)
    return replace(verdict, state=State.FAILED, cause=_STOPS_BY_AGENT[told.cause], reason=told.reason)


def _is_disrupted_after_failure(snapshot: Snapshot, agent: AgentState, lead: Pod) -> bool:
    """The lead ends only when the other ranks have saved, which can be long after the failure."""
    if agent.failed_at is None:
        return False
    needed = [lead] if snapshot.record.replaces_workers else snapshot.pods
    return any(pod.disruption or pod.deleted_at for pod in needed if pod.name not in agent.left)


def ranks_still_save(snapshot: Snapshot) -> bool:
    """Whether a disruption has brought the verdict on a failed job forward, while its lead still runs."""
    agent = snapshot.agent
    lead = snapshot.lead
    root = snapshot.root
    if agent is None or lead is None or root is None or root.deleting:
        return False
    is_running = lead.main.state == "running" and not lead.gone and not is_marked(lead)
    return is_running and agent.phase != events.ENDED and _is_disrupted_after_failure(snapshot, agent, lead)


def _end_of_attempt(snapshot: Snapshot, current: Snapshot, now: float) -> Verdict | None:
    """How this attempt has ended or may be ending. ``current`` lacks the workers that were replaced."""
    if verdict := over_own_limit(snapshot):
        return verdict
    if verdict := termination_verdict(current, now):
        return verdict
    return healing.verdict(snapshot)


def _paused_or_timed_out(snapshot: Snapshot, paused: Pause, now: float, timers: Timers | None) -> Verdict:
    """Of all clocks, only that of the task's ``execution_timeout`` runs."""
    verdict = pause.paused_verdict(snapshot, paused, now)
    if verdict.state.terminal or snapshot.root is None:
        return verdict
    verdict = apply_limits(verdict, snapshot.root, Limits(), timers or Timers(), now)
    return replace(verdict, finished_at=now) if verdict.state.terminal else verdict


def _pending_or_timed_out(snapshot: Snapshot, now: float, timers: Timers | None) -> Verdict:
    root = snapshot.root
    assert root is not None, "a job without a root object has ended"
    verdict = pending_verdict(snapshot, root, now)
    can_move = snapshot.record.can_move
    if can_move and capacity.is_refused_by_cluster(verdict):
        return capacity.moving_on(verdict.reason, verdict)
    if verdict.state.terminal:
        return verdict
    if timers is None:
        timers = Timers(banked_seconds=snapshot.record.run_seconds)
    if timers.starting_since is None and snapshot.record.pod_group:
        # The cluster does not say when a group of pods was admitted.
        timers = replace(timers, starting_since=now)
    timers = replace(timers, silent_since=healing.silent_since(snapshot, timers.silent_since))
    limited = apply_limits(verdict, root, snapshot.record.limits, timers, now)
    since = capacity.waiting_since(snapshot, verdict) if can_move else None
    if since is None:
        return limited
    if verdict.state is State.QUEUED:
        since = max(since, _queued_since(root, now))
    elif verdict.state is State.STARTING:
        since = max(since, _starting_since(root, timers, now))
    return _moved_or_waiting(snapshot, limited, since, now)


def _moved_or_waiting(snapshot: Snapshot, verdict: Verdict, since: float, now: float) -> Verdict:
    """The verdict on a job that has an alternative, and has waited for a queue or for nodes since then."""
    if verdict.cause in (Cause.QUEUED_TIMEOUT, Cause.START_TIMEOUT):
        return capacity.moving_on(verdict.reason, verdict)
    if verdict.state.terminal:
        return verdict
    if reason := capacity.why_never_admitted(snapshot):
        return capacity.moving_on(reason, verdict)
    seconds = snapshot.record.limits.capacity
    if seconds is None:
        return verdict
    due = since + seconds
    if now < due:
        return replace(verdict, recheck_at=min(due, verdict.recheck_at or due))
    waited = f"it waited for {timedelta(seconds=round(seconds))} (time_limits.capacity)"
    return capacity.moving_on(": ".join(filter(None, (waited, verdict.reason))), verdict)


def apply_limits(verdict: Verdict, root: JobObject, limits: Limits, timers: Timers, now: float) -> Verdict:
    """Turn a waiting verdict into a timeout, or say when it will become one."""
    timeout = min(_timeouts(verdict, root, limits, timers, now), default=None)
    if timeout is None:
        return verdict
    if now < timeout.due:
        return replace(verdict, recheck_at=min(timeout.due, verdict.recheck_at or timeout.due))
    reason = timeout.reason
    if verdict.reason:
        reason += f": {verdict.reason}"
    idle_seconds = 0.0
    if timeout.cause is Cause.STALL_TIMEOUT:
        idle_seconds = limits.stall or 0
    return Verdict(
        State.FAILED, reason, timeout.cause, started_at=verdict.started_at, idle_seconds=idle_seconds
    )


def _timeouts(
    verdict: Verdict, root: JobObject, limits: Limits, timers: Timers, now: float
) -> list[_Timeout]:
    """The time limits that apply to a job in this state."""
    timeouts: list[_Timeout] = []

    def add(name: str, seconds: float | None, since: float, cause: Cause, wording: str) -> None:
        if seconds is not None:
            span = timedelta(seconds=round(seconds))
            timeouts.append(_Timeout(since + seconds, cause, f"{wording} {span} (time_limits.{name})"))

    if verdict.state is State.QUEUED:
        since = _queued_since(root, now)
        add("queued", limits.queued, since, Cause.QUEUED_TIMEOUT, "it was not admitted within")
    elif verdict.state is State.STARTING:
        since = _starting_since(root, timers, now)
        add("start", limits.start, since, Cause.START_TIMEOUT, "it did not start within")
    elif verdict.started_at is not None:
        since = verdict.started_at - timers.banked_seconds
        add("run", limits.run, since, Cause.RUN_TIMEOUT, "it ran for longer than")
        if timers.silent_since is not None:
            since = max(timers.silent_since, verdict.started_at)
            add("stall", limits.stall, since, Cause.STALL_TIMEOUT, "it showed no progress for")
    if timers.deadline is not None:
        timeouts.append(_Timeout(timers.deadline, Cause.DEADLINE, "the task's execution_timeout passed"))
    return timeouts


def _queued_since(root: JobObject, now: float) -> float:
    if suspension := root.true_condition("Suspended"):
        return suspension.at
    if root.record and root.record.pod_group:
        # A queue that holds the pods leaves their Job unsuspended.
        return root.created_at
    if root.resumed_at:
        # The job has been suspended again, and its controller has not recorded that yet.
        return now
    return root.created_at


def _starting_since(root: JobObject, timers: Timers, now: float) -> float:
    if timers.starting_since is not None:
        return timers.starting_since
    if root.is_held and not root.incomplete:
        # The job has just been resumed, and its controller has not recorded that yet.
        return now
    return root.resumed_at or root.created_at


def _deleted_by_past_suspension(pod: Pod, snapshot: Snapshot) -> bool:
    """Whether the pod was deleted by a suspension that is over, which says nothing about the job."""
    root = snapshot.root
    if root is None or root.resumed_at is None or pod.deleted_at is None:
        return False
    if snapshot.controller.root_is_lead_job and pod.role != snapshot.roles.lead:
        return False  # Suspending the root Job leaves the other Jobs alone.
    if root.predates_resumption(pod):
        return True
    # The timestamps are too coarse to tell for a new pod, but a suspension does not fail a Job.
    if root.failed and pod is snapshot.lead:
        return False
    return pod.deleted_at <= root.resumed_at
