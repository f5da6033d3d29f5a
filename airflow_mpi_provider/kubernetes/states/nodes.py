"""Evidence that a node has failed a job: it has stopped answering, or it cannot run a pod.

We may not read nodes, so all of this comes from the pods.
"""

from collections.abc import Iterable
from dataclasses import replace

from airflow_mpi_provider.agent.job import LEAD_LOST_SILENCE
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.kubernetes.states import disruption
from airflow_mpi_provider.kubernetes.states.snapshot import Pod, Snapshot, Verdict

_MARK_DELAY = 40.0
"""The fewest seconds that a node has been silent when the cluster marks its pods."""
_MARK_CONFIRMATION = 5.0
"""Seconds for which a mark must stand. A kubelet that has only been late takes it back."""
_REPORT_DELAY = 60.0
"""Seconds within which a live kubelet reports on a pod that it has been given."""
_EVICTION_DELAY = 300.0
"""Seconds after which the cluster evicts a marked pod, unless the pod tolerates that."""


def is_marked(pod: Pod) -> bool:
    return pod.node_lost_at is not None and pod.main.state == "running" and not pod.gone


def unreported_until(pod: Pod) -> float | None:
    """When the node will count as dead. The scheduler gives pods to a dead node until that is marked."""
    return None if pod.unreported_since is None else pod.unreported_since + _REPORT_DELAY


def silent_nodes(snapshot: Snapshot, verdict: Verdict) -> list[str]:
    """Those from which nothing can be read, and which the job's next attempt avoids."""
    marked = (pod.node for pod in snapshot.pods if is_marked(pod))
    return list(dict.fromkeys(filter(None, (verdict.lost_node, *marked))))


def refused(pods: Iterable[Pod]) -> Verdict | None:
    """A pod that its node could not run, through no fault of the program."""
    for pod in pods:
        if pod.node_fault:
            return disruption.disrupted(
                f"node {pod.node} could not run pod {pod.name} ({pod.node_fault})", pod
            )
    return None


def losses(snapshot: Snapshot, required: list[Pod]) -> list[tuple[float, Verdict]]:
    """Each dead node that no other pod will tell of, with the time from which it ends the job."""
    found = [
        (due, disruption.node_lost(pod, due))
        for pod in required
        if (due := unreported_until(pod)) and not pod.gone
    ]
    lead = snapshot.lead
    if not (lead and lead.wrapped and snapshot.roles.hosting):
        return found + [_by_mark(pod, _MARK_CONFIRMATION) for pod in required if is_marked(pod)]
    # Our lead notices a dead worker itself, and sooner than the cluster does.
    workers = [pod for pod in required if pod is not lead]
    return found + _loss_of_lead(snapshot, lead, workers)


def _by_mark(pod: Pod, delay: float) -> tuple[float, Verdict]:
    assert pod.node_lost_at is not None
    return pod.node_lost_at + delay, disruption.node_lost(pod, pod.node_lost_at, _MARK_DELAY)


def _loss_of_lead(snapshot: Snapshot, lead: Pod, workers: list[Pod]) -> list[tuple[float, Verdict]]:
    if lead.main.state != "running":
        return []
    # Workers on the lead's node, or on another dead one, are as silent as the lead.
    audible = [pod for pod in workers if pod.node != lead.node and not is_marked(pod)]
    lost_it = [pod for pod in audible if pod.main.message == tracking.LEAD_LOST]
    # One worker's word is not enough, since it may be the one that was cut off.
    if lost_it and (len(lost_it) == len(audible) or is_marked(lead)):
        at = max(pod.main.finished_at or pod.created_at for pod in lost_it)
        return [(at, disruption.node_lost(lead, at, LEAD_LOST_SILENCE))]
    if not is_marked(lead):
        return []
    ended_itself = any(pod.main.message == tracking.RELEASED for pod in workers)
    if ended_itself or any(_hears_lead(snapshot, lead, pod) for pod in audible):
        # Only its kubelet may be down, and may yet come back with the program's result.
        due, verdict = _by_mark(lead, _EVICTION_DELAY)
        return [(due, replace(verdict, finished_at=due, idle_seconds=0))]
    return [_by_mark(lead, _MARK_CONFIRMATION)]


def _hears_lead(snapshot: Snapshot, lead: Pod, worker: Pod) -> bool:
    """Whether this worker would have ended by now if the lead were dead."""
    if not snapshot.record.agent or snapshot.record.clean_pod_policy == "None":
        return False
    if snapshot.record.backoff_limit or worker.main.state != "running" or worker.deleted_at:
        return False
    # One that came later may never have reached the lead, and still be dialling.
    joined_by = (lead.node_lost_at or 0) - 2 * disruption.NODE_LOSS_DELAY
    return max(worker.main.started_at or 0, lead.main.started_at or 0) < joined_by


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
