"""What a job that has not ended is waiting for, and whether it can ever come."""

import re
from collections import Counter

from airflow_mpi_provider.job.stored.status import Cause, State
from airflow_mpi_provider.kubernetes.states.snapshot import Event, JobObject, Pod, Snapshot, Verdict

CONTROLLER_SILENCE = 30.0
"""Seconds without a status on this job, or a change to any other, after which no controller is running."""

_SUCCESSOR_DELAY = 2.0
_PERMANENT_IMAGE_ERRORS = ("InvalidImageName", "ErrImageNeverPull")
_REJECTIONS = ("ValidationError", "MPIJobFailedValidation", "ErrResourceExists")
_PERMANENT_ERRORS = (
    *(" is invalid: ", "violates PodSecurity", "has runAsNonRoot and image"),
    ": must specify ",  # A ResourceQuota. One that is only used up may have room later.
    *(" usage per Container is ", " usage per Pod is ", "limit to request ratio per "),  # A LimitRange.
    "unable to validate against any security context constraint",
    *('" denied the request', " denied request: "),  # A webhook, and a ValidatingAdmissionPolicy.
)
_UNSEEN_JOB = re.compile(r'Job\.batch "[^"]+" not found')
"""Kueue's webhook denies a pod whose new Job is not in its cache yet. The Job then tries again."""


def pending_verdict(snapshot: Snapshot, root: JobObject, now: float) -> Verdict:
    # Kueue warns whenever it sees one of a group's pods before the others exist.
    recent = (e for e in snapshot.events if e.at >= root.created_at and e.reason != "ErrWorkloadCompose")
    events = sorted(recent, key=lambda e: -e.at)
    if snapshot.record.pod_group and (verdict := _cannot_start(snapshot, events)):
        return verdict
    if not root.paused and (since := running_since(snapshot)) is not None:
        return Verdict(State.RUNNING, _retrying(snapshot) or _restarting(snapshot, events), started_at=since)
    if verdict := _cannot_start(snapshot, events):
        return verdict
    if snapshot.controller.is_custom and not root.conditions and not snapshot.pods and not events:
        return _no_controller(snapshot, root, now)
    if root.incomplete:
        return Verdict(State.STARTING, "its objects are being created")
    if any(pod.gated for pod in snapshot.pods) and (queue := snapshot.record.pod_group):
        if refusal := next((event for event in events if event.kind == "Job"), None):
            return Verdict(
                State.QUEUED,
                f"queue {queue} waits for all pods, and {refusal.name} cannot create its own "
                f"({_refusal(refusal)})",
            )
        why = next((f" ({event.message})" for event in events if event.kind == "Workload"), "")
        return Verdict(State.QUEUED, f"waiting to be admitted by queue {queue}{why}")
    if root.suspended and root.queue:
        return Verdict(State.QUEUED, f"waiting to be admitted by queue {root.queue}")
    if root.suspended:
        return Verdict(State.QUEUED, "the job is suspended")
    return Verdict(State.STARTING, _pending_reason(snapshot, events))


def running_since(snapshot: Snapshot) -> float | None:
    """When the last of the pods that the program needs had started."""
    roles, record = snapshot.roles, snapshot.record
    leads = [pod.main.started_at for pod in snapshot.with_role(roles.lead) if pod.main.started_at]
    others = [pod for pod in snapshot.pods if pod.role != roles.lead and pod.main.started_at]
    starts = [pod.main.started_at or 0 for pod in others]
    if record.pods and roles.lead not in record.pods:
        leads = starts  # A job of workers alone.
    if leads and record.elastic:
        return min(leads)
    # Pods that take the place of others start later, and the job has been running meanwhile.
    agent = snapshot.agent
    late = any(pod.created_at > min(leads, default=0) + _SUCCESSOR_DELAY for pod in snapshot.pods)
    if leads and record.replaces_workers and agent is None and late:
        return min(leads)
    complete = len(others) >= sum(count for role, count in record.pods.items() if role != roles.lead)
    if leads and agent and agent.started_at:
        return min(agent.started_at, max([min(leads), *starts])) if complete else agent.started_at
    if leads and complete:
        return max([min(leads), *starts])
    # The controllers' own Running needs only the lead, so it counts only where the pods cannot be judged.
    running = snapshot.root and snapshot.root.true_condition("Running")
    return running.at if running and (not snapshot.pods or not snapshot.ref.ours) else None


def _restarting(snapshot: Snapshot, events: list[Event]) -> str:
    if snapshot.agent is None or snapshot.agent.phase != "restarting":
        return ""
    return f"its ranks wait for a new worker: {_pending_reason(snapshot, events)}"


