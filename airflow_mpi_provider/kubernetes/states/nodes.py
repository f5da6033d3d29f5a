"""Evidence that a node has failed a job: it has stopped answering, or it cannot run a pod.

We may not read nodes, so all of this comes from the pods.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from airflow_mpi_provider.agent import events as agent_events
from airflow_mpi_provider.agent.job import LEAD_LOST_SILENCE
from airflow_mpi_provider.kubernetes.states import disruption
from airflow_mpi_provider.kubernetes.states.snapshot import Pod, Snapshot, Verdict

_MARK_DELAY = 40.0
"""The fewest seconds that a node has been silent when the cluster marks its pods."""
_MARK_CONFIRMATION = 5.0
"""Seconds for which a mark must stay on a pod. A kubelet that was only late removes the mark."""
_AGENT_CONFIRMATION = 10.0
"""The same for a job under the agent, which stops its ranks meanwhile if its node is only cut off."""
_REPORT_DELAY = 60.0
"""Seconds within which a live kubelet reports on a pod that it has been given."""
_EVICTION_DELAY = 300.0
"""Seconds after which the cluster evicts a marked pod, unless the pod tolerates that."""


@dataclass(frozen=True, slots=True)
class NodeLoss:
    """A node that has stopped answering."""

    due: float
    """The time from which the loss ends the job."""
    verdict: Verdict


def is_marked(pod: Pod) -> bool:
    """Whether the cluster has marked this running pod, because its node has stopped answering."""
    return pod.node_lost_at is not None and pod.main.state == "running" and not pod.gone


def unreported_until(pod: Pod) -> float | None:
    """When the node of a pod on which no kubelet has reported will count as dead.

    The scheduler gives pods to a dead node until the cluster has noticed that it is dead.
    """
    return None if pod.unreported_since is None else pod.unreported_since + _REPORT_DELAY


def silent_nodes(snapshot: Snapshot, verdict: Verdict) -> list[str]:
    """The nodes from which nothing can be read, and which the job's next attempt avoids."""
    names = [verdict.lost_node]
    names.extend(pod.node for pod in snapshot.pods if is_marked(pod))
    return list(dict.fromkeys(name for name in names if name))


def refused(pods: Iterable[Pod]) -> Verdict | None:
    """A pod that its node could not run, through no fault of the program."""
    for pod in pods:
        if pod.node_fault:
            reason = f"node {pod.node} could not run pod {pod.name} ({pod.node_fault})"
            return disruption.disrupted(reason, pod)
    return None


def losses(snapshot: Snapshot, required: list[Pod]) -> list[NodeLoss]:
    """The dead nodes that no pod of the job will report."""
    found = []
    for pod in required:
        due = unreported_until(pod)
        if due and not pod.gone:
            found.append(NodeLoss(due, disruption.node_lost(pod, due)))
    lead = snapshot.lead
    if lead and lead.wrapped and snapshot.roles.hosting:
        # Our lead notices a dead worker sooner than the cluster does, so only its own node is left to us.
        workers = [pod for pod in required if pod is not lead]
        if loss := _loss_of_lead(snapshot, lead, workers):
            found.append(loss)
    else:
        found.extend(_loss_after_mark(pod, _confirmation(snapshot)) for pod in required if is_marked(pod))
    return found


def _confirmation(snapshot: Snapshot) -> float:
    return _AGENT_CONFIRMATION if snapshot.record.agent else _MARK_CONFIRMATION


def _loss_after_mark(pod: Pod, delay: float) -> NodeLoss:
    assert pod.node_lost_at is not None
    return NodeLoss(pod.node_lost_at + delay, disruption.node_lost(pod, pod.node_lost_at, _MARK_DELAY))


def _loss_of_lead(snapshot: Snapshot, lead: Pod, workers: list[Pod]) -> NodeLoss | None:
    if lead.main.state != "running":
        return None
    # Workers without a node, on the lead's node, or on another dead node, cannot report anything.
    reachable = [pod for pod in workers if pod.node not in ("", lead.node) and not is_marked(pod)]
    reporting_loss = [pod for pod in reachable if pod.main.message == agent_events.LEAD_LOST]
    # One worker's report is not enough, since that worker may be the one that was cut off.
    all_report_loss = len(reporting_loss) == len(reachable)
    if reporting_loss and (all_report_loss or is_marked(lead)):
        at = max(pod.main.finished_at or pod.created_at for pod in reporting_loss)
        return NodeLoss(at, disruption.node_lost(lead, at, LEAD_LOST_SILENCE))
    if not is_marked(lead):
        return None
    lead_released_workers = any(pod.main.message == agent_events.RELEASED for pod in workers)
    if lead_released_workers or any(_proves_lead_alive(snapshot, lead, pod) for pod in reachable):
        # Perhaps only the lead's kubelet is down. It may come back and report the program's result.
        loss = _loss_after_mark(lead, _EVICTION_DELAY)
        return NodeLoss(loss.due, replace(loss.verdict, finished_at=loss.due, idle_seconds=0))
    return _loss_after_mark(lead, _confirmation(snapshot))


def _proves_lead_alive(snapshot: Snapshot, lead: Pod, worker: Pod) -> bool:
    """Whether this worker still runs, and would have ended by now if the lead were dead."""
    record = snapshot.record
    workers_end_with_lead = record.agent and record.clean_pod_policy != "None" and not record.backoff_limit
    if not workers_end_with_lead:
        return False
    if worker.main.state != "running" or worker.deleted_at:
        return False
    # A worker that started later may never have reached the lead, and may still be trying to connect.
    both_started_at = max(worker.main.started_at or 0, lead.main.started_at or 0)
    return both_started_at < (lead.node_lost_at or 0) - 2 * disruption.NODE_LOSS_DELAY


def held_claims(pods: Iterable[Pod]) -> str | None:
    """A warning about the volumes of pods on dead nodes, if they have any."""
    holders = [pod for pod in pods if pod.claims and not (pod.finished or pod.gone or pod.unreported_since)]
    if not holders:
        return None
    claims = ", ".join(dict.fromkeys(claim for pod in holders for claim in pod.claims))
    nodes = ", ".join(dict.fromkeys(pod.node for pod in holders))
    return (
        f"Node {nodes} does not answer, and keeps the volume of claim {claims} attached. If that is "
        "ReadWriteOnce, new pods wait for it until the node is back, is deleted, or has the taint "
        "node.kubernetes.io/out-of-service."
    )
