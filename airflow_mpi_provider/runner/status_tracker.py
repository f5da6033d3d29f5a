"""A job's verdicts over time, folded into its `Status`."""

from itertools import takewhile

from airflow_mpi_provider.agent.events import AgentState, Fault
from airflow_mpi_provider.job.stored.status import (
    NOT_FAULTS,
    Cause,
    Cursor,
    FailureReport,
    Progress,
    State,
    Status,
    Step,
    stored_agent_state,
)
from airflow_mpi_provider.kubernetes.states import healing, nodes, size
from airflow_mpi_provider.kubernetes.states.pause import as_when_paused
from airflow_mpi_provider.kubernetes.states.snapshot import Snapshot, Verdict
from airflow_mpi_provider.runner.logs.results import ResultsAndMetrics
from airflow_mpi_provider.runner.pod_list import listed_pods, pod_summary

MAX_STEPS = 40
MAX_PODS = 64
_MAX_REASON = 500


class StatusTracker:
    def __init__(self, snapshot: Snapshot) -> None:
        saved = snapshot.root and snapshot.root.progress
        self.earlier = Progress.model_validate_json(saved) if saved else None
        status = self.earlier.status if self.earlier else None
        self.results = ResultsAndMetrics(self.earlier)
        self.banked_seconds = self.earlier.banked_seconds if self.earlier else snapshot.record.run_seconds
        self._running_since = self.earlier.running_since if self.earlier else None
        self._started_at = status.started_at if status else None
        self._timeline = list(status.timeline) if status else []
        self._has_own_steps = status is not None and status.job.uid == snapshot.ref.uid
        """Otherwise the timeline is empty, or is that of the earlier attempts."""
        self._seen_at = status.updated_at if status else 0.0
        self._banked_idle = self.earlier.banked_idle_seconds if self.earlier else 0.0
        self._banked_paused = self.earlier.banked_paused_seconds if self.earlier else 0.0
        self._alternative = snapshot.record.alternative
        self.avoid_nodes = dict.fromkeys(status.avoid_nodes if status else snapshot.record.avoid_nodes)

    def starting_since(self, snapshot: Snapshot, now: float) -> float | None:
        """Where the start clock would have begun, had no queue stopped it since the job last ran."""

        def is_of_this_start(step: Step) -> bool:
            # A counted restart and an alternative have clocks of their own.
            is_of_this_turn = (step.restart, step.alternative) == (snapshot.restarts, self._alternative)
            return step.state is not State.RUNNING and is_of_this_turn

        steps = list(takewhile(is_of_this_start, reversed(self._timeline)))[::-1]
        if len(steps) < 2 and not snapshot.record.pod_group:
            return None
        ends = [*(step.at for step in steps[1:]), now]
        return now - sum(
            end - step.at for step, end in zip(steps, ends, strict=False) if step.state is State.STARTING
        )

    def note(self, snapshot: Snapshot, verdict: Verdict, now: float) -> None:
        """Move on to this verdict."""
        snapshot = as_when_paused(snapshot, verdict)
        root = snapshot.root
        self._keep_run_clock(snapshot, verdict, now)
        self._started_at = self._started_at or verdict.started_at
        self._seen_at = now

        restart = snapshot.record.restarts
        begun_at = (root.resumed_at or root.created_at) if root else now
        if snapshot.record.pod_group and verdict.state is State.STARTING:
            begun_at = now  # The cluster does not say when a group of pods was admitted.
        if verdict.state is not State.QUEUED and not self._has_own_steps:
            self._step(Step(state=State.STARTING, at=begun_at, restart=restart), is_news=True)
        self._has_own_steps = True
        faults = snapshot.agent.faults if snapshot.agent else ()
        if verdict.started_at and (verdict.state.terminal or faults or snapshot.pause):
            self._step(_run_of_ranks(snapshot, verdict.started_at, restart))
        for fault in faults:
            self._note_fault(snapshot, fault)
        restart = snapshot.restarts
        if snapshot.pause and (verdict.state is State.PAUSED or verdict.cause is Cause.PAUSE):
            self._step(Step(state=State.PAUSED, at=snapshot.pause.at, restart=restart), is_news=True)
            return
        if faults and faults[-1].resumed_at is None and verdict.state is State.RUNNING:
            self._step(
                Step(state=State.STARTING, at=faults[-1].at, reason=verdict.reason[:200], restart=restart + 1)
            )
            return
        suspension = root.true_condition("Suspended") if root else None
        at = {
            State.QUEUED: suspension.at if suspension else begun_at,
            State.STARTING: begun_at,
            State.RUNNING: verdict.started_at,
        }.get(verdict.state, verdict.finished_at)
        if verdict.state is State.RUNNING:
            # Its reason is about a fault that has just come, not about the time before it.
            step = _run_of_ranks(snapshot, at or now, restart)
        else:
            step = Step(state=verdict.state, at=at or now, reason=verdict.reason[:200], restart=restart)
        self._step(step, is_news=verdict.state.terminal)

    def _keep_run_clock(self, snapshot: Snapshot, verdict: Verdict, now: float) -> None:
        """A queue's suspension stops it. `status` stops it at a pause, which may suspend the job too."""
        root = snapshot.root
        is_held = root is not None and root.is_held and snapshot.pause is None
        if self._running_since is not None and root is not None and snapshot.pause is None:
            suspension = root.true_condition("Suspended")
            # A busy controller stamps a resumption later than the start of the pods that followed it.
            is_same_start = verdict.started_at == self._running_since
            if is_held or ((root.resumed_at or 0) > self._running_since and not is_same_start):
                until = suspension.at if suspension else now if is_held else self._seen_at
                self.banked_seconds += max(0, until - self._running_since)
                self._running_since = None
        if self._running_since is None and not is_held:
            self._running_since = verdict.started_at

    def _note_fault(self, snapshot: Snapshot, fault: Fault) -> None:
        # Time is lost from when training stopped, which can be long before the fault was noticed.
        reason = fault.reason[:200]
        self._step(Step(state=State.DISRUPTED, at=fault.began_at, reason=reason, restart=fault.restart))
        if fault.resumed_at:
            self._step(_run_of_ranks(snapshot, fault.resumed_at, fault.restart + 1))

    def _step(self, step: Step, *, is_news: bool = False) -> None:
        last = self._timeline[-1] if self._timeline else None
        if last and step.restart < last.restart and step.at <= last.at and not is_news:
            return  # The agent tells all its faults each time.
        if last and last.state is State.PAUSED and step.at <= last.at and not is_news:
            return  # Each verdict on a paused job tells again of the time before the pause.
        if last and (last.state, last.restart) == (step.state, step.restart):
            self._timeline[-1] = last.model_copy(
                update={"reason": step.reason or last.reason, "workers": step.workers or last.workers}
            )
            return
        at = max(step.at, last.at if last else 0)
        self._timeline.append(step.model_copy(update={"at": at, "alternative": self._alternative}))
        del self._timeline[1 : -MAX_STEPS + 1]

    def status(
        self, snapshot: Snapshot, verdict: Verdict, now: float, report: FailureReport | None = None
    ) -> Status:
        snapshot = as_when_paused(snapshot, verdict)
        record = snapshot.record
        pause = snapshot.pause
        ended_at = verdict.finished_at or now
        until = min(ended_at, pause.at) if pause else ended_at
        run_seconds = self.banked_seconds + max(0, until - (self._running_since or until))
        gpus = _gpus_of_pods(snapshot, now) if record.gpus is None else record.gpus
        earlier_gpu_seconds = gpus * record.run_seconds if record.gpu_seconds is None else record.gpu_seconds
        gpu_seconds = earlier_gpu_seconds + gpus * (run_seconds - record.run_seconds)
        if record.elasticity and snapshot.agent:
            worker_gpus = record.elasticity.worker_gpus
            gpus -= worker_gpus * snapshot.agent.vacant_in_run
            gpu_seconds -= worker_gpus * size.vacant_seconds(snapshot, self._running_since or until, until)
        idle = min(
            run_seconds, self._banked_idle + verdict.idle_seconds + healing.idle_seconds(snapshot, until)
        )
        elapsed = max(run_seconds, until - (self._started_at or until) - self._banked_paused)
        lost = elapsed - run_seconds + idle
        is_restartable = healing.is_restarted(record, verdict, report)
        is_counted = not verdict.state.terminal or healing.is_counted(snapshot, verdict, report)
        is_allowed = verdict.cause is not Cause.SUSPENSION and snapshot.budget.allows(is_counted=is_counted)
        has_restart_left = is_restartable and is_allowed
        is_requeued = verdict.cause is Cause.SUSPENSION and (record.max_restarts > 0 or record.requeues)
        always_goes_on = verdict.cause in (Cause.PAUSE, Cause.CAPACITY)
        will_restart = (has_restart_left or is_requeued or always_goes_on) and not record.unattended
        could_restart = verdict.state is State.DISRUPTED or (is_restartable and record.max_restarts > 0)
        if report and could_restart and snapshot.ref.ours:
            sequel = _restart_note(snapshot, verdict, will_restart=will_restart, is_counted=is_counted)
            report = report.model_copy(update={"headline": f"{report.headline.rstrip('.')}; {sequel}"})
        pods = listed_pods(snapshot, report.pod if report else None)
        return Status(
            job=snapshot.ref,
            state=verdict.state,
            reason=verdict.reason[:_MAX_REASON],
            cause=verdict.cause,
            report=report,
            restarts=snapshot.restarts,
            uncounted_restarts=snapshot.tally.uncounted,
            will_restart=will_restart,
            is_restart_counted=is_counted,
            started_at=self._started_at,
            finished_at=verdict.finished_at,
            updated_at=now,
            run_seconds=run_seconds,
            workers=size.workers_in_run(snapshot),
            gpus=gpus,
            gpu_seconds=max(0, gpu_seconds),
            idle_seconds=idle,
            lost_seconds=lost,
            paused_seconds=self._banked_paused + (ended_at - until if self._started_at else 0),
            alternative=record.alternative,
            moves=record.moves,
            goodput=None if self._started_at is None else round(1 - lost / (elapsed or 1), 4),
            avoid_nodes=self._nodes_to_avoid(snapshot, verdict, report),
            lost_nodes=_lost_nodes(snapshot, verdict) if verdict.state.terminal else (),
            warnings=tuple(self.results.warnings),
            result=self.results.result,
            metrics=self.results.metrics,
            history=self.results.curves.history(),
            usage=self.results.measurements.usage,
            stragglers=self.results.measurements.stragglers,
            overview=self.results.measurements.overview,
            timeline=tuple(self._timeline),
            pods=tuple(pod_summary(pod, snapshot, verdict) for pod in pods[:MAX_PODS]),
            pod_count=len(pods),
            tensorboard=record.tensorboard,
            job_id=record.job_id or None,
            checkpoints=record.checkpoints,
        )

    def _nodes_to_avoid(
        self, snapshot: Snapshot, verdict: Verdict, report: FailureReport | None
    ) -> tuple[str, ...]:
        if verdict.needs_avoided_nodes or not verdict.state.terminal:
            return tuple(self.avoid_nodes)
        agent = snapshot.agent
        found = [*self.avoid_nodes, *nodes.silent_nodes(snapshot, verdict)]
        given_up = (*agent.stuck, *agent.replace) if agent else ()
        found += [pod.node for pod in snapshot.pods if pod.node_fault or pod.name in given_up]
        if agent and agent.verdict:
            found += [fault.node for fault in agent.verdict.gpu_faults]
        if report and report.hardware and report.node:
            found.append(report.node)
        return tuple(dict.fromkeys(filter(None, found)))

    def progress(
        self, status: Status, reader: str, cursors: dict[str, Cursor], agent: AgentState | None
    ) -> Progress:
        return Progress(
            status=status,
            banked_seconds=self.banked_seconds,
            running_since=self._running_since,
            reader=reader,
            cursors=cursors,
            curve_cursors=self.results.curves.cursors_beyond(cursors),
            banked_idle_seconds=self._banked_idle,
            lead_usage=self.results.measurements.lead_usage,
            banked_usage=self.results.measurements.banked_usage,
            banked_paused_seconds=self._banked_paused,
            agent=stored_agent_state(agent),
        )


