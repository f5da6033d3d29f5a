"""Whether a new attempt uses one of the job's restarts."""

from airflow_mpi_provider.agent import events as agent_events
from airflow_mpi_provider.job.stored.status import Cause, FailureReport
from airflow_mpi_provider.kubernetes.states.snapshot import Snapshot, Verdict


def is_counted(snapshot: Snapshot, verdict: Verdict, report: FailureReport | None) -> bool:
    if verdict.cause is Cause.SUSPENSION:
        return False
    agent = snapshot.agent
    if agent and agent.open_fault and agent.restarts == snapshot.restarts:
        # The ranks have not run since the lead judged that fault.
        return agent.open_fault.is_counted
    cause = agent_events.EXIT
    if verdict.cause is Cause.DISRUPTION:
        cause = agent_events.DISRUPTION
    elif report and report.hardware:
        cause = agent_events.HARDWARE
    return snapshot.budget.counts(cause, _running_seconds(snapshot, verdict))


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
