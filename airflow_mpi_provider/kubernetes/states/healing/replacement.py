"""Which pods we take off their nodes, and when."""

import math
from collections.abc import Iterable

from airflow_mpi_provider.agent import events as agent_events
from airflow_mpi_provider.kubernetes.states import cleanup, nodes
from airflow_mpi_provider.kubernetes.states.healing import leads
from airflow_mpi_provider.kubernetes.states.snapshot import Pod, Snapshot

_MAX_SUCCESSORS = 3
"""How many successors a worker gets that does not start. It may be tied to its node, or ask for something
that every node refuses. After that many the job is made again, which uses a restart."""
_AT_ONCE = 0.0
_NEVER = math.inf


def to_replace(snapshot: Snapshot, now: float) -> list[Pod]:
    """The pods whose nodes have failed them, and whose successors must go elsewhere."""
    agent = snapshot.agent
    if agent and agent.phase == "ended":
        return []
    workers = _replaceable(snapshot)
    # The lead can miss that a worker was told to stop. A kubelet that has reported it shows a sound node.
    unexplained = (pod for pod in workers if pod.main.message != agent_events.TERMINATED)
    asked_by_agent = {pod.name for pod in unexplained if agent and pod.name in agent.replace}
    overdue = _overdue(leads.with_current_lead(snapshot, now), workers, now)
    return [pod for pod in workers if pod.name in asked_by_agent or pod.uid in overdue]


def next_replacement(snapshot: Snapshot, now: float) -> float | None:
    """When time alone will add a worker to `to_replace`."""
    times = (due_at(snapshot, pod) for pod in _replaceable(snapshot))
    return min((due for due in times if now < due < _NEVER), default=None)


def _replaceable(snapshot: Snapshot) -> list[Pod]:
    if not _leaves_nodes(snapshot):
        return []
    hosting = snapshot.roles.hosting
    existing = (pod for pod in snapshot.pods if not pod.gone)
    return [pod for pod in existing if pod.role in hosting or leads.has_handed_over(pod)]


def _leaves_nodes(snapshot: Snapshot) -> bool:
    """Under Kueue a job leaves a node only as a whole."""
    return snapshot.record.replaces_workers and not snapshot.record.pod_group


def unscheduled(snapshot: Snapshot) -> list[Pod]:
    """The pods for which the scheduler has found no node."""
    return [pod for pod in snapshot.pods if pod.unscheduled and not (pod.gated or pod.gone or pod.deleted_at)]


def _overdue(snapshot: Snapshot, workers: list[Pod], now: float) -> set[str]:
    """The uids of the workers that need a successor by now and have none."""
    overdue = {pod.uid for pod in workers if now >= due_at(snapshot, pod)}
    if not overdue or not job_continues(snapshot):
        return set()
    lead = snapshot.lead
    if lead and lead.main.state == "terminated":
        return set()
    return overdue - with_successor(snapshot)


def job_continues(snapshot: Snapshot) -> bool:
    """Whether the lead has neither failed nor been lost. Over SSH it fails as soon as a worker is lost."""
    lead = snapshot.lead
    if lead is None:
        return snapshot.root is not None and not snapshot.root.finished
    return not (lead.main.exit_code or lead.deleted_at or lead.disruption or lead.node_fault)


def due_at(snapshot: Snapshot, worker: Pod) -> float:
    """From when we replace a worker without being asked by the agent. Infinity means never."""
    if not _leaves_nodes(snapshot):
        return _NEVER
    if worker.main.message == agent_events.FAULTY_NODE:
        return _NEVER if worker.deleted_at else _AT_ONCE
    cannot_start_from = _AT_ONCE if worker.node_fault else nodes.unreported_until(worker)
    if cannot_start_from is not None:
        return cannot_start_from if worker.deleted_at or _may_start_elsewhere(snapshot, worker) else _NEVER
    agent = snapshot.agent
    if agent and agent.phase == "running":
        # While the ranks run, the agent knows better than the cluster which workers answer.
        return _NEVER
    if worker.finished or worker.main.state == "terminated":
        return _NEVER
    if worker.deleted_at is not None:
        # The worker's Job waits for the pod to end, which a dead node never reports.
        return cleanup.stuck_from(worker)
    if agent and agent.phase and nodes.is_marked(worker):
        return _AT_ONCE
    return _NEVER


def _may_start_elsewhere(snapshot: Snapshot, worker: Pod) -> bool:
    if not snapshot.record.renumbers_workers:
        return sum(job.hostname == worker.hostname for job in snapshot.children) < _MAX_SUCCESSORS
    if worker.unreported_since and snapshot.agent is None:
        # Its Job never repeats the index of a pod on a dead node, and only the agent can use another.
        return False
    refused = (pod for pod in snapshot.pods if pod.node_fault and pod.owner == worker.owner)
    earlier = [pod for pod in refused if pod.deleted_at and pod.deleted_at <= worker.created_at]
    is_tied_to_node = any(pod.node == worker.node for pod in earlier)
    workers = snapshot.record.pods.get(worker.role, 1)
    return not is_tied_to_node and len(earlier) < _MAX_SUCCESSORS * workers


def with_successor(snapshot: Snapshot) -> set[str]:
    """The uids of the pods whose host name belongs to a later pod, or to a Job that we made for one."""
    newest_pod_at = newest_by_host(snapshot.pods)
    successor_jobs = [job for job in snapshot.children if job.hostname and not job.failed]
    successor_jobs.sort(key=lambda job: job.created_at)
    newest_job = {job.hostname: job for job in successor_jobs}

    def has_successor(pod: Pod) -> bool:
        job = newest_job.get(pod.hostname)
        if job and job.name != pod.owner and job.created_at >= pod.created_at:
            return True
        return pod.created_at < newest_pod_at[pod.hostname]

    return {pod.uid for pod in snapshot.pods if has_successor(pod)}


def newest_by_host(pods: Iterable[Pod]) -> dict[str, float]:
    """For each host name, when the last pod with that name was created."""
    return {pod.hostname: pod.created_at for pod in sorted(pods, key=lambda pod: pod.created_at)}
