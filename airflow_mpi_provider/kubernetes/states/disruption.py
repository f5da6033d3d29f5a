"""Evidence that the cluster, not the program, ended a job."""

from collections.abc import Iterable
from dataclasses import replace

from airflow_mpi_provider.agent.job import LOST_SILENCE
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.job.stored.status import Cause, State
from airflow_mpi_provider.kubernetes.states.snapshot import Condition, Pod, Snapshot, Verdict

NODE_LOSS_DELAY = 60.0
"""Seconds that the cluster may take to notice a dead node, which its peers' connections notice sooner."""
_SIMULTANEOUS = 2.0
"""Timestamps are whole seconds, from the clocks of different machines."""
_SIGNALLED = (137, 143)
"""The exit codes after SIGKILL and SIGTERM."""

_DESCRIPTIONS = {
    "PreemptionByScheduler": "was preempted",
    "Preempting": "was preempted",
    "DeletionByTaintManager": "lost its node",
    "DeletionByPodGC": "lost its node",
    "NodeLost": "lost its node",
}
_BY_THE_KUBELET = ("TerminationByKubelet", "Evicted", "Terminated", "Shutdown", "NodeShutdown", "Preempting")
"""The kubelet says so only when the pod has ended, and never of one that ended by itself."""
_REQUEUED = ("Preempted", "PodsReadyTimeout", "AdmissionCheck", "QueueStopped", "NodeFailures", "NotAdmitted")
"""Kueue's reasons for which it would admit a workload again."""


def disrupted(reason: str, pod: Pod | None = None, at: float | None = None) -> Verdict:
    return Verdict(State.DISRUPTED, reason, Cause.DISRUPTION, pod, finished_at=at)


def _where(pod: Pod) -> str:
    return f"pod {pod.name} on node {pod.node}" if pod.node else f"pod {pod.name}"


def _first(verdicts: Iterable[Verdict]) -> Verdict | None:
    return min(verdicts, key=lambda verdict: verdict.finished_at or 0, default=None)


def marked(pods: Iterable[Pod], before: float) -> Verdict | None:
    """The first pod that the cluster marked as disrupted before that time and before its own end."""
    return _first(
        _by_mark(pod, mark)
        for pod in pods
        if (mark := pod.disruption)
        and (at := _began_at(pod, mark)) < before
        and at <= (pod.main.finished_at or at) + _SIMULTANEOUS
    )


def _began_at(pod: Pod, mark: Condition) -> float:
    late = mark.reason in _BY_THE_KUBELET and pod.main.finished_at is not None
    return min(mark.at, (pod.main.finished_at or 0) - _SIMULTANEOUS) if late else mark.at


def _by_mark(pod: Pod, mark: Condition) -> Verdict:
    why, at = mark.message or mark.reason, _began_at(pod, mark)
    if mark.type == "TerminationTarget" and any(reason in mark.reason for reason in _REQUEUED):
        return Verdict(
            State.DISRUPTED, f"Kueue took its quota back ({why})", Cause.SUSPENSION, finished_at=at
        )
    verdict = disrupted(f"{_where(pod)} {_DESCRIPTIONS.get(mark.reason, 'was evicted')} ({why})", pod, at)
    return replace(verdict, lost_node=pod.node) if pod.node_lost_at or pod.unreported_since else verdict


def node_lost(pod: Pod, at: float | None, idle_seconds: float = 0) -> Verdict:
    verdict = disrupted(f"{_where(pod)} lost its node, which stopped answering", pod, at)
    return replace(verdict, lost_node=pod.node or None, idle_seconds=idle_seconds)


def deleted(pods: Iterable[Pod], before: float) -> Verdict | None:
    """The first live pod that was deleted before that time. Some schedulers and drainers leave no mark."""
    return _first(
        disrupted(f"{_where(pod)} was deleted", pod, pod.deleted_at)
        for pod in pods
        if pod.deleted_at is not None and pod.deleted_at < before and deleted_while_running(pod)
    )


def counted_as_failure(snapshot: Snapshot) -> Verdict | None:
    """A deletion of a pod that its owner took for a failure, without waiting for the program."""
    lead = snapshot.lead
    if snapshot.lost_pod and (lead is None or lead.main.exit_code is None):
        return disrupted(f"pod {snapshot.lost_pod} was evicted or deleted")
    if lead is None or lead.restartable:
        return None  # A Job deletes a pod whose container has crashed too often.
    launchers = () if snapshot.controller.root_is_lead_job else snapshot.children
    for job in (snapshot.root, *launchers):
        if job and job.failed and job.failed.reason == "BackoffLimitExceeded":
            return deleted([lead], job.failed.at + _SIMULTANEOUS)
    return None


