"""Evidence that the cluster, not the program, ended a job."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from airflow_mpi_provider.agent import events as agent_events
from airflow_mpi_provider.agent.job import LOST_SILENCE
from airflow_mpi_provider.job.stored.status import Cause, State
from airflow_mpi_provider.kubernetes.states.snapshot import Condition, Pod, Snapshot, Verdict

NODE_LOSS_DELAY = 60.0
"""Seconds that the cluster may take to notice a dead node, which its peers' connections notice sooner."""
SIMULTANEOUS = 2.0
"""Seconds within which the order of two timestamps is unknown. They are whole seconds, and they come from
the clocks of different machines."""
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
"""The reasons of marks that a kubelet sets. It sets them once it has stopped the pod, and never on a pod
that ended by itself."""
_REQUEUED = ("Preempted", "PodsReadyTimeout", "AdmissionCheck", "QueueStopped", "NodeFailures", "NotAdmitted")
"""The reasons for which Kueue evicts a workload that it will admit again."""


@dataclass(frozen=True, slots=True)
class TerminationMessage:
    """What our script in the lead pod said as it ended. Whatever it did not say is empty."""

    word: str = ""
    """One of the words that `tracking` lists."""
    host: str = ""
    """The host name of the worker that the word is about."""


def disrupted(reason: str, pod: Pod | None = None, at: float | None = None) -> Verdict:
    return Verdict(State.DISRUPTED, reason, Cause.DISRUPTION, pod, finished_at=at)


def _describe(pod: Pod) -> str:
    return f"pod {pod.name} on node {pod.node}" if pod.node else f"pod {pod.name}"


def _earliest(verdicts: Iterable[Verdict]) -> Verdict | None:
    return min(verdicts, key=lambda verdict: verdict.finished_at or 0, default=None)


def marked(pods: Iterable[Pod], before: float) -> Verdict | None:
    """The first pod that the cluster marked as disrupted before that time and before its own end."""
    verdicts = []
    for pod in pods:
        mark = pod.disruption
        if mark is None:
            continue
        began_at = _began_at(pod, mark)
        ended_first = pod.main.finished_at and began_at > pod.main.finished_at + SIMULTANEOUS
        if began_at < before and not ended_first:
            verdicts.append(_verdict_of_mark(pod, mark, began_at))
    return _earliest(verdicts)


def _began_at(pod: Pod, mark: Condition) -> float:
    """When the disruption began. A kubelet's mark is later than that, since it stops the pod first."""
    if mark.reason in _BY_THE_KUBELET and pod.main.finished_at is not None:
        return min(mark.at, pod.main.finished_at - SIMULTANEOUS)
    return mark.at


def is_requeued(pod: Pod) -> bool:
    """Whether Kueue is stopping the pod's whole group, which it will admit again."""
    mark = pod.disruption
    if mark is None or mark.type != "TerminationTarget":
        return False
    return any(reason in mark.reason for reason in _REQUEUED)


def _verdict_of_mark(pod: Pod, mark: Condition, began_at: float) -> Verdict:
    why = mark.message or mark.reason
    if is_requeued(pod):
        reason = f"Kueue took its quota back ({why})"
        return Verdict(State.DISRUPTED, reason, Cause.SUSPENSION, finished_at=began_at)
    what = _DESCRIPTIONS.get(mark.reason, "was evicted")
    verdict = disrupted(f"{_describe(pod)} {what} ({why})", pod, began_at)
    if pod.node_lost_at or pod.unreported_since:
        return replace(verdict, lost_node=pod.node)
    return verdict


def node_lost(pod: Pod, at: float | None, idle_seconds: float = 0) -> Verdict:
    verdict = disrupted(f"{_describe(pod)} lost its node, which stopped answering", pod, at)
    return replace(verdict, lost_node=pod.node or None, idle_seconds=idle_seconds)


