"""Whether a job has ended, and how. Success needs proof, and a disruption excuses the program."""

import math
from datetime import timedelta
from operator import itemgetter

from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.job.stored.status import Cause, State
from airflow_mpi_provider.kubernetes.states import disruption, nodes
from airflow_mpi_provider.kubernetes.states.snapshot import (
    Container,
    JobObject,
    Pod,
    Snapshot,
    Verdict,
    exceeds_own_limit,
)

_DELETION_DELAY = 3.0
"""Seconds to wait after an unexplained deletion: controllers delete pods first and say why afterwards."""
_KUBELET_DELAY = 30.0
"""Seconds for which a pod's phase may lag behind its container's end. Only with it comes word of an
eviction."""
_IDLE_EXIT_DELAY = 60.0
"""Seconds by which workers may end before their launcher, which can be slow to wind down."""


def over_own_limit(snapshot: Snapshot) -> Verdict | None:
    """Controllers and our scripts take this eviction for any other."""
    for pod in snapshot.pods if snapshot.ref.ours and not snapshot.record.elastic else ():
        if exceeds_own_limit(pod.reason, pod.message) and not (snapshot.root and snapshot.root.succeeded):
            reason = f"{pod.role} pod {pod.name} was evicted ({pod.message.strip()})"
            return Verdict(State.FAILED, reason, Cause.PROGRAM, pod, finished_at=pod.main.finished_at)
    return None


def _awaiting_kubelet(pods: list[Pod], now: float) -> Verdict | None:
    """A pod that may have ended because its kubelet stopped it, which has yet to say so."""
    due = [
        pod.main.finished_at + _KUBELET_DELAY
        for pod in pods
        if pod.main.finished_at
        and not (pod.finished or pod.gone or pod.deleted_at or pod.restartable)
        and not any(sidecar.state == "running" for sidecar in pod.sidecars)
        and (pod.main.message == tracking.TERMINATED or not (pod.wrapped or pod.main.message))
    ]
    return Verdict(State.RUNNING, recheck_at=max(due)) if now < max(due, default=0) else None


def termination_verdict(snapshot: Snapshot, now: float) -> Verdict | None:
    """A terminal verdict; a running one while the cause of an end is still unclear; or None."""
    root = snapshot.root
    completed_at = _completed_at(snapshot)
    if completed_at is not None:
        # A program that saves a checkpoint on SIGTERM may well exit with 0.
        required = _required_pods(snapshot)
        interrupted = disruption.marked(required, completed_at) or disruption.deleted(required, completed_at)
        if interrupted is None:
            judged = [pod for pod in required if pod.role in snapshot.roles.deciding]
            return _awaiting_kubelet(judged, now) or Verdict(State.SUCCEEDED, finished_at=completed_at)
    if root is None or root.deleting:
        return Verdict(State.FAILED, "the job was deleted before it ended", Cause.DELETED)
    if root.paused and not root.failed:
        return None
    return (
        _ended_by_suspension(snapshot, root)
        or _past_deadline(snapshot, root)
        or _failure_verdict(snapshot, root, now)
        or (interrupted if completed_at is not None else None)
    )


def _required_pods(snapshot: Snapshot) -> list[Pod]:
    """The pods that the program cannot do without."""
    lead = snapshot.lead
    if snapshot.record.elastic and snapshot.record.pods and snapshot.roles.lead not in snapshot.record.pods:
        # Its controller decides, but says "succeeded" as soon as one pod has.
        done = snapshot.root and snapshot.root.succeeded
        started = [pod for pod in snapshot.pods if pod.main.started_at and not pod.deleted_at]
        return [pod for pod in started if (pod.main.finished_at or math.inf) >= done.at] if done else []
    if snapshot.record.elastic and snapshot.roles.hosting:
        return [lead] if lead else []
    return [pod for pod in snapshot.pods if pod.role != snapshot.roles.lead or pod is lead]


def _completed_at(snapshot: Snapshot) -> float | None:
    """When the whole program had exited with 0, if it has."""
    roles, root = snapshot.roles, snapshot.root
    working = [pod for pod in _required_pods(snapshot) if pod.role not in roles.hosting]
    if any(_failure(pod) for pod in working):
        return None
    judged = [pod for pod in working if pod.role in roles.deciding]
    clean = [pod for pod in judged if pod.main.exit_code == 0 and not disruption.deleted_while_running(pod)]
    expected = sum(snapshot.record.pods.get(role, math.inf) for role in roles.deciding if role != roles.lead)
    if len(clean) > expected and any(pod.role == roles.lead for pod in clean):
        return max(pod.main.finished_at or pod.created_at for pod in clean)
    if root is None or root.failed or not root.succeeded:
        return None
    # The controller looks at the lead alone, so the other roles are judged by their pods.
    if any(pod.role != roles.lead and pod.main.exit_code is None and not pod.deleted_at for pod in judged):
        return None
    if not roles.hosting and any(child.failed for child in snapshot.children):
        return None
    ends = [pod.main.finished_at for pod in judged if pod.main.finished_at and not pod.deleted_at]
    return max(ends, default=root.succeeded.at)


