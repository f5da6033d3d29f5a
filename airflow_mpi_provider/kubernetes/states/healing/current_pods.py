"""Which pods still count for the verdict of a job that replaces its lost workers."""

import math
from dataclasses import replace

from airflow_mpi_provider.agent import events as agent_events
from airflow_mpi_provider.kubernetes.states.disruption import termination_message
from airflow_mpi_provider.kubernetes.states.healing import replacement
from airflow_mpi_provider.kubernetes.states.snapshot import Pod, Snapshot


def current(snapshot: Snapshot, now: float) -> Snapshot:
    """The snapshot without the workers that the job has gone on without, or is about to."""
    dropped_by_agent = snapshot.agent.left if snapshot.agent else ()
    if not snapshot.record.replaces_workers:
        if not dropped_by_agent:
            return snapshot
        return replace(snapshot, pods=tuple(pod for pod in snapshot.pods if pod.name not in dropped_by_agent))
    replaced_unstarted = _replaced_before_they_started(snapshot)
    job_continues = replacement.job_continues(snapshot)
    # Once the job has ended, a lost worker may be the cause, unless its successor had taken over.
    taken_over = set() if job_continues else _taken_over_before_the_end(snapshot)

    def is_replaced(pod: Pod) -> bool:
        if pod.name in dropped_by_agent or pod.main.message == agent_events.REPLACED:
            return True
        if not job_continues and pod.uid not in taken_over:
            return False
        return pod.uid in replaced_unstarted or _is_lost(snapshot, pod, now)

    hosting = snapshot.roles.hosting
    pods = tuple(pod for pod in snapshot.pods if pod.role not in hosting or not is_replaced(pod))
    return replace(snapshot, pods=pods)


def _is_lost(snapshot: Snapshot, worker: Pod, now: float) -> bool:
    if worker.disruption:
        return True
    if worker.main.exit_code == agent_events.SIGTERM_EXIT and worker.main.message == agent_events.TERMINATED:
        return True
    if worker.deleted_at is not None and worker.main.state == "running":
        return True
    return now >= replacement.due_at(snapshot, worker)


def _replaced_before_they_started(snapshot: Snapshot) -> set[str]:
    """The uids of the deleted pods that never started and have a successor.

    We may have deleted them ourselves, while their node was not answering. That node may be back by now.
    """
    unstarted = {pod.uid for pod in snapshot.pods if pod.deleted_at and not pod.main.started_at}
    if not unstarted:
        return unstarted
    return unstarted & replacement.with_successor(snapshot)


def _taken_over_before_the_end(snapshot: Snapshot) -> set[str]:
    """The uids of the pods whose successor ran before the lead ended, unless the lead blames their host.

    The agent's own list of such pods lacks those that were lost before they had called it.
    """
    lead = snapshot.lead
    lead_ended_at = lead.main.finished_at if lead and lead.main.finished_at else math.inf
    blamed_host = termination_message(snapshot).host
    started = (pod for pod in snapshot.pods if pod.main.started_at and pod.main.started_at < lead_ended_at)
    newest = replacement.newest_by_host(pod for pod in started if pod.hostname != blamed_host)

    def is_older(pod: Pod) -> bool:
        newest_created_at = newest.get(pod.hostname, 0)
        if pod.created_at == newest_created_at:
            # A kubelet refuses a pod so quickly that its successor can be created in the same second.
            return not pod.main.started_at
        return pod.created_at < newest_created_at

    return {pod.uid for pod in snapshot.pods if is_older(pod)}
