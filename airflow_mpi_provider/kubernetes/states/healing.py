"""A job whose agent restarts its ranks in place: which pods still count, and what is left for us to do."""

import math
from collections.abc import Iterable
from dataclasses import replace

from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.job.stored.status import Cause, FailureReport, State
from airflow_mpi_provider.job.stored.tracking import Record
from airflow_mpi_provider.kubernetes.states import cleanup, nodes
from airflow_mpi_provider.kubernetes.states.disruption import termination_message
from airflow_mpi_provider.kubernetes.states.snapshot import Pod, Snapshot, Verdict

NOWHERE_ELSE = 30.0
"""Seconds after which a pod that no other node takes may go to those that have failed the job."""
_STALL_BACKSTOP = 150.0
"""Seconds by which we outwait the agent's own stall limit. It takes the stacks, and may restart in place."""
_SIGTERM_EXIT = 143
_MAX_SUCCESSORS = 3
"""For a worker that does not start. It may name its node, or ask for what every node refuses. After these
the job is made again, which uses a restart."""


def current(snapshot: Snapshot, now: float) -> Snapshot:
    """Without the workers whose loss the agent or we have dealt with, or are about to."""
    if not snapshot.record.replaces_workers:
        return snapshot
    left = snapshot.agent.left if snapshot.agent else ()
    goes_on = _goes_on(snapshot)
    superseded = set() if goes_on else _superseded(snapshot)
    # We may have deleted these ourselves, before a node that has since come back had started them.
    replaced_unstarted = {pod.uid for pod in snapshot.pods if pod.deleted_at and not pod.main.started_at}
    if replaced_unstarted:
        replaced_unstarted &= _with_successor(snapshot)

    def is_replaced(pod: Pod) -> bool:
        if pod.name in left or pod.main.message == tracking.REPLACED:
            return True
        stopped = pod.main.exit_code == _SIGTERM_EXIT and pod.main.message == tracking.TERMINATED
        leaving = pod.deleted_at is not None and pod.main.state == "running"
        given_up = now >= _given_up_at(snapshot, pod)
        lost = stopped or leaving or pod.disruption or given_up or pod.uid in replaced_unstarted
        return bool(lost) and (goes_on or pod.uid in superseded)

    hosts = snapshot.roles.hosting
    return replace(
        snapshot, pods=tuple(pod for pod in snapshot.pods if pod.role not in hosts or not is_replaced(pod))
    )


def _goes_on(snapshot: Snapshot) -> bool:
    """By SSH the lead ends when a worker goes, and then all pods count again."""
    if (lead := snapshot.lead) is None:
        return snapshot.root is not None and not snapshot.root.finished
    return not (lead.main.exit_code or lead.deleted_at or lead.disruption or lead.node_fault)


def _given_up_at(snapshot: Snapshot, pod: Pod) -> float:
    """From when we replace a worker that neither its Job will replace, nor the agent ask us to."""
    due = 0 if pod.node_fault else nodes.unreported_until(pod)
    if due is not None:
        successors = sum(job.hostname == pod.hostname for job in snapshot.children)
        return due if pod.deleted_at or successors < _MAX_SUCCESSORS else math.inf
    phase = snapshot.agent.phase if snapshot.agent else None
    if phase == "running" or pod.finished or pod.main.state == "terminated":
        return math.inf  # While the ranks run, the agent knows better than the cluster who answers.
    if pod.deleted_at is not None:
        return cleanup.stuck_from(pod)  # Its Job waits for the pod's end, which a dead node never reports.
    return 0 if phase and nodes.is_marked(pod) else math.inf


def _with_successor(snapshot: Snapshot) -> set[str]:
    """The pods whose host name a later pod has, or a Job that we have made for one."""
    newest_pod = _newest_by_host(snapshot.pods)
    jobs = (job for job in snapshot.children if job.hostname and not job.failed)
    newest_job = {job.hostname: job for job in sorted(jobs, key=lambda job: job.created_at)}

    def has_successor(pod: Pod) -> bool:
        job = newest_job.get(pod.hostname)
        if job and job.name != pod.owner and job.created_at >= pod.created_at:
            return True
        return pod.created_at < newest_pod[pod.hostname]

    return {pod.uid for pod in snapshot.pods if has_successor(pod)}


def _newest_by_host(pods: Iterable[Pod]) -> dict[str, float]:
    """When the last pod with each host name was made."""
    return {pod.hostname: pod.created_at for pod in sorted(pods, key=lambda pod: pod.created_at)}


def _superseded(snapshot: Snapshot) -> set[str]:
    """The pods whose successor ran before the lead ended, unless the lead blames its end on their host.

    The agent's list lacks those that went before they had called it.
    """
    lead, (_, blamed) = snapshot.lead, termination_message(snapshot)
    end = (lead and lead.main.finished_at) or math.inf
    ran = (pod for pod in snapshot.pods if (pod.main.started_at or math.inf) < end and pod.hostname != blamed)
    newest = _newest_by_host(ran)

    def is_older(pod: Pod) -> bool:
        # A kubelet refuses a pod so quickly that its successor can be made in the same second.
        made_at = newest.get(pod.hostname, 0)
        return pod.created_at < made_at or (pod.created_at == made_at and not pod.main.started_at)

    return {pod.uid for pod in snapshot.pods if is_older(pod)}


