"""When a job cannot be repaired in place, and has to be made again."""

from airflow_mpi_provider.agent import events as agent_events
from airflow_mpi_provider.agent import judge
from airflow_mpi_provider.job.stored.status import Cause, FailureReport, State
from airflow_mpi_provider.job.stored.tracking import Record
from airflow_mpi_provider.kubernetes.states.snapshot import Pod, Snapshot, Verdict

_OTHER_NODE_TIMEOUT = 30.0
"""Seconds for which a pod waits for another node, before it may use the nodes that have failed the job."""
_CAUSES: dict[Cause | None, str] = {
    Cause.DISRUPTION: agent_events.DISRUPTION,
    Cause.STALL_TIMEOUT: agent_events.STALLED,
    Cause.PROGRAM: agent_events.EXIT,
}
"""The judge's names for the causes after which a job may restart."""


def verdict(snapshot: Snapshot, now: float) -> Verdict | None:
    """Why a job that has not ended has to be made again, if it has."""
    if needs_nodes := _needs_avoided_nodes(snapshot, now):
        return needs_nodes
    return _lacks_a_worker(snapshot)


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


def _needs_avoided_nodes(snapshot: Snapshot, now: float) -> Verdict | None:
    """A pod cannot be scheduled while it is kept off the nodes that have failed the job."""
    agent = snapshot.agent
    is_restarting = agent is not None and agent.phase == "restarting"
    if agent and agent.started_at and not is_restarting:
        return None
    for pod in snapshot.pods:
        if not pod.avoids or not pod.unscheduled:
            continue
        if pod.gated or pod.gone or pod.deleted_at:
            continue
        due = max(pod.unscheduled.at, pod.created_at) + _OTHER_NODE_TIMEOUT
        if now < due:
            state = State.RUNNING if is_restarting else State.STARTING
            reason = f"pod {pod.name} cannot be scheduled ({pod.unscheduled.message})"
            return Verdict(state, reason, recheck_at=due)
        reason = f"it has nowhere else to go than {pod.avoids}, where it has met a fault, so it may return"
        # A fault of an earlier attempt has used its restart already, and a suspension uses none.
        is_new_fault = is_restarting or pod.avoids != ", ".join(snapshot.record.avoid_nodes)
        cause = Cause.DISRUPTION if is_new_fault else Cause.SUSPENSION
        return Verdict(State.DISRUPTED, reason, cause, needs_avoided_nodes=True)
    return None


def _lacks_a_worker(snapshot: Snapshot) -> Verdict | None:
    """A worker is lost, and neither its Job nor we will create another pod with its host name."""
    agent = snapshot.agent
    record = snapshot.record
    if not record.replaces_workers and (record.elastic or (agent and agent.left)):
        # The job goes on without that worker.
        return None
    if agent and agent.phase == "ended":
        return None
    vacant = _hosts_of_failed_jobs(snapshot) if record.agent else set()
    if vacant:
        vacant -= {pod.hostname for pod in snapshot.pods if _keeps_its_host(snapshot, pod)}
    if not vacant:
        return None
    if agent and agent.phase == "restarting":
        loss = agent.faults[-1].reason
    else:
        loss = f"worker {min(vacant)} was evicted or deleted"
    return Verdict(State.DISRUPTED, f"{loss}, and its Job makes no other pod in its place", Cause.DISRUPTION)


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
