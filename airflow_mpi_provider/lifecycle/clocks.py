"""Time limits. They count from the cluster's timestamps, so they survive a change of supervisor."""

from dataclasses import dataclass, replace
from datetime import timedelta

from airflow_mpi_provider.lifecycle.snapshot import JobObject
from airflow_mpi_provider.lifecycle.verdict import Cause, State, Verdict
from airflow_mpi_provider.spec.tracking import Limits


@dataclass(frozen=True, slots=True)
class Clocks:
    """The times that a snapshot does not show."""

    banked_seconds: float = 0
    """Time spent running in earlier attempts, and before suspensions."""
    silent_since: float | None = None
    """Since when the log has been reachable and silent; None while that is not known."""
    deadline: float | None = None


def apply_limits(verdict: Verdict, root: JobObject, limits: Limits, clocks: Clocks, now: float) -> Verdict:
    """Turn a waiting verdict into a timeout, or say when it will become one."""
    due: list[tuple[float, Cause, str]] = []

    def limit(name: str, seconds: float | None, since: float, cause: Cause, lapse: str) -> None:
        if seconds is not None:
            span = timedelta(seconds=round(seconds))
            due.append((since + seconds, cause, f"{lapse} {span} (time_limits.{name})"))

    if verdict.state is State.QUEUED:
        suspension = root.holding("Suspended")
        since = suspension.at if suspension else now if root.resumed_at else root.created_at
        limit("queued", limits.queued, since, Cause.QUEUED_TIMEOUT, "it was not admitted within")
    elif verdict.state is State.STARTING:
        # Just after a resumption, the controller has not stamped it yet.
        since = now if root.paused and not root.incomplete else root.resumed_at or root.created_at
        limit("start", limits.start, since, Cause.START_TIMEOUT, "it did not start within")
    elif verdict.started_at is not None:
        since = verdict.started_at - clocks.banked_seconds
        limit("run", limits.run, since, Cause.RUN_TIMEOUT, "it ran for longer than")
        if clocks.silent_since is not None:
            since = max(clocks.silent_since, verdict.started_at)
            limit("stall", limits.stall, since, Cause.STALL_TIMEOUT, "it printed nothing for")
    if clocks.deadline is not None:
        due.append((clocks.deadline, Cause.DEADLINE, "the task's execution_timeout passed"))
    if not due:
        return verdict
    moment, cause, lapse = min(due)
    if now < moment:
        return replace(verdict, recheck_at=min(moment, verdict.recheck_at or moment))
    reason = f"{lapse}: {verdict.reason}" if verdict.reason else lapse
    return Verdict(State.FAILED, reason, cause, started_at=verdict.started_at)