def to_replace(snapshot: Snapshot, now: float) -> list[Pod]:
    """The workers whose nodes have failed them, and for which we start successors."""
    agent = snapshot.agent
    lead = snapshot.lead
    if agent and agent.phase == "ended":
        return []
    asked = agent.replace if agent else ()
    workers = _replaceable(snapshot)
    given_up = {pod.uid for pod in workers if now >= _given_up_at(snapshot, pod)}
    if not _goes_on(snapshot) or (lead and lead.main.state == "terminated"):
        given_up.clear()
    elif given_up:
        given_up -= _with_successor(snapshot)
    return [pod for pod in workers if pod.name in asked or pod.uid in given_up]


def next_replacement(snapshot: Snapshot, now: float) -> float | None:
    """When time alone will add a worker to `to_replace`."""
    due = (_given_up_at(snapshot, pod) for pod in _replaceable(snapshot))
    return min((at for at in due if now < at < math.inf), default=None)


def _replaceable(snapshot: Snapshot) -> list[Pod]:
    hosts = snapshot.roles.hosting if snapshot.record.replaces_workers else ()
    return [pod for pod in snapshot.pods if pod.role in hosts and not pod.gone]


def verdict(snapshot: Snapshot, now: float) -> Verdict | None:
    """Why a job that has not ended has to be made again, if it has."""
    agent, record = snapshot.agent, snapshot.record
    restarting = agent is not None and agent.phase == "restarting"
    placing = restarting or not (agent and agent.started_at)
    for pod in snapshot.pods if placing else ():
        if pod.avoids and pod.unscheduled and not (pod.gated or pod.gone or pod.deleted_at):
            if now < (due := max(pod.unscheduled.at, pod.created_at) + NOWHERE_ELSE):
                reason = f"pod {pod.name} cannot be scheduled ({pod.unscheduled.message})"
                return Verdict(State.RUNNING if restarting else State.STARTING, reason, recheck_at=due)
            reason = (
                f"it has nowhere else to go than {pod.avoids}, where it has met a fault, so it may return"
            )
            # A fault of an earlier attempt has used its restart already.
            is_new_fault = restarting or pod.avoids != ", ".join(record.avoid_nodes)
            cause = Cause.DISRUPTION if is_new_fault else Cause.SUSPENSION
            return Verdict(State.DISRUPTED, reason, cause, needs_avoided_nodes=True)
    if (vacant := _vacant_host(snapshot)) is None:
        return None
    loss = agent.faults[-1].reason if restarting and agent else f"worker {vacant} was evicted or deleted"
    return Verdict(State.DISRUPTED, f"{loss}, and its Job makes no other pod in its place", Cause.DISRUPTION)


def _vacant_host(snapshot: Snapshot) -> str | None:
    """A worker whose Job has given it up, as a Job does unless the pod was marked or the agent exited 143."""
    agent = snapshot.agent
    if not snapshot.record.replaces_workers or (agent and agent.phase == "ended"):
        return None
    given_up = {f"{job.name}-{index}" for job in snapshot.children for index in job.failed_indexes}
    successors = (job for job in snapshot.children if job.hostname)
    for job in sorted(successors, key=lambda job: (job.created_at, not job.failed)):
        if job.failed:
            given_up.add(job.hostname)
        else:
            given_up.discard(job.hostname)
    for pod in snapshot.pods if given_up else ():
        alive = pod.phase != "Failed" and not (pod.deleted_at and pod.node_lost_at)
        awaits_successor = pod.node_fault or (agent and pod.name in agent.replace)
        if not pod.gone and (alive or awaits_successor):
            given_up.discard(pod.hostname)
    return min(given_up, default=None)


def silent_since(snapshot: Snapshot, since: float | None) -> float | None:
    agent = snapshot.agent
    if since is None or agent is None or agent.started_at is None:
        return since
    return since + _STALL_BACKSTOP if agent.phase == "running" else None


def idle_seconds(snapshot: Snapshot, until: float) -> float:
    """What this attempt has lost to faults that were met in place."""
    if (agent := snapshot.agent) is None:
        return 0
    return agent.lost_seconds + sum(
        max(0, until - each.began_at) for each in agent.faults if not each.resumed_at
    )


def is_restarted(record: Record, verdict: Verdict, report: FailureReport | None) -> bool:
    """Whether this end is one for which the job is made again, while restarts are left."""
    if verdict.cause is Cause.STALL_TIMEOUT:
        return "stall" in record.restart_on
    if verdict.cause is Cause.PROGRAM and report:
        return report.exit_code in record.restart_on or (report.hardware and "hardware" in record.restart_on)
    return verdict.cause is Cause.DISRUPTION
