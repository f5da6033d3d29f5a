"""When a job cannot be repaired in place, and has to be made again."""

from airflow_mpi_provider.agent import events as agent_events
from airflow_mpi_provider.agent import judge
from airflow_mpi_provider.job.stored.status import Cause, FailureReport, State
from airflow_mpi_provider.job.stored.tracking import Record
from airflow_mpi_provider.kubernetes.states.snapshot import Pod, Snapshot, Verdict

_CAUSES: dict[Cause | None, str] = {
    Cause.DISRUPTION: agent_events.DISRUPTION,
    Cause.STALL_TIMEOUT: agent_events.STALLED,
    Cause.PROGRAM: agent_events.EXIT,
}
"""The judge's names for the causes after which a job may restart."""


def is_restarted(record: Record, verdict: Verdict, report: FailureReport | None) -> bool:
    """Whether this end is one for which the job is made again, while restarts are left."""
    cause = _CAUSES.get(verdict.cause, agent_events.TIME_LIMIT)
    exit_code = None
    if verdict.cause is Cause.PROGRAM and report:
        exit_code = report.exit_code
        if report.hardware:
            cause = agent_events.HARDWARE
        elif report.stacks:
            cause = agent_events.COLLECTIVE_TIMEOUT
    return judge.is_restartable(agent_events.Verdict(cause, exit_code=exit_code), record.restart_on)


def verdict(snapshot: Snapshot) -> Verdict | None:
    """A job that has not ended is made again if it has lost a worker that nobody will replace."""
    agent = snapshot.agent
    record = snapshot.record
    if not record.replaces_workers and (record.elastic or (agent and agent.left)):
        # The job goes on without that worker.
        return None
    if agent and agent.phase == "ended":
        return None
    lost = _lost_worker(snapshot) if record.agent else None
    if lost is None:
        return None
    loss = agent.open_fault.reason if agent and agent.open_fault else f"{lost} was evicted or deleted"
    return Verdict(State.DISRUPTED, f"{loss}, and its Job makes no other pod in its place", Cause.DISRUPTION)


def returning_to_avoided_nodes(snapshot: Snapshot) -> Verdict:
    # A fault of an earlier attempt has used its restart already, and a suspension uses none.
    is_new_fault = snapshot.agent is not None and snapshot.agent.open_fault is not None
    cause = Cause.DISRUPTION if is_new_fault else Cause.SUSPENSION
    reason = "it has to return to the nodes that it was kept off"
    return Verdict(State.DISRUPTED, reason, cause, needs_avoided_nodes=True)


def _lost_worker(snapshot: Snapshot) -> str | None:
    if snapshot.record.renumbers_workers:
        return next((f"a pod of {job.name}" for job in snapshot.children if job.failed), None)
    vacant = _hosts_of_failed_jobs(snapshot)
    if vacant:
        vacant -= {pod.hostname for pod in snapshot.pods if _keeps_its_host(snapshot, pod)}
    return f"worker {min(vacant)}" if vacant else None


def _hosts_of_failed_jobs(snapshot: Snapshot) -> set[str]:
    """The host names for which no Job will create another pod.

    A Job replaces a failed pod only if the pod was marked as disrupted, or its agent exited with 143.
    """
    hosts: set[str] = set()
    for job in snapshot.children:
        for index in job.failed_indexes:
            hosts.add(f"{job.name}-{index}")
    # The newest Job of a host decides. Of two from the same second, the one that has not failed is newer.
    successor_jobs = [job for job in snapshot.children if job.hostname]
    successor_jobs.sort(key=lambda job: (job.created_at, not job.failed))
    for job in successor_jobs:
        if job.failed:
            hosts.add(job.hostname)
        else:
            hosts.discard(job.hostname)
    return hosts


def _keeps_its_host(snapshot: Snapshot, pod: Pod) -> bool:
    """Whether the pod is alive, or is one for which we are about to start a successor."""
    if pod.gone:
        return False
    if pod.node_fault:
        return True
    if snapshot.agent and pod.name in snapshot.agent.replace:
        return True
    is_deleted_on_dead_node = pod.deleted_at and pod.node_lost_at
    return pod.phase != "Failed" and not is_deleted_on_dead_node