def _failure(pod: Pod) -> Container | None:
    """The container whose failure ended the pod, unless the pod's deletion came first."""
    if disruption.deleted_while_running(pod) or (pod.restartable and not pod.finished):
        return None
    failed = next((container for container in (*pod.init, pod.main) if container.exit_code), None)
    return failed or (pod.main if pod.phase == "Failed" and pod.main.exit_code is None else None)


def _ended_by_suspension(snapshot: Snapshot, root: JobObject) -> Verdict | None:
    if root.paused:
        # The launcher can notice that its workers are going before its own turn comes.
        lost = any(map(disruption.deleted_while_running, snapshot.pods))
    else:
        # Native workers end with their launcher, so a resumed launcher finds none.
        workers = snapshot.with_role(*snapshot.roles.hosting) if snapshot.controller.root_is_lead_job else []
        lead = snapshot.lead
        is_resumed = lead is None or not root.predates_resumption(lead)
        lost = is_resumed and any(_left_before_resumption(pod, lead, root) for pod in workers)
    return Verdict(State.DISRUPTED, "the job was suspended while it ran", Cause.SUSPENSION) if lost else None


def _left_before_resumption(worker: Pod, lead: Pod | None, root: JobObject) -> bool:
    """Every native job is released from a suspension, and a short one can end before that is stamped."""
    ended_at = worker.main.finished_at or math.inf
    if worker.main.exit_code != 0 or ended_at > (root.resumed_at or 0):
        return False
    return lead is None or (ended_at <= lead.created_at and ended_at < (lead.main.started_at or math.inf))


def _past_deadline(snapshot: Snapshot, root: JobObject) -> Verdict | None:
    reason = "the cluster stopped it at its time limit (time_limits.run)"
    if ended := [pod for pod in snapshot.pods if pod.wrapped and pod.main.message == tracking.RUN_TIMEOUT]:
        return Verdict(State.FAILED, reason, Cause.RUN_TIMEOUT, finished_at=min(map(_end, ended)))
    if (lead := snapshot.lead) and lead.wrapped and lead.main.message == tracking.STALL:
        limit = snapshot.record.limits.stall or 0
        reason = f"it showed no progress for {timedelta(seconds=round(limit))} (time_limits.stall)"
        return Verdict(State.FAILED, reason, Cause.STALL_TIMEOUT, finished_at=_end(lead), idle_seconds=limit)
    for job in (root, *snapshot.children):
        failed = job.failed
        if failed and (failed.reason == "DeadlineExceeded" or "specified deadline" in failed.message):
            if any(
                _failure(pod) and _end(pod) < failed.at
                for pod in _required_pods(snapshot)
                if _final(pod, snapshot)
            ):
                return None
            return Verdict(State.FAILED, reason, Cause.RUN_TIMEOUT, finished_at=failed.at)
    return None


def _end(pod: Pod) -> float:
    return (_failure(pod) or pod.main).finished_at or pod.created_at


def _final(pod: Pod, snapshot: Snapshot) -> bool:
    """Whether this pod's failure is the job's, or the cluster will try again."""
    lead = snapshot.roles.lead
    if snapshot.root and snapshot.root.finished:
        return True
    if pod.role != lead:
        return snapshot.ref.ours and not pod.restartable
    retries = snapshot.record.backoff_limit
    return retries is not None and len(snapshot.with_role(lead)) > retries