def deleted_while_running(pod: Pod) -> bool:
    """Whether the pod's deletion began before its main container ended."""
    if pod.deleted_at is None:
        return False
    if pod.main.finished_at is None:
        return not (pod.finished and _failed_before_deletion(pod, pod.deleted_at))
    if pod.wrapped and pod.main.message == tracking.TERMINATED:
        return True  # Whoever first sees it now may find a later stamp: see `Pod.updated_from`.
    # Our scripts never exit with 0 when told to stop, which settles a tie.
    tie_is_clean = pod.wrapped and pod.main.exit_code == 0
    return pod.deleted_at < pod.main.finished_at or (
        pod.deleted_at == pod.main.finished_at and not tie_is_clean
    )


def _failed_before_deletion(pod: Pod, deleted_at: float) -> bool:
    """Of a finished pod whose main container never ended. A deletion alone fails such a pod too."""
    if pod.reason or pod.phase == "Succeeded":
        return True
    return any(
        container.exit_code
        and (container.exit_code not in _SIGNALLED or container.reason == "OOMKilled")
        and (container.finished_at or deleted_at) < deleted_at
        for container in pod.init
    )


def reported(snapshot: Snapshot) -> Verdict | None:
    """A disruption that a controller recorded, which outlasts the pod itself."""
    for job in (snapshot.root, *snapshot.children):
        failed = job and job.failed
        if failed and ("Evicted" in failed.reason or "DisruptionTarget" in failed.message):
            return disrupted(f"a pod was evicted or preempted ({failed.message})", at=failed.at)
    return None


def explaining_failure(snapshot: Snapshot, failed_at: float) -> Verdict | None:
    """A marked disruption, or a dead node, that explains a failure at that time."""
    lost = (
        node_lost(pod, pod.node_lost_at)
        for pod in snapshot.pods
        if pod.node_lost_at is not None
        and pod.node_lost_at <= failed_at + NODE_LOSS_DELAY
        and pod.main.state != "terminated"
    )
    if verdict := marked(snapshot.pods, failed_at + _SIMULTANEOUS) or _first(lost):
        return verdict
    verdict = reported(snapshot)
    return verdict if verdict and (verdict.finished_at or 0) <= failed_at + NODE_LOSS_DELAY else None


def termination_message(snapshot: Snapshot) -> tuple[str, str]:
    """What our script in the lead pod said as it ended: one of `tracking`'s words, and a host name."""
    lead = snapshot.lead
    words = lead.main.message.split() if lead and lead.main.state == "terminated" else []
    word, host, *_ = (*words, "", "")
    return word, host


def reported_by_lead(snapshot: Snapshot) -> Verdict | None:
    """A termination that the lead pod witnessed, of a pod that may be long gone."""
    word, host = termination_message(snapshot)
    if word == tracking.TERMINATED and snapshot.lead:
        return disrupted(f"{_where(snapshot.lead)} was told to stop", snapshot.lead)
    if word == tracking.WORKER_TERMINATED:
        return disrupted(f"worker {host} was evicted or deleted")
    if word in (tracking.WORKER_SILENT, tracking.WORKER_MISSING):
        named = (pod for pod in snapshot.pods if pod.hostname == host and not pod.finished)
        if word == tracking.WORKER_SILENT and (pod := next(named, None)):
            return node_lost(pod, None, LOST_SILENCE)
        if word == tracking.WORKER_SILENT or (snapshot.agent and snapshot.agent.faults):
            return disrupted(f"worker {host} was lost, and no other took its place")
    return None


def may_have_lost_a_node(snapshot: Snapshot, verdict: Verdict, now: float) -> float | None:
    """Until when a program that has only lost touch with a peer may yet be excused by a dead node.

    Our scripts ask their workers themselves. Elsewhere only the cluster can tell, and it takes its time.
    """
    lead, failed = snapshot.lead, verdict.pod or snapshot.lead
    if verdict.cause is not Cause.PROGRAM or not failed or (lead and lead.wrapped and snapshot.roles.hosting):
        return None
    suspects = any(
        pod.main.state == "running" and pod.node != failed.node and not pod.gone for pod in snapshot.pods
    )
    until = (verdict.finished_at or now) + NODE_LOSS_DELAY
    return until if suspects and now < until else None