def deleted(pods: Iterable[Pod], before: float) -> Verdict | None:
    """The first live pod that was deleted before that time. Some schedulers and drainers leave no mark."""
    return _earliest(
        disrupted(f"{_describe(pod)} was deleted", pod, pod.deleted_at)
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
    owners = [snapshot.root]
    if not snapshot.controller.root_is_lead_job:
        owners.extend(snapshot.children)
    for job in owners:
        if job and job.failed and _has_no_reason(job.failed):
            return deleted([lead], job.failed.at + SIMULTANEOUS)
    return None


def _has_no_reason(failed: Condition) -> bool:
    """Whether a Job says only that a pod has failed. One that renumbers has a last rule for that."""
    return failed.reason == "BackoffLimitExceeded" or "has condition PodScheduled" in failed.message


def deleted_while_running(pod: Pod) -> bool:
    """Whether the pod's deletion began before its main container ended."""
    if pod.deleted_at is None:
        return False
    if pod.main.finished_at is None:
        return not (pod.finished and _failed_before_deletion(pod, pod.deleted_at))
    if pod.wrapped and pod.main.message == agent_events.TERMINATED:
        # The time of the deletion may be that of a second one: see `Pod.updated_from`.
        return True
    if pod.deleted_at == pod.main.finished_at:
        # Our scripts never exit with 0 when they are told to stop, so an exit with 0 came first.
        return not (pod.wrapped and pod.main.exit_code == 0)
    return pod.deleted_at < pod.main.finished_at


def _failed_before_deletion(pod: Pod, deleted_at: float) -> bool:
    """Whether a finished pod whose main container never ended had finished before it was deleted.

    Its phase does not tell, because a deletion alone also fails such a pod.
    """
    if pod.reason or pod.phase == "Succeeded":
        return True
    for container in pod.init:
        if not container.exit_code:
            continue
        was_stopped = container.exit_code in _SIGNALLED and container.reason != "OOMKilled"
        if not was_stopped and container.finished_at and container.finished_at < deleted_at:
            return True
    return False


def reported(snapshot: Snapshot) -> Verdict | None:
    """A disruption that a controller recorded, which outlasts the pod itself."""
    for job in (snapshot.root, *snapshot.children):
        failed = job.failed if job else None
        if failed and ("Evicted" in failed.reason or "DisruptionTarget" in failed.message):
            return disrupted(f"a pod was evicted or preempted ({failed.message})", at=failed.at)
    return None


def explaining_failure(snapshot: Snapshot, failed_at: float) -> Verdict | None:
    """A marked disruption, or a dead node, that explains a failure at that time."""
    if verdict := marked(snapshot.pods, failed_at + SIMULTANEOUS):
        return verdict
    noticed_by = failed_at + NODE_LOSS_DELAY
    lost_nodes = (
        node_lost(pod, pod.node_lost_at)
        for pod in snapshot.pods
        if pod.node_lost_at is not None and pod.node_lost_at <= noticed_by and pod.main.state != "terminated"
    )
    if verdict := _earliest(lost_nodes):
        return verdict
    if snapshot.agent and snapshot.agent.failed_at:
        # A controller's report does not say when the disruption began. The agent has seen that it came later.
        return None
    verdict = reported(snapshot)
    if verdict and (verdict.finished_at or 0) <= noticed_by:
        return verdict
    return None


def termination_message(snapshot: Snapshot) -> TerminationMessage:
    lead = snapshot.lead
    if lead is None or lead.main.state != "terminated":
        return TerminationMessage()
    words = lead.main.message.split()
    return TerminationMessage(*words[:2])


def reported_by_lead(snapshot: Snapshot) -> Verdict | None:
    """A disruption that the lead's termination message reports. The pod that it names may be long gone."""
    message = termination_message(snapshot)
    if message.word == agent_events.TERMINATED and snapshot.lead:
        return disrupted(f"{_describe(snapshot.lead)} was told to stop", snapshot.lead)
    if message.word == agent_events.NO_HISTORY:
        return disrupted("its lead and then all its workers were evicted or deleted")
    if message.word == agent_events.WORKER_TERMINATED:
        return disrupted(f"worker {message.host} was evicted or deleted")
    if message.word == agent_events.CUT_OFF and snapshot.lead:
        return disrupted(f"{_describe(snapshot.lead)} was cut off from the cluster", snapshot.lead)
    if message.word == agent_events.WORKER_FENCED:
        return disrupted(f"worker {message.host} and the lead could not reach each other for a while")
    not_replaced = f"worker {message.host} was lost, and no other took its place"
    if message.word == agent_events.WORKER_SILENT:
        for pod in snapshot.pods:
            if pod.hostname == message.host and not pod.finished:
                return node_lost(pod, None, LOST_SILENCE)
        return disrupted(not_replaced)
    if message.word == agent_events.WORKER_MISSING and snapshot.agent and snapshot.agent.faults:
        return disrupted(not_replaced)
    return None


def may_have_lost_a_node(snapshot: Snapshot, verdict: Verdict, now: float) -> float | None:
    """Until when a dead node may yet turn out to be the reason why the program lost a peer."""
    lead = snapshot.lead
    failed = verdict.pod or lead
    if verdict.cause is not Cause.PROGRAM or failed is None:
        return None
    if snapshot.agent or (lead and lead.wrapped and snapshot.roles.hosting):
        # Our scripts check on their workers themselves, so there is no need to wait for the cluster.
        return None
    on_other_nodes = (pod for pod in snapshot.pods if pod.node != failed.node and not pod.gone)
    if not any(pod.main.state == "running" for pod in on_other_nodes):
        return None
    until = (verdict.finished_at or now) + NODE_LOSS_DELAY
    return until if now < until else None
