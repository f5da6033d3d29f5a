"""Which workers we replace, and when. A successor is a new pod with the host name of the lost one."""

import math
from collections.abc import Iterable

from airflow_mpi_provider.kubernetes.states import cleanup, nodes
from airflow_mpi_provider.kubernetes.states.snapshot import Pod, Snapshot

_MAX_SUCCESSORS = 3
"""How many successors a worker gets that does not start. It may be tied to its node, or ask for something
that every node refuses. After that many the job is made again, which uses a restart."""
_AT_ONCE = 0.0
_NEVER = math.inf


def to_replace(snapshot: Snapshot, now: float) -> list[Pod]:
    """The workers whose nodes have failed them, and for which we start successors."""
    agent = snapshot.agent
    if agent and agent.phase == "ended":
        return []
    asked_by_agent = agent.replace if agent else ()
    workers = _replaceable(snapshot)
    overdue = _overdue(snapshot, workers, now)
    return [pod for pod in workers if pod.name in asked_by_agent or pod.uid in overdue]


def next_replacement(snapshot: Snapshot, now: float) -> float | None:
    """When time alone will add a worker to `to_replace`."""
    times = (due_at(snapshot, pod) for pod in _replaceable(snapshot))
    return min((due for due in times if now < due < _NEVER), default=None)


def _replaceable(snapshot: Snapshot) -> list[Pod]:
    if not snapshot.record.replaces_workers:
        return []
    hosting = snapshot.roles.hosting
    return [pod for pod in snapshot.pods if pod.role in hosting and not pod.gone]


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
    cannot_start_from = _AT_ONCE if worker.node_fault else nodes.unreported_until(worker)
    if cannot_start_from is not None:
        successors = sum(job.hostname == worker.hostname for job in snapshot.children)
        if successors >= _MAX_SUCCESSORS and not worker.deleted_at:
            return _NEVER
        return cannot_start_from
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
