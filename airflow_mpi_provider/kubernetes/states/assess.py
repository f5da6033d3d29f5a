"""One snapshot and the time give one verdict. Every caller that waits for a job gets its verdicts here.

Time limits count from the cluster's timestamps, so they survive a change of supervisor.
"""

from dataclasses import dataclass, replace
from datetime import timedelta

from airflow_mpi_provider.job.stored.status import Cause, State
from airflow_mpi_provider.job.stored.tracking import Limits
from airflow_mpi_provider.kubernetes.states import healing
from airflow_mpi_provider.kubernetes.states.pending import pending_verdict, running_since
from airflow_mpi_provider.kubernetes.states.snapshot import JobObject, Pod, Snapshot, Verdict
from airflow_mpi_provider.kubernetes.states.termination import (
    next_node_loss,
    over_own_limit,
    termination_verdict,
)


@dataclass(frozen=True, slots=True)
class Timers:
    """The times that a snapshot does not show."""

    banked_seconds: float = 0
    """Time spent running in earlier attempts, and before suspensions."""
    silent_since: float | None = None
    """Since when the log has been reachable and silent; None while that is not known."""
    deadline: float | None = None
    starting_since: float | None = None
    """Moved back by the time spent starting before a queue took the job back; None if that is not known."""


def apply_limits(verdict: Verdict, root: JobObject, limits: Limits, timers: Timers, now: float) -> Verdict:
    """Turn a waiting verdict into a timeout, or say when it will become one."""
    due: list[tuple[float, Cause, str]] = []

    def limit(name: str, seconds: float | None, since: float, cause: Cause, lapse: str) -> None:
        if seconds is not None:
            span = timedelta(seconds=round(seconds))
            due.append((since + seconds, cause, f"{lapse} {span} (time_limits.{name})"))

    if verdict.state is State.QUEUED:
        suspension = root.true_condition("Suspended")
        # A queue that holds the pods leaves their Job unsuspended.
        resumed = root.resumed_at and not (root.record and root.record.pod_group)
        since = suspension.at if suspension else now if resumed else root.created_at
        limit("queued", limits.queued, since, Cause.QUEUED_TIMEOUT, "it was not admitted within")
    elif verdict.state is State.STARTING:
        # Just after a resumption, the controller has not stamped it yet.
        since = now if root.paused and not root.incomplete else root.resumed_at or root.created_at
        since = since if timers.starting_since is None else timers.starting_since
        limit("start", limits.start, since, Cause.START_TIMEOUT, "it did not start within")
    elif verdict.started_at is not None:
        since = verdict.started_at - timers.banked_seconds
        limit("run", limits.run, since, Cause.RUN_TIMEOUT, "it ran for longer than")
        if timers.silent_since is not None:
            since = max(timers.silent_since, verdict.started_at)
            limit("stall", limits.stall, since, Cause.STALL_TIMEOUT, "it showed no progress for")
    if timers.deadline is not None:
        due.append((timers.deadline, Cause.DEADLINE, "the task's execution_timeout passed"))
    if not due:
        return verdict
    moment, cause, lapse = min(due)
    if now < moment:
        return replace(verdict, recheck_at=min(moment, verdict.recheck_at or moment))
    reason = f"{lapse}: {verdict.reason}" if verdict.reason else lapse
    idle = (limits.stall or 0) if cause is Cause.STALL_TIMEOUT else 0
    return Verdict(State.FAILED, reason, cause, started_at=verdict.started_at, idle_seconds=idle)


def assess(snapshot: Snapshot, now: float, timers: Timers | None = None) -> Verdict:
    snapshot = replace(snapshot, pods=tuple(pod for pod in snapshot.pods if not _suspended(pod, snapshot)))
    current = healing.current(snapshot, now)
    verdict = over_own_limit(snapshot) or termination_verdict(current, now) or healing.verdict(snapshot, now)
    if verdict is None:
        assert current.root is not None, "a job without a root object has ended"
        verdict = pending_verdict(current, current.root, now)
        if not verdict.state.terminal:
            timers = timers or Timers(banked_seconds=snapshot.record.run_seconds)
            if timers.starting_since is None and current.record.pod_group:
                timers = replace(timers, starting_since=now)  # The cluster does not say when it was admitted.
            timers = replace(timers, silent_since=healing.silent_since(current, timers.silent_since))
            verdict = apply_limits(verdict, current.root, current.record.limits, timers, now)
    else:
        verdict = replace(verdict, started_at=running_since(current))
    if verdict.state.terminal:
        return replace(verdict, finished_at=now) if verdict.finished_at is None else verdict
    rechecks = (verdict.recheck_at, healing.next_replacement(snapshot, now), next_node_loss(current, now))
    return replace(verdict, recheck_at=min(filter(None, rechecks), default=None))


def _suspended(pod: Pod, snapshot: Snapshot) -> bool:
    """Whether the pod was deleted by a suspension that is over, which says nothing about the job."""
    root = snapshot.root
    if root is None or root.resumed_at is None or pod.deleted_at is None:
        return False
    if snapshot.controller.root_is_lead_job and pod.role != snapshot.roles.lead:
        return False  # Suspending the root Job leaves the other Jobs alone.
    if root.predates_resumption(pod):
        return True
    # The stamps are too coarse to tell for a new pod, but a suspension does not fail a Job.
    return pod.deleted_at <= root.resumed_at and not (root.failed and pod is snapshot.lead)
