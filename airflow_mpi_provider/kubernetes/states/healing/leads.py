"""A job whose lead hands over to a successor, while its workers stay."""

from dataclasses import replace

from airflow_mpi_provider.agent import events as agent_events
from airflow_mpi_provider.kubernetes.states import disruption
from airflow_mpi_provider.kubernetes.states.snapshot import Pod, Snapshot

_REPORT_DELAY = 10.0
"""Seconds after a pod's grace period within which a live kubelet reports its end."""
_USUAL_GRACE = 30.0


def has_handed_over(pod: Pod) -> bool:
    words = (agent_events.HANDED_OVER, agent_events.FAULTY_NODE)
    return pod.main.exit_code == agent_events.SUCCESSOR_EXIT and pod.main.message in words


def with_current_lead(snapshot: Snapshot, now: float) -> Snapshot:
    """The snapshot without the leads that have handed over. One that is about to do so seems undisturbed."""
    root = snapshot.root
    newest = snapshot.lead
    if not snapshot.record.replaces_lead or root is None or newest is None:
        return snapshot
    if disruption.is_requeued(newest):
        return snapshot
    others = [pod for pod in snapshot.pods if pod.role != newest.role]
    # The Job records the indexes that it has given up only a moment later.
    root = replace(root, failed_indexes=tuple(range(newest.index + has_handed_over(newest))))
    if has_handed_over(newest):
        return replace(snapshot, root=root, pods=tuple(others))
    if now < (handover_due(snapshot) or 0):
        newest = replace(newest, deleted_at=None, disruption=None)
    return replace(snapshot, root=root, pods=(newest, *others))


def handover_due(snapshot: Snapshot) -> float | None:
    """By when a lead that has been told to stop will have handed over, if it can."""
    lead = snapshot.lead
    if not snapshot.record.replaces_lead or lead is None:
        return None
    if lead.gone or lead.node_lost_at or lead.main.state != "running":
        return None
    if lead.deleted_at:
        return lead.deleted_at + lead.grace_seconds + _REPORT_DELAY
    return lead.disruption.at + _USUAL_GRACE + _REPORT_DELAY if lead.disruption else None
