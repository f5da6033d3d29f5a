"""A job's verdicts over time, folded into its `Status`."""

from airflow_mpi_provider.lifecycle.snapshot import Pod, Snapshot, Verdict
from airflow_mpi_provider.logs.results import ResultsAndMetrics
from airflow_mpi_provider.state.status import (
    Cause,
    Cursor,
    FailureReport,
    PodSummary,
    Progress,
    State,
    Status,
    Step,
)

MAX_STEPS = 40
MAX_PODS = 64
_MAX_REASON = 500


class StatusTracker:
    def __init__(self, snapshot: Snapshot) -> None:
        saved = snapshot.root and snapshot.root.progress
        self.earlier = Progress.model_validate_json(saved) if saved else None
        status = self.earlier.status if self.earlier else None
        self.results = ResultsAndMetrics(status)
        self.banked_seconds = self.earlier.banked_seconds if self.earlier else snapshot.record.run_seconds
        self._running_since = self.earlier.running_since if self.earlier else None
        self._started_at = status.started_at if status else None
        self._timeline = list(status.timeline) if status else []
        self._seen_at = status.updated_at if status else 0.0

    def note(self, snapshot: Snapshot, verdict: Verdict, now: float) -> None:
        """Move on to this verdict."""
        root = snapshot.root
        if self._running_since is not None and root is not None:
            suspension = root.true_condition("Suspended")
            if root.paused or (root.resumed_at or 0) > self._running_since:
                until = suspension.at if suspension else now if root.paused else self._seen_at
                self.banked_seconds += max(0, until - self._running_since)
                self._running_since = None
        if self._running_since is None and not (root and root.paused):
            self._running_since = verdict.started_at
        self._started_at = self._started_at or verdict.started_at
        self._seen_at = now

        restart = snapshot.record.restarts
        begun_at = (root.resumed_at or root.created_at) if root else now
        if verdict.state is not State.QUEUED and not self._timeline:
            self._step(Step(state=State.STARTING, at=begun_at, restart=restart))
        if verdict.state.terminal and verdict.started_at:
            self._step(Step(state=State.RUNNING, at=verdict.started_at, restart=restart))
        suspension = root.true_condition("Suspended") if root else None
        at = {
            State.QUEUED: suspension.at if suspension else begun_at,
            State.STARTING: begun_at,
            State.RUNNING: verdict.started_at,
        }.get(verdict.state, verdict.finished_at)
        self._step(Step(state=verdict.state, at=at or now, reason=verdict.reason[:200], restart=restart))

    def _step(self, step: Step) -> None:
        last = self._timeline[-1] if self._timeline else None
        if last and (last.state, last.restart) == (step.state, step.restart):
            self._timeline[-1] = last.model_copy(update={"reason": step.reason or last.reason})
            return
        self._timeline.append(step.model_copy(update={"at": max(step.at, last.at if last else 0)}))
        del self._timeline[1 : -MAX_STEPS + 1]

    def status(
        self, snapshot: Snapshot, verdict: Verdict, now: float, report: FailureReport | None = None
    ) -> Status:
        record = snapshot.record
        until = verdict.finished_at or now
        run_seconds = self.banked_seconds + max(0, until - (self._running_since or until))
        lead_role, lead = snapshot.framework.lead, snapshot.lead
        gpus = sum(pod.gpus for pod in snapshot.pods if pod.role != lead_role or pod is lead)
        will_restart = (verdict.cause is Cause.DISRUPTION and record.restarts < record.max_restarts) or (
            verdict.cause is Cause.SUSPENSION and record.max_restarts > 0
        )
        if report and verdict.state is State.DISRUPTED and snapshot.ref.ours:
            sequel = _restart_note(snapshot, verdict, will_restart)
            report = report.model_copy(update={"headline": f"{report.headline.rstrip('.')}; {sequel}"})
        pods = sorted(
            snapshot.pods,
            key=lambda pod: (pod.name != (report and report.pod), pod.role != lead_role, pod.role, pod.index),
        )
        return Status(
            job=snapshot.ref,
            state=verdict.state,
            reason=verdict.reason[:_MAX_REASON],
            cause=verdict.cause,
            report=report,
            restarts=record.restarts,
            will_restart=will_restart,
            started_at=self._started_at,
            finished_at=verdict.finished_at,
            updated_at=now,
            run_seconds=run_seconds,
            gpus=gpus,
            gpu_seconds=gpus * run_seconds,
            result=self.results.result,
            metrics=self.results.metrics,
            history={name: tuple(points) for name, points in self.results.history.items()},
            timeline=tuple(self._timeline),
            pods=tuple(map(_summary, pods[:MAX_PODS])),
            pod_count=len(pods),
            tensorboard=record.tensorboard,
        )

    def progress(self, status: Status, reader: str, cursors: dict[str, Cursor]) -> Progress:
        return Progress(
            status=status,
            banked_seconds=self.banked_seconds,
            running_since=self._running_since,
            reader=reader,
            cursors=cursors,
        )


def _restart_note(snapshot: Snapshot, verdict: Verdict, will_restart: bool) -> str:
    record = snapshot.record
    if not will_restart:
        return f"no restart is left ({record.restarts} of {record.max_restarts} used)"
    if verdict.cause is Cause.SUSPENSION:
        return "it starts again, without using a restart"
    return f"restart {record.restarts + 1} of {record.max_restarts} follows"


def _summary(pod: Pod) -> PodSummary:
    if pod.disruption:
        state = pod.disruption.reason
    elif pod.main.state == "terminated":
        state = f"{pod.main.reason or 'Exited'} ({pod.main.exit_code})" if pod.main.exit_code else "Completed"
    elif pod.deleted_at:
        state = "Deleted"
    else:
        state = "Running" if pod.main.state == "running" else pod.main.reason or pod.phase
    return PodSummary(name=pod.name, role=pod.role, node=pod.node, state=state)