def _failure_verdict(snapshot: Snapshot, root: JobObject, now: float) -> Verdict | None:
    # What someone else's job survives is for its controller to say.
    required = _required_pods(snapshot) if snapshot.ref.ours or root.finished else []
    failures = sorted((pod for pod in required if _failure(pod) and _final(pod, snapshot)), key=_end)
    children = () if snapshot.record.elastic or snapshot.record.replaces_workers else snapshot.children
    condition = root.failed or next((child.failed for child in children if child.failed), None)

    if verdict := nodes.refused(required):
        return verdict
    if not failures and not condition:
        return _without_failure(snapshot, required, now)

    failed_at = _end(failures[0]) if failures else condition.at if condition else now
    if verdict := disruption.explaining_failure(snapshot, failed_at):
        return verdict
    if verdict := _awaiting_kubelet(required, now):
        return verdict
    lead = snapshot.lead
    # A worker that broke takes the launcher with it, and the two ends can be stamped in either order.
    broken = (pod for pod in failures if pod is not lead and pod.main.message != tracking.TERMINATED)
    if other := next((pod for pod in broken if _end(pod) <= failed_at + 2), None):
        return _pod_failure(other)
    word, host = disruption.termination_message(snapshot)
    deletion = disruption.deleted(required, failed_at) or disruption.counted_as_failure(snapshot)
    if verdict := deletion or disruption.reported_by_lead(snapshot):
        if word == tracking.WORKER_TERMINATED and any(
            pod.hostname == host and pod.main.state == "running" and not pod.deleted_at for pod in required
        ):
            return _after(failed_at + _KUBELET_DELAY, verdict, now)
        return (
            verdict
            if verdict.lost_node
            else _after((verdict.finished_at or failed_at) + _DELETION_DELAY, verdict, now)
        )
    if word == tracking.WORKER_MISSING:
        return Verdict(
            State.FAILED, f"worker {host} never called the lead (time_limits.start)", Cause.START_TIMEOUT
        )
    if word == tracking.WORKER_LOST:
        doubt = f"the launcher lost worker {host}; waiting for the cluster to say why"
        if lead and now < _end(lead) + disruption.NODE_LOSS_DELAY:
            return Verdict(State.RUNNING, doubt, recheck_at=_end(lead) + disruption.NODE_LOSS_DELAY)
    if failures:
        return _pod_failure(failures[0])
    assert condition is not None
    reason = ": ".join(filter(None, (condition.reason, condition.message))) or "its controller says it failed"
    return Verdict(State.FAILED, reason, Cause.PROGRAM, finished_at=condition.at)


def _after(moment: float, verdict: Verdict, now: float) -> Verdict:
    return verdict if now >= moment else Verdict(State.RUNNING, verdict.reason, recheck_at=moment)


def _without_failure(snapshot: Snapshot, required: list[Pod], now: float) -> Verdict | None:
    """How a job has ended although no pod or Job says that it failed."""
    if verdict := disruption.marked(required, math.inf):
        return verdict
    if verdict := disruption.deleted(required, math.inf):
        return _after((verdict.finished_at or 0) + _DELETION_DELAY, verdict, now)
    for due, verdict in sorted(nodes.losses(snapshot, required), key=itemgetter(0)):
        if due <= now:
            return verdict
    return _worker_exited(snapshot, required, now)


def _worker_exited(snapshot: Snapshot, required: list[Pod], now: float) -> Verdict | None:
    """A worker whose own command returned, which would leave the launcher waiting for ever."""
    left = [pod for pod in required if pod.role in snapshot.roles.hosting and pod.main.exit_code == 0]
    if lead := snapshot.lead:
        # These only followed the launcher, whose own end a busy or dead node can be minutes late to report.
        followed = (tracking.RELEASED, tracking.LEAD_GONE)
        left = [pod for pod in left if pod.main.message not in followed or _end(pod) < lead.created_at]
    if not left:
        return None
    pod = min(left, key=_end)
    if pod.main.message == tracking.LEAD_LOST:
        verdict = disruption.disrupted(f"worker {pod.name} and the lead could not reach each other")
    else:
        verdict = Verdict(State.FAILED, f"worker {pod.name} ended before the program did", Cause.PROGRAM, pod)
    due = _end(pod) + _IDLE_EXIT_DELAY
    return verdict if now >= due else Verdict(State.RUNNING, recheck_at=due)


def next_node_loss(snapshot: Snapshot, now: float) -> float | None:
    """When a node that is silent now will count as dead."""
    due = [at for at, _ in nodes.losses(snapshot, _required_pods(snapshot))] if snapshot.ref.ours else []
    return min((at for at in due if at > now), default=None)


def _pod_failure(pod: Pod) -> Verdict:
    container = _failure(pod) or pod.main
    who = f"{pod.role} pod {pod.name}"
    if container is not pod.main:
        who = f"init container {container.name} of {who}"
    if container.exit_code is None:
        what = f"failed ({pod.reason}: {pod.message})"
    else:
        what = f"exited with code {container.exit_code}"
        if container.reason not in ("", "Error"):
            what += f" ({container.reason})"
    name = None if container is pod.main else container.name
    return Verdict(State.FAILED, f"{who} {what}", Cause.PROGRAM, pod, name, finished_at=container.finished_at)
