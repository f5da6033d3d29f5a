"""Whether a new attempt uses one of the job's restarts."""

from airflow_mpi_provider.agent import events as agent_events
from airflow_mpi_provider.job.stored.status import NOT_FAULTS, Cause, FailureReport, State
from airflow_mpi_provider.kubernetes.states.snapshot import Snapshot, Verdict

_REPORT_DELAY = 10.0
"""Seconds after the grace period within which a live kubelet reports the lead's end."""


def is_counted(snapshot: Snapshot, verdict: Verdict, report: FailureReport | None) -> bool:
    if verdict.cause in (Cause.SUSPENSION, Cause.PAUSE):
        return False
    agent = snapshot.agent
    if agent and agent.open_fault and agent.restarts == snapshot.restarts:
        # The ranks have not run since the lead judged that fault.
        return agent.open_fault.is_counted
    if verdict.cause in NOT_FAULTS:
        return False
    cause = agent_events.EXIT
    if verdict.cause is Cause.DISRUPTION:
        cause = agent_events.DISRUPTION
    elif report and report.hardware:
        cause = agent_events.HARDWARE
    return snapshot.budget.counts(cause, _running_seconds(snapshot, verdict), snapshot.tally.saves)


def after_last_save(snapshot: Snapshot, verdict: Verdict, now: float) -> Verdict:
    """Hold a disruption back while the ranks may yet save the checkpoint that spares the budget."""
    agent = snapshot.agent
    lead = snapshot.lead
    if verdict.cause is not Cause.DISRUPTION or verdict.finished_at is None or agent is None or lead is None:
        return verdict
    is_looking = agent.phase == agent_events.RUNNING and snapshot.tally.saves == agent_events.Saves.NONE_NEW
    can_report = lead.main.state == "running" and not (lead.gone or lead.node_lost_at)
    due = verdict.finished_at + max(pod.grace_seconds for pod in snapshot.pods) + _REPORT_DELAY
    if not is_looking or not can_report or verdict.lost_node or now >= due:
        return verdict
    reason = f"{verdict.reason}; its ranks have their grace period to save a checkpoint"
    return Verdict(State.RUNNING, reason, recheck_at=due)


def _running_seconds(snapshot: Snapshot, verdict: Verdict) -> float:
    """From the ranks' last start to the fault. It is 0 if either is not known."""
    agent = snapshot.agent
    if agent and agent.started_at is None and agent.phase == agent_events.ENDED:
        return 0
    started_at = snapshot.tally.resumed_at
    if not started_at and snapshot.restarts == snapshot.record.restarts:
        started_at = verdict.started_at or 0
    if not started_at or verdict.finished_at is None:
        return 0
    began_at = agent.verdict.began_at if agent and agent.verdict else None
    return (began_at or verdict.finished_at - verdict.idle_seconds) - started_at
