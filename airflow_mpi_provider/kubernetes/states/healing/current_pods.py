"""Which pods still count for the verdict of a job that replaces its lost workers."""

import math
from dataclasses import replace

from airflow_mpi_provider.agent import events as agent_events
from airflow_mpi_provider.kubernetes.states import disruption
from airflow_mpi_provider.kubernetes.states.healing import leads, replacement
from airflow_mpi_provider.kubernetes.states.snapshot import Pod, Snapshot

_GIVEN_UP = (agent_events.REPLACED, agent_events.FAULTY_NODE)


def current(snapshot: Snapshot, now: float) -> Snapshot:
    """The snapshot without the pods that the job has gone on without, or is about to."""
    dropped_by_agent = snapshot.agent.left if snapshot.agent else ()
    if not snapshot.record.replaces_workers:
        if not dropped_by_agent:
            return snapshot
        return replace(snapshot, pods=tuple(pod for pod in snapshot.pods if pod.name not in dropped_by_agent))
    snapshot = _without_stops_by_own_job(leads.with_current_lead(snapshot, now))
    replaced_unstarted = _replaced_before_they_started(snapshot)
    job_continues = replacement.job_continues(snapshot)
    # Once the job has ended, a lost worker may be the cause, unless its successor had taken over.
    taken_over = set() if job_continues else _taken_over_before_the_end(snapshot)

    def is_replaced(pod: Pod) -> bool:
        if disruption.is_requeued(pod):
            return False
        if pod.name in dropped_by_agent or pod.main.message in _GIVEN_UP:
            return True
        if not job_continues and pod.uid not in taken_over:
            return False
        return pod.uid in replaced_unstarted or _is_lost(snapshot, pod, now)

    hosting = snapshot.roles.hosting
    pods = tuple(pod for pod in snapshot.pods if pod.role not in hosting or not is_replaced(pod))
    return replace(snapshot, pods=pods)


def _without_stops_by_own_job(snapshot: Snapshot) -> Snapshot:
    """A Job that renumbers deletes its pods once one of them has exited with 0. That is no disruption."""
    if not snapshot.record.renumbers_workers:
        return snapshot
    conditions = {job.name: job.true_condition("SuccessCriteriaMet") for job in snapshot.children}
    ended_at = {name: condition.at for name, condition in conditions.items() if condition}
    for pod in snapshot.with_role(*snapshot.roles.hosting):
        if pod.main.exit_code == 0 and pod.main.finished_at:
            ended_at[pod.owner] = min(pod.main.finished_at, ended_at.get(pod.owner, math.inf))
    if not ended_at:
        return snapshot

    def undeleted(pod: Pod) -> Pod:
        since = ended_at.get(pod.owner, math.inf) - disruption.SIMULTANEOUS
        if pod.deleted_at is None or pod.deleted_at < since or pod.disruption:
            return pod
        if pod.main.state != "terminated" and not pod.finished:
            return replace(pod, deleted_at=None)
        has_lost_lead = pod.main.message == agent_events.LEAD_LOST
        main = replace(
            pod.main, exit_code=0, message=pod.main.message if has_lost_lead else agent_events.LEAD_GONE
        )
        return replace(pod, deleted_at=None, phase="Succeeded", main=main, init=())

    return replace(snapshot, pods=tuple(map(undeleted, snapshot.pods)))


def _is_lost(snapshot: Snapshot, worker: Pod, now: float) -> bool:
    if worker.disruption:
        return True
    if worker.main.exit_code == agent_events.SIGTERM_EXIT and worker.main.message == agent_events.TERMINATED:
        return True
    if snapshot.record.renumbers_workers:
        asks_for_successor = worker.main.exit_code == agent_events.SUCCESSOR_EXIT
        if asks_for_successor or disruption.deleted_while_running(worker):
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
    blamed_host = disruption.termination_message(snapshot).host
    if snapshot.record.renumbers_workers and snapshot.agent and snapshot.agent.verdict:
        # A successor has another host name, but the agent's verdict names any worker that it has missed.
        return {pod.uid for pod in snapshot.pods if pod.hostname != blamed_host}
    started = (pod for pod in snapshot.pods if pod.main.started_at and pod.main.started_at < lead_ended_at)
    newest = replacement.newest_by_host(pod for pod in started if pod.hostname != blamed_host)

    def is_older(pod: Pod) -> bool:
        newest_created_at = newest.get(pod.hostname, 0)
        if pod.created_at == newest_created_at:
            # A kubelet refuses a pod so quickly that its successor can be created in the same second.
            return not pod.main.started_at
        return pod.created_at < newest_created_at

    return {pod.uid for pod in snapshot.pods if is_older(pod)}
