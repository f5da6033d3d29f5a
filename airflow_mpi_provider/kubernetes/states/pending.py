"""What a job that has not ended is waiting for, and whether it can ever come."""

import re
from collections import Counter
from dataclasses import replace

from airflow_mpi_provider.job.stored.status import Cause, State
from airflow_mpi_provider.kubernetes.states import size
from airflow_mpi_provider.kubernetes.states.claims import first_vain_wait
from airflow_mpi_provider.kubernetes.states.snapshot import Event, JobObject, Pod, Snapshot, Verdict

CONTROLLER_SILENCE = 30.0
"""Seconds without a status on this job, or a change to any other, after which no controller is running."""

_SUCCESSOR_DELAY = 2.0
"""A pod that is created more than this many seconds after the lead has started replaces another pod."""
_PERMANENT_IMAGE_ERRORS = ("InvalidImageName", "ErrImageNeverPull")
_REJECTIONS = ("ValidationError", "MPIJobFailedValidation", "ErrResourceExists")
_PERMANENT_ERRORS = (
    " is invalid: ",
    "violates PodSecurity",
    "has runAsNonRoot and image",
    "unable to validate against any security context constraint",
    # A ResourceQuota says this. A quota that is only used up may have room later, so it is not listed.
    ": must specify ",
    # A LimitRange says these.
    " usage per Container is ",
    " usage per Pod is ",
    "limit to request ratio per ",
    # A webhook says this.
    '" denied the request',
    # A ValidatingAdmissionPolicy says this.
    " denied request: ",
)
_UNSEEN_JOB = re.compile(r'Job\.batch "[^"]+" not found')
"""Kueue's webhook denies a pod whose new Job is not in its cache yet. The Job then tries again."""


def pending_verdict(snapshot: Snapshot, root: JobObject, now: float) -> Verdict:
    verdict = _verdict_apart_from_claims(snapshot, root, now)
    wait = None if verdict.state.terminal or root.is_held else first_vain_wait(snapshot)
    if wait is None:
        return verdict
    if now >= wait.due:
        return replace(wait.verdict, started_at=verdict.started_at)
    return replace(verdict, recheck_at=min(wait.due, verdict.recheck_at or wait.due))


def _verdict_apart_from_claims(snapshot: Snapshot, root: JobObject, now: float) -> Verdict:
    events = _relevant_events(snapshot, root)
    pod_group = snapshot.record.pod_group
    # Pods that Kueue has ignored start without being admitted, so this check comes before "running".
    if pod_group and (verdict := _cannot_start(snapshot, events)):
        return verdict
    started_at = None if root.is_held else running_since(snapshot)
    if started_at is not None:
        reason = _retrying(snapshot) or _restarting(snapshot, events) or _short_of_workers(snapshot, events)
        return Verdict(State.RUNNING, reason, started_at=started_at)
    if verdict := _cannot_start(snapshot, events):
        return verdict
    if snapshot.controller.is_custom and not root.conditions and not snapshot.pods and not events:
        return _no_controller(snapshot, root, now)
    if root.incomplete:
        return Verdict(State.STARTING, "its objects are being created")
    if pod_group and any(pod.gated for pod in snapshot.pods):
        return Verdict(State.QUEUED, _why_group_waits(pod_group, events))
    if root.suspended and root.queue:
        return Verdict(State.QUEUED, f"waiting to be admitted by queue {root.queue}")
    if root.suspended:
        return Verdict(State.QUEUED, "the job is suspended")
    return Verdict(State.STARTING, _pending_reason(snapshot, events))


def _relevant_events(snapshot: Snapshot, root: JobObject) -> list[Event]:
    """The warnings since the job was created, with the newest first."""
    recent = (event for event in snapshot.events if event.at >= root.created_at)
    # Kueue warns whenever it sees one of a group's pods before the others exist.
    relevant = (event for event in recent if event.reason != "ErrWorkloadCompose")
    return sorted(relevant, key=lambda event: event.at, reverse=True)


def _why_group_waits(queue: str, events: list[Event]) -> str:
    for event in events:
        if event.kind == "Job":
            refusal = _refusal(event)
            return f"queue {queue} waits for all pods, and {event.name} cannot create its own ({refusal})"
    for event in events:
        if event.kind == "Workload":
            return f"waiting to be admitted by queue {queue} ({event.message})"
    return f"waiting to be admitted by queue {queue}"


def running_since(snapshot: Snapshot) -> float | None:
    """When the last of the pods that the program needs had started."""
    since = _running_since_by_pods(snapshot)
    if since is not None:
        return since
    # A controller reports Running as soon as the lead runs, so that counts only where we cannot judge pods.
    if snapshot.root is None or (snapshot.pods and snapshot.ref.ours):
        return None
    running = snapshot.root.true_condition("Running")
    return running.at if running else None