def _retrying(snapshot: Snapshot) -> str:
    failed = [pod for pod in snapshot.with_role(snapshot.roles.lead) if pod.main.exit_code]
    if not failed:
        return ""
    last = max(failed, key=lambda pod: pod.created_at)
    return f"{last.name} exited with code {last.main.exit_code}; the cluster retries it within backoff_limit"


def _cannot_start(snapshot: Snapshot, events: list[Event]) -> Verdict | None:
    for pod in snapshot.pods:
        for container in (*pod.init, pod.main, *pod.sidecars):
            if container.state == "waiting" and (
                container.reason in _PERMANENT_IMAGE_ERRORS or _is_permanent(container.message)
            ):
                reason = f"pod {pod.name} cannot start ({container.reason}: {container.message})"
                return Verdict(State.FAILED, reason, Cause.REJECTED, pod)
        if snapshot.record.pod_group and not pod.queued:
            reason = (
                f"Kueue ignored the pods, which ask for queue {snapshot.record.pod_group}; enable its `pod` "
                "integration for this namespace, or use a Kubeflow controller"
            )
            return Verdict(State.FAILED, reason, Cause.CLUSTER)
        if snapshot.record.gang and snapshot.controller.is_custom and not pod.in_gang:
            reason = (
                f"the controller ignored the request for gang scheduling with {snapshot.record.gang}; "
                'start it with its gang scheduling flag, or use backend="native"'
            )
            return Verdict(State.FAILED, reason, Cause.CLUSTER)
    for event in events:
        if event.kind != "Pod" and (event.reason in _REJECTIONS or _is_permanent(event.message)):
            reason = f"the cluster rejected {event.kind} {event.name} ({event.reason}: {event.message})"
            return Verdict(State.FAILED, reason, Cause.REJECTED)
    return None


def _is_permanent(message: str) -> bool:
    return any(words in message for words in _PERMANENT_ERRORS) and not _UNSEEN_JOB.search(message)


def _no_controller(snapshot: Snapshot, root: JobObject, now: float) -> Verdict:
    kind = snapshot.controller.kind
    due = max(root.created_at, snapshot.controller_seen_at) + CONTROLLER_SILENCE
    if now < due:
        return Verdict(State.STARTING, f"waiting for the {kind} controller", recheck_at=due)
    reason = (
        f"the cluster serves {kind}, but no controller has seen the job in {CONTROLLER_SILENCE:.0f} s; "
        'start the controller, or use backend="native"'
    )
    return Verdict(State.FAILED, reason, Cause.CLUSTER)


def _pending_reason(snapshot: Snapshot, events: list[Event]) -> str:
    """The most telling reason why not all pods run yet."""
    pending = [pod for pod in snapshot.pods if not pod.main.started_at and not pod.gone]
    warnings = {event.name: event for event in reversed(events)}
    for pod in sorted(pending, key=lambda pod: pod.name):
        if problem := _pod_problem(pod, warnings.get(pod.name)):
            return f"pod {pod.name} {problem}"
    existing = Counter(pod.role for pod in snapshot.pods)
    missing = [role for role, count in snapshot.record.pods.items() if existing[role] < count]
    if missing or not snapshot.pods:
        if event := next((event for event in events if event.kind != "Pod"), None):
            return f"{event.kind} {event.name} cannot create its pods ({_refusal(event)})"
        return "waiting for its pods to be created"
    if running := next((c for pod in pending for c in pod.init if c.state == "running"), None):
        return f"init container {running.name} is running"
    if any(not pod.node for pod in pending):
        return "waiting for its pods to be scheduled"
    return snapshot.starting


def _refusal(event: Event) -> str:
    # MPIJob v1's controller words the failure as if it had succeeded, and leaves out the error.
    if event.message.startswith("Created worker pod"):
        return f"{event.reason}: only the controller's log says why; often a quota or an absent PriorityClass"
    return f"{event.reason}: {event.message}"


def _pod_problem(pod: Pod, warning: Event | None) -> str | None:
    if pod.unscheduled and (pod.gated or not pod.queued or pod.unscheduled.reason != "SchedulingGated"):
        return f"cannot be scheduled ({pod.unscheduled.message or pod.unscheduled.reason})"
    for container in (*pod.init, pod.main):
        if container.state == "waiting" and container.message:
            return f"cannot start yet ({container.reason}: {container.message})"
    return f"cannot start yet ({warning.reason}: {warning.message})" if warning else None
