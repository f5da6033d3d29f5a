"""Whether a job has ended, and how.

Success needs proof, and a disruption means that the program is not at fault. Each rule returns a verdict or
None, and the first verdict in the order of `_RULES` counts.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

from airflow_mpi_provider.agent import events as agent_events
from airflow_mpi_provider.job.stored.status import Cause, State
from airflow_mpi_provider.kubernetes.states import disruption, exits, nodes
from airflow_mpi_provider.kubernetes.states.failure import failure_verdict
from airflow_mpi_provider.kubernetes.states.snapshot import (
    Condition,
    JobObject,
    Pod,
    Snapshot,
    Verdict,
    exceeds_own_limit,
)

_RUN_TIMEOUT_REASON = "the cluster stopped it at its time limit (time_limits.run)"


@dataclass(slots=True)
class _Job:
    """What the rules look at."""

    snapshot: Snapshot
    now: float
    required: list[Pod]
    """The pods that the program cannot do without."""
    completed_at: float | None
    """When the whole program had exited with 0, if it has."""

    @property
    def root(self) -> JobObject:
        assert self.snapshot.root is not None, "only rules that come after _deleted may ask for the root"
        return self.snapshot.root


def termination_verdict(snapshot: Snapshot, now: float) -> Verdict | None:
    """A terminal verdict; a running one while the cause of an end is still unclear; or None."""
    required = exits.required_pods(snapshot)
    job = _Job(snapshot, now, required, exits.completed_at(snapshot, required))
    root = snapshot.root
    is_suspended = root is not None and root.is_held and not root.failed
    rules = _RULES_WHILE_SUSPENDED if is_suspended else _RULES
    for rule in rules:
        if verdict := rule(job):
            return verdict
    return None


def _succeeded(job: _Job) -> Verdict | None:
    if job.completed_at is None or _interrupted_before_completion(job):
        return None
    deciding_roles = job.snapshot.roles.deciding
    deciding = [pod for pod in job.required if pod.role in deciding_roles]
    if waiting := exits.awaiting_kubelet(deciding, job.now):
        return waiting
    return Verdict(State.SUCCEEDED, finished_at=job.completed_at)


def _deleted(job: _Job) -> Verdict | None:
    root = job.snapshot.root
    if root is None or root.deleting:
        return Verdict(State.FAILED, "the job was deleted before it ended", Cause.DELETED)
    return None


def _ended_by_suspension(job: _Job) -> Verdict | None:
    if job.root.is_held:
        # The launcher can fail because its workers are being deleted, before it is deleted itself.
        has_lost_pods = any(disruption.deleted_while_running(pod) for pod in job.snapshot.pods)
    else:
        has_lost_pods = _resumed_without_workers(job.snapshot, job.root)
    if has_lost_pods:
        return Verdict(State.DISRUPTED, "the job was suspended while it ran", Cause.SUSPENSION)
    return None


def _resumed_without_workers(snapshot: Snapshot, root: JobObject) -> bool:
    """Native workers end with their launcher, so a launcher that is resumed finds none."""
    if not snapshot.controller.root_is_lead_job:
        return False
    lead = snapshot.lead
    if lead is not None and root.predates_resumption(lead):
        return False
    workers = snapshot.with_role(*snapshot.roles.hosting)
    return any(_exited_before_resumption(worker, lead, root) for worker in workers)


def _exited_before_resumption(worker: Pod, lead: Pod | None, root: JobObject) -> bool:
    if worker.main.exit_code != 0:
        return False
    ended_at = worker.main.finished_at or math.inf
    if ended_at > (root.resumed_at or 0):
        return False
    if lead is None:
        return True
    # Every native job starts suspended, and a short one can end before its resumption gets its timestamp.
    # So the worker must also have ended before this lead existed.
    return ended_at <= lead.created_at and ended_at < (lead.main.started_at or math.inf)


def _stopped_itself_at_run_limit(job: _Job) -> Verdict | None:
    stopped = [
        pod for pod in job.snapshot.pods if pod.wrapped and pod.main.message == agent_events.RUN_TIMEOUT
    ]
    if not stopped:
        return None
    first_end = min(exits.ended_at(pod) for pod in stopped)
    return Verdict(State.FAILED, _RUN_TIMEOUT_REASON, Cause.RUN_TIMEOUT, finished_at=first_end)


def _stopped_itself_at_stall_limit(job: _Job) -> Verdict | None:
    lead = job.snapshot.lead
    if lead is None or not lead.wrapped or lead.main.message != agent_events.STALL:
        return None
    limit = job.snapshot.record.limits.stall or 0
    reason = f"it showed no progress for {timedelta(seconds=round(limit))} (time_limits.stall)"
    finished_at = exits.ended_at(lead)
    return Verdict(State.FAILED, reason, Cause.STALL_TIMEOUT, finished_at=finished_at, idle_seconds=limit)


def _stopped_at_active_deadline(job: _Job) -> Verdict | None:
    """A controller stopped the job at its ``activeDeadlineSeconds``, and no pod had failed before that."""
    condition = _deadline_condition(job)
    if condition is None:
        return None
    failures = exits.final_failures(job.snapshot, job.required)
    if failures and exits.ended_at(failures[0]) < condition.at:
        return None
    return Verdict(State.FAILED, _RUN_TIMEOUT_REASON, Cause.RUN_TIMEOUT, finished_at=condition.at)


def _deadline_condition(job: _Job) -> Condition | None:
    for job_object in (job.root, *job.snapshot.children):
        failed = job_object.failed
        if failed and (failed.reason == "DeadlineExceeded" or "specified deadline" in failed.message):
            return failed
    return None


def _failed_or_disrupted(job: _Job) -> Verdict | None:
    return failure_verdict(job.snapshot, job.root, job.required, job.now)


def _interrupted_before_completion(job: _Job) -> Verdict | None:
    """A program that saves a checkpoint on SIGTERM may exit with 0, although its work is not done."""
    if job.completed_at is None:
        return None
    if marked := disruption.marked(job.required, job.completed_at):
        return marked
    return disruption.deleted(job.required, job.completed_at)


_Rule = Callable[[_Job], Verdict | None]
_RULES: tuple[_Rule, ...] = (
    _succeeded,
    _deleted,
    _ended_by_suspension,
    _stopped_itself_at_run_limit,
    _stopped_itself_at_stall_limit,
    _stopped_at_active_deadline,
    _failed_or_disrupted,
    _interrupted_before_completion,
)
_RULES_WHILE_SUSPENDED: tuple[_Rule, ...] = (_succeeded, _deleted)
"""A suspension deletes pods, which is not a failure."""


def over_own_limit(snapshot: Snapshot) -> Verdict | None:
    """A failure, if a pod was evicted for exceeding its own storage limit.

    Controllers and our scripts treat this like any other eviction, but a new pod would be evicted again.
    """
    if not snapshot.ref.ours or snapshot.record.elastic:
        return None
    if snapshot.root and snapshot.root.succeeded:
        return None
    for pod in snapshot.pods:
        if exceeds_own_limit(pod.reason, pod.message):
            reason = f"{pod.role} pod {pod.name} was evicted ({pod.message.strip()})"
            return Verdict(State.FAILED, reason, Cause.PROGRAM, pod, finished_at=pod.main.finished_at)
    return None


def next_node_loss(snapshot: Snapshot, now: float) -> float | None:
    """When a node that is silent now will count as dead."""
    if not snapshot.ref.ours:
        return None
    losses = nodes.losses(snapshot, exits.required_pods(snapshot))
    return min((loss.due for loss in losses if loss.due > now), default=None)
