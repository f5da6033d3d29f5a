"""A job that ``airflow-mpi pause`` has stopped. Its attempt ends when it is resumed, and another follows."""

from dataclasses import replace

from airflow_mpi_provider.job.stored.status import Cause, Pause, State
from airflow_mpi_provider.kubernetes.states import cleanup
from airflow_mpi_provider.kubernetes.states.snapshot import Pod, Snapshot, Verdict


def outweighs_pause(snapshot: Snapshot, end: Verdict | None) -> bool:
    """Whether this end of the attempt is none that the removal of its pods has brought about."""
    if end is None:
        return False
    has_failed_before = snapshot.agent is not None and snapshot.agent.failed_at is not None
    return end.state is State.SUCCEEDED or end.cause is Cause.DELETED or has_failed_before


def stopping_pods(snapshot: Snapshot, now: float) -> list[Pod]:
    """The pods whose end is still waited for."""
    live = (pod for pod in snapshot.pods if not (pod.finished or pod.gone))
    return [pod for pod in live if not cleanup.stuck_terminating(pod, now)]


def paused_verdict(snapshot: Snapshot, pause: Pause, now: float) -> Verdict:
    paused = Verdict(State.PAUSED, started_at=pause.running_since)
    if stopping := stopping_pods(snapshot, now):
        recheck_at = min((cleanup.stuck_from(pod) for pod in stopping if pod.deleted_at), default=None)
        return replace(paused, reason="its ranks have their grace period to save", recheck_at=recheck_at)
    if pause.resumed_at is None:
        return replace(paused, reason=f"until `airflow-mpi resume {snapshot.ref.name}`")
    return replace(
        paused,
        state=State.DISRUPTED,
        reason="its pause is over",
        cause=Cause.PAUSE,
        finished_at=pause.resumed_at,
    )


def as_when_paused(snapshot: Snapshot, verdict: Verdict) -> Snapshot:
    """The snapshot with the agent's state from before the pause, which the agent takes for a fault."""
    pause = snapshot.pause
    if pause is None or verdict.state is State.SUCCEEDED or verdict.cause is Cause.PROGRAM:
        return snapshot
    return replace(snapshot, agent=pause.agent)
