"""A job whose agent restarts its ranks in place: which pods still count, and what is left for us to do."""

import math
from dataclasses import replace

from airflow_mpi_provider.lifecycle.disruption import termination_message
from airflow_mpi_provider.lifecycle.snapshot import Pod, Snapshot, Verdict
from airflow_mpi_provider.state import tracking
from airflow_mpi_provider.state.status import Cause, FailureReport, State
from airflow_mpi_provider.state.tracking import Record

NOWHERE_ELSE = 30.0
"""Seconds after which a pod that no other node takes may go to those that have failed the job."""
_STALL_BACKSTOP = 150.0
"""Seconds by which we outwait the agent's own stall limit. It takes the stacks, and may restart in place."""
_SIGTERM_EXIT = 143


def current(snapshot: Snapshot) -> Snapshot:
    """Without the workers whose loss the agent has dealt with, or is about to."""
    if not snapshot.record.replaces_workers:
        return snapshot
    lead, left, hosts = (
        snapshot.lead,
        snapshot.agent.left if snapshot.agent else (),
        snapshot.framework.host_roles,
    )
    # By SSH the lead ends when a worker goes, and then all pods count again.
    goes_on = lead is not None and not (lead.main.exit_code or lead.deleted_at or lead.disruption)
    superseded = set() if goes_on else _superseded(snapshot)

    def is_replaced(pod: Pod) -> bool:
        if pod.name in left or pod.main.message == tracking.REPLACED:
            return True
        stopped = pod.main.exit_code == _SIGTERM_EXIT and pod.main.message == tracking.TERMINATED
        leaving = pod.deleted_at is not None and pod.main.state == "running"
        return (goes_on or pod.uid in superseded) and (stopped or leaving or pod.disruption is not None)

    return replace(
        snapshot, pods=tuple(pod for pod in snapshot.pods if pod.role not in hosts or not is_replaced(pod))
    )


def _superseded(snapshot: Snapshot) -> set[str]:
    """The pods whose successor ran before the lead ended, unless the lead blames its end on their host.

    The agent's list lacks those that went before they had called it.
    """
    lead, (_, blamed) = snapshot.lead, termination_message(snapshot)
    end = (lead and lead.main.finished_at) or math.inf
    ran = (pod for pod in snapshot.pods if (pod.main.started_at or math.inf) < end and pod.hostname != blamed)
    newest = {pod.hostname: pod.created_at for pod in sorted(ran, key=lambda pod: pod.created_at)}
    return {pod.uid for pod in snapshot.pods if pod.created_at < newest.get(pod.hostname, 0)}


def to_replace(snapshot: Snapshot) -> list[Pod]:
    """The workers for which the agent asks us to start successors."""
    names = snapshot.agent.replace if snapshot.agent and snapshot.agent.phase != "ended" else ()
    return [pod for pod in snapshot.pods if pod.name in names and not pod.gone] if names else []


def verdict(snapshot: Snapshot, now: float) -> Verdict | None:
    """Why a job of `current` pods that has not ended has to be made again, if it has."""
    agent, record = snapshot.agent, snapshot.record
    restarting = agent is not None and agent.phase == "restarting"
    placing = restarting or not (agent and agent.started_at)
    for pod in snapshot.pods if placing else ():
        if pod.avoids and pod.unscheduled and not pod.gated and not pod.gone:
            if now < (due := max(pod.unscheduled.at, pod.created_at) + NOWHERE_ELSE):
                reason = f"pod {pod.name} cannot be scheduled ({pod.unscheduled.message})"
                return Verdict(State.RUNNING if restarting else State.STARTING, reason, recheck_at=due)
            reason = (
                f"it has nowhere else to go than {pod.avoids}, where it has met a fault, so it may return"
            )
            cause = Cause.DISRUPTION if restarting else Cause.SUSPENSION
            return Verdict(State.DISRUPTED, reason, cause, needs_avoided_nodes=True)
    too_few = sum(not (pod.finished or pod.gone) for pod in snapshot.pods) < sum(record.pods.values())
    given_up = any(child.lost_indexes for child in snapshot.children)
    if restarting and agent and not agent.replace and too_few and given_up:
        reason = f"{agent.faults[-1].reason}, and was killed before it could make way for another"
        return Verdict(State.DISRUPTED, reason, Cause.DISRUPTION)
    return None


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
