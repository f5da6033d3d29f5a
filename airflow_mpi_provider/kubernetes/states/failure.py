"""Whether a job has failed or was disrupted, and whether the program or the cluster is at fault.

There are two lists of rules: one for a job in which a pod or a Job has failed, and one for a job in which
none has. Each rule returns a verdict or None, and the first verdict counts.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from airflow_mpi_provider.agent import events as agent_events
from airflow_mpi_provider.job.stored.status import Cause, State
from airflow_mpi_provider.kubernetes.states import disruption, exits, nodes
from airflow_mpi_provider.kubernetes.states.lost_pod import own_exit_code
from airflow_mpi_provider.kubernetes.states.snapshot import Condition, JobObject, Pod, Snapshot, Verdict

_DELETION_DELAY = 3.0
"""Seconds to wait after an unexplained deletion. Controllers delete pods first and say why afterwards."""
_WORKER_EXIT_DELAY = 60.0
"""Seconds by which workers may end before their launcher, which can be slow to exit."""


@dataclass(slots=True)
class _Job:
    """What the rules look at."""

    snapshot: Snapshot
    now: float
    required: list[Pod]
    """The pods that the program cannot do without."""
    failed_pods: list[Pod]
    """The required pods that have failed for good, with the earliest failure first."""
    failed_condition: Condition | None
    """The condition by which the root object or a child Job says that it has failed."""

    @property
    def failed_at(self) -> float:
        """The time of the first failure. Only a job with a failed pod or a failed condition has one."""
        if self.failed_pods:
            return exits.ended_at(self.failed_pods[0])
        assert self.failed_condition is not None
        return self.failed_condition.at


def failure_verdict(snapshot: Snapshot, root: JobObject, required: list[Pod], now: float) -> Verdict | None:
    """A terminal verdict; a running one while the cause of a failure is still unclear; or None."""
    if not snapshot.ref.ours and not root.finished:
        # Only its controller knows which pods someone else's job can do without.
        required = []
    failed_pods = exits.final_failures(snapshot, required)
    failed_condition = _failed_condition(snapshot, root)
    job = _Job(snapshot, now, required, failed_pods, failed_condition)
    rules = _RULES_AFTER_A_FAILURE if failed_pods or failed_condition else _RULES_WITHOUT_A_FAILURE
    for rule in rules:
        if verdict := rule(job):
            return verdict
    return None


def _failed_condition(snapshot: Snapshot, root: JobObject) -> Condition | None:
    if root.failed:
        return root.failed
    if snapshot.record.elastic or snapshot.record.replaces_workers:
        # These jobs continue after the Job of their workers has failed.
        return None
    if snapshot.agent and snapshot.agent.left:
        # The agent has gone on without the worker that made its Job fail.
        return None
    return next((child.failed for child in snapshot.children if child.failed), None)


def _not_before(due: float, verdict: Verdict, now: float) -> Verdict:
    """The verdict once it is due, and until then a running one with the same reason."""
    if now >= due:
        return verdict
    return Verdict(State.RUNNING, verdict.reason, recheck_at=due)


def _removed_lead_had_failed(job: _Job) -> Verdict | None:
    """The lead has seen all ranks and workers, so no disruption that is still visible came first."""
    condition = job.failed_condition
    code = own_exit_code(condition)
    lead = job.snapshot.lead
    if condition is None or code is None or not job.snapshot.record.agent:
        return None
    if lead is not None and not (lead.gone and lead.main.exit_code is None):
        return None
    reason = (
        f"its program ended with exit code {code}, and the {job.snapshot.roles.lead} pod was then removed"
    )
    return Verdict(State.FAILED, reason, Cause.PROGRAM, finished_at=condition.at)


def _node_refused_a_pod(job: _Job) -> Verdict | None:
    return nodes.refused(job.required)


def _disruption_explains_failure(job: _Job) -> Verdict | None:
    return disruption.explaining_failure(job.snapshot, job.failed_at)


def _kubelet_may_report_eviction(job: _Job) -> Verdict | None:
    return exits.awaiting_kubelet(job.required, job.now)


def _other_pod_failed_before_lead(job: _Job) -> Verdict | None:
    """A worker's failure makes the launcher fail too, and their timestamps can be in either order."""
    lead = job.snapshot.lead
    latest = job.failed_at + disruption.SIMULTANEOUS
    others = [pod for pod in job.failed_pods if pod is not lead and exits.ended_at(pod) <= latest]
    unprompted = [pod for pod in others if pod.main.message != agent_events.TERMINATED]
    if not unprompted:
        return None
    # A Job that fails deletes the pods whose end it has not yet heard of, and their logs go with them.
    # So of the pods that failed in the same second, one that stays is blamed.
    first = min(unprompted, key=lambda pod: (exits.ended_at(pod), pod.deleted_at is not None))
    return _pod_failure(first)


def _pod_was_stopped_or_lost(job: _Job) -> Verdict | None:
    """A disruption that left no mark on a pod. It is held back while the cluster may still give a reason."""
    verdict = disruption.deleted(job.required, job.failed_at)
    if verdict is None:
        verdict = disruption.counted_as_failure(job.snapshot)
    if verdict is None:
        verdict = disruption.reported_by_lead(job.snapshot)
    if verdict is None:
        return None
    if _stopped_worker_appears_to_run(job):
        return _not_before(job.failed_at + exits.KUBELET_DELAY, verdict, job.now)
    if verdict.lost_node:
        return verdict
    stopped_at = verdict.finished_at or job.failed_at
    return _not_before(stopped_at + _DELETION_DELAY, verdict, job.now)