def _run_of_ranks(snapshot: Snapshot, at: float, restart: int) -> Step:
    has_size = snapshot.record.elasticity and snapshot.agent and snapshot.agent.started_at
    workers = size.workers_in_run(snapshot, restart) if has_size else None
    return Step(state=State.RUNNING, at=at, restart=restart, workers=workers)


def _gpus_of_pods(snapshot: Snapshot, now: float) -> int:
    if snapshot.pause:
        return snapshot.pause.gpus
    lead = snapshot.lead
    current = healing.current(snapshot, now).pods
    return sum(pod.gpus for pod in current if pod.role != snapshot.roles.lead or pod is lead)


def _lost_nodes(snapshot: Snapshot, verdict: Verdict) -> tuple[str, ...]:
    agent = snapshot.agent
    found = nodes.silent_nodes(snapshot, verdict)
    if agent:
        found += [pod.node for pod in snapshot.pods if pod.name in agent.stuck]
        given_up = (pod.node for pod in snapshot.pods if pod.name in agent.replace)
        found += [node for node in given_up if node not in agent.faulty_nodes]
    return tuple(dict.fromkeys(filter(None, found)))


def _restart_note(snapshot: Snapshot, verdict: Verdict, *, will_restart: bool, is_counted: bool) -> str:
    budget = snapshot.budget
    if snapshot.record.unattended and budget.allows(is_counted=is_counted):
        return "only a task that waits for the job can make it again, and its task has wait=False"
    if not will_restart:
        return f"no restart is left ({budget.used} of {budget.max_restarts} used)"
    if verdict.cause is Cause.CAPACITY:
        return f"alternative {snapshot.record.alternative + 1} is tried next"
    if verdict.cause in NOT_FAULTS:
        return "it starts again, without using a restart"
    return budget.next_restart(is_counted=is_counted)