def _running_since_by_pods(snapshot: Snapshot) -> float | None:
    record = snapshot.record
    lead_role = snapshot.roles.lead
    lead_starts = [pod.main.started_at for pod in snapshot.with_role(lead_role) if pod.main.started_at]
    other_starts = [
        pod.main.started_at for pod in snapshot.pods if pod.role != lead_role and pod.main.started_at
    ]
    if record.pods and lead_role not in record.pods:
        # The job has only workers, so the first of them stands for the lead.
        lead_starts = other_starts
    if record.replaces_lead and snapshot.root and snapshot.root.failed_indexes:
        # An earlier lead has handed over. Its successor lists it as having left, once it has its state.
        if snapshot.agent and (snapshot.agent.started_at or snapshot.agent.left):
            return snapshot.agent.started_at
        return min((*lead_starts, *other_starts), default=snapshot.root.created_at)
    if not lead_starts:
        return None
    lead_started_at = min(lead_starts)
    if record.elastic:
        return lead_started_at
    agent = snapshot.agent
    if record.replaces_workers and agent is None:
        # A pod that replaces another one starts late, and the job has been running meanwhile.
        successors_from = lead_started_at + _SUCCESSOR_DELAY
        if any(pod.created_at > successors_from for pod in snapshot.pods):
            return lead_started_at
    ranks_started_at = agent.started_at if agent else None
    expected_others = sum(count for role, count in record.pods.items() if role != lead_role)
    if record.elasticity:
        expected_others -= record.elasticity.optional_workers
        other_starts = sorted(other_starts)[:expected_others]
    # A Job that renumbers deletes the workers that have not ended when it is complete.
    may_be_deleted = any(
        job.workers and job.true_condition("SuccessCriteriaMet") for job in snapshot.children
    )
    if len(other_starts) < expected_others and not may_be_deleted:
        return ranks_started_at or None
    all_started_at = max([lead_started_at, *other_starts])
    return min(ranks_started_at, all_started_at) if ranks_started_at else all_started_at


def _restarting(snapshot: Snapshot, events: list[Event]) -> str:
    if snapshot.agent is None or snapshot.agent.phase != "restarting":
        return ""
    if size.can_do_without_the_rest(snapshot):
        return "its ranks are about to start again"
    return f"its ranks wait for a new pod: {_pending_reason(snapshot, events)}"


def _short_of_workers(snapshot: Snapshot, events: list[Event]) -> str:
    if snapshot.agent is None or not snapshot.agent.vacant_in_run:
        return ""
    workers = (
        f"on {size.workers_in_run(snapshot)} of {size.full_size(snapshot.ref.kind, snapshot.record)} workers"
    )
    started = [pod for pod in size.staying(snapshot) if pod.main.started_at]
    if len(started) > sum(snapshot.record.pods.values()) - snapshot.agent.vacant_in_run:
        return f"{workers}; it grows once the new ones have stayed for a while"
    return f"{workers}; {_pending_reason(snapshot, events)}"


def _retrying(snapshot: Snapshot) -> str:
    failed = [pod for pod in snapshot.with_role(snapshot.roles.lead) if pod.main.exit_code]
    if not failed:
        return ""
    last = max(failed, key=lambda pod: pod.created_at)
    return f"{last.name} exited with code {last.main.exit_code}; the cluster retries it within backoff_limit"


def _cannot_start(snapshot: Snapshot, events: list[Event]) -> Verdict | None:
    for pod in snapshot.pods:
        if verdict := _container_cannot_start(pod):
            return verdict
        if verdict := _scheduling_request_ignored(snapshot, pod):
            return verdict
    for event in events:
        if event.kind != "Pod" and (event.reason in _REJECTIONS or _is_permanent(event.message)):
            reason = f"the cluster rejected {event.kind} {event.name} ({event.reason}: {event.message})"
            return Verdict(State.FAILED, reason, Cause.REJECTED)
    return None


def _container_cannot_start(pod: Pod) -> Verdict | None:
    for container in (*pod.init, pod.main, *pod.sidecars):
        if container.state != "waiting":
            continue
        if container.reason in _PERMANENT_IMAGE_ERRORS or _is_permanent(container.message):
            reason = f"pod {pod.name} cannot start ({container.reason}: {container.message})"
            return Verdict(State.FAILED, reason, Cause.REJECTED, pod)
    return None


def _scheduling_request_ignored(snapshot: Snapshot, pod: Pod) -> Verdict | None:
    record = snapshot.record
    if record.pod_group and not pod.queued:
        reason = (
            f"Kueue ignored the pods, which ask for queue {record.pod_group}; enable its `pod` "
            "integration for this namespace, or use a Kubeflow controller"
        )
        return Verdict(State.FAILED, reason, Cause.CLUSTER)
    if record.gang and snapshot.controller.is_custom and not pod.in_gang:
        reason = (
            f"the controller ignored the request for gang scheduling with {record.gang}; "
            'start it with its gang scheduling flag, or use backend="native"'
        )
        return Verdict(State.FAILED, reason, Cause.CLUSTER)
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
    """The most specific reason why not all pods run yet."""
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
    for pod in pending:
        for container in pod.init:
            if container.state == "running":
                return f"init container {container.name} is running"
    if any(not pod.node for pod in pending):
        return "waiting for its pods to be scheduled"
    return snapshot.starting


def _refusal(event: Event) -> str:
    # MPIJob v1's controller words the failure as if it had succeeded, and leaves out the error.
    if event.message.startswith("Created worker pod"):
        return f"{event.reason}: only the controller's log says why; often a quota or an absent PriorityClass"
    return f"{event.reason}: {event.message}"


def _pod_problem(pod: Pod, warning: Event | None) -> str | None:
    if pod.unscheduled:
        # The condition still says "SchedulingGated" for a while after Kueue has admitted the pod.
        is_outdated = pod.queued and not pod.gated and pod.unscheduled.reason == "SchedulingGated"
        if not is_outdated:
            return f"cannot be scheduled ({pod.unscheduled.message or pod.unscheduled.reason})"
    for container in (*pod.init, pod.main):
        if container.state == "waiting" and container.message:
            return f"cannot start yet ({container.reason}: {container.message})"
    return f"cannot start yet ({warning.reason}: {warning.message})" if warning else None