def _stopped_worker_appears_to_run(job: _Job) -> bool:
    """Whether the lead says that a worker was told to stop, and that worker's kubelet has not said so yet."""
    message = disruption.termination_message(job.snapshot)
    if message.word != agent_events.WORKER_TERMINATED:
        return False
    named = (pod for pod in job.required if pod.hostname == message.host)
    return any(pod.main.state == "running" and not pod.deleted_at for pod in named)


def _worker_never_called(job: _Job) -> Verdict | None:
    message = disruption.termination_message(job.snapshot)
    if message.word != agent_events.WORKER_MISSING:
        return None
    reason = f"worker {message.host} never called the lead (time_limits.start)"
    return Verdict(State.FAILED, reason, Cause.START_TIMEOUT)


def _cluster_may_explain_lost_worker(job: _Job) -> Verdict | None:
    lead = job.snapshot.lead
    message = disruption.termination_message(job.snapshot)
    if lead is None or message.word != agent_events.WORKER_LOST:
        return None
    due = exits.ended_at(lead) + disruption.NODE_LOSS_DELAY
    if job.now >= due:
        return None
    reason = f"the launcher lost worker {message.host}; waiting for the cluster to say why"
    return Verdict(State.RUNNING, reason, recheck_at=due)


def _first_failed_pod(job: _Job) -> Verdict | None:
    return _pod_failure(job.failed_pods[0]) if job.failed_pods else None


def _controller_reports_failure(job: _Job) -> Verdict | None:
    condition = job.failed_condition
    if condition is None:
        return None
    parts = [part for part in (condition.reason, condition.message) if part]
    reason = ": ".join(parts) if parts else "its controller says it failed"
    return Verdict(State.FAILED, reason, Cause.PROGRAM, finished_at=condition.at)


def _pod_is_marked_as_disrupted(job: _Job) -> Verdict | None:
    return disruption.marked(job.required, math.inf)


def _pod_was_deleted(job: _Job) -> Verdict | None:
    verdict = disruption.deleted(job.required, math.inf)
    if verdict is None:
        return None
    deleted_at = verdict.finished_at or 0
    return _not_before(deleted_at + _DELETION_DELAY, verdict, job.now)


def _node_is_dead(job: _Job) -> Verdict | None:
    due = [loss for loss in nodes.losses(job.snapshot, job.required) if loss.due <= job.now]
    if not due:
        return None
    return min(due, key=lambda loss: loss.due).verdict


def _worker_exited(job: _Job) -> Verdict | None:
    """A worker whose own command returned, which would leave the launcher waiting for ever."""
    hosting = job.snapshot.roles.hosting
    exited = [pod for pod in job.required if pod.role in hosting and pod.main.exit_code == 0]
    if exited and (lead := job.snapshot.lead):
        exited = [pod for pod in exited if not _exited_after_lead(pod, lead)]
    if not exited:
        return None
    pod = min(exited, key=exits.ended_at)
    due = exits.ended_at(pod) + _WORKER_EXIT_DELAY
    if job.now < due:
        return Verdict(State.RUNNING, recheck_at=due)
    if pod.main.message in (agent_events.LEAD_LOST, agent_events.CUT_OFF):
        return disruption.disrupted(f"worker {pod.name} and the lead could not reach each other")
    return Verdict(State.FAILED, f"worker {pod.name} ended before the program did", Cause.PROGRAM, pod)


def _exited_after_lead(worker: Pod, lead: Pod) -> bool:
    """Whether the worker exited because this lead had. A busy or dead node reports the lead's end late."""
    if worker.main.message not in (agent_events.RELEASED, agent_events.LEAD_GONE):
        return False
    return exits.ended_at(worker) >= lead.created_at


_Rule = Callable[[_Job], Verdict | None]
_RULES_AFTER_A_FAILURE: tuple[_Rule, ...] = (
    _removed_lead_had_failed,
    _node_refused_a_pod,
    _disruption_explains_failure,
    _kubelet_may_report_eviction,
    _other_pod_failed_before_lead,
    _pod_was_stopped_or_lost,
    _worker_never_called,
    _cluster_may_explain_lost_worker,
    _first_failed_pod,
    _controller_reports_failure,
)
_RULES_WITHOUT_A_FAILURE: tuple[_Rule, ...] = (
    _node_refused_a_pod,
    _pod_is_marked_as_disrupted,
    _pod_was_deleted,
    _node_is_dead,
    _worker_exited,
)


def _pod_failure(pod: Pod) -> Verdict:
    """The verdict that blames the program in this pod."""
    container = exits.failed_container(pod) or pod.main
    subject = f"{pod.role} pod {pod.name}"
    init_name = None
    if container is not pod.main:
        init_name = container.name
        subject = f"init container {init_name} of {subject}"
    if container.exit_code is None:
        reason = f"{subject} failed ({pod.reason}: {pod.message})"
    else:
        reason = f"{subject} exited with code {container.exit_code}"
        if container.reason not in ("", "Error"):
            reason += f" ({container.reason})"
    return Verdict(State.FAILED, reason, Cause.PROGRAM, pod, init_name, finished_at=container.finished_at)
