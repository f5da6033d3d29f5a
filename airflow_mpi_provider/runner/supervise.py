"""The one wait loop. The blocking operator, the trigger, the sensors and the command line all run it."""

import asyncio
import contextlib
import random
import re
import time
from dataclasses import replace

from airflow_mpi_provider import _python
from airflow_mpi_provider.agent.output import patterns
from airflow_mpi_provider.exceptions import ClusterError, JobTimeoutError
from airflow_mpi_provider.job.stored.status import Cause, FailureReport, JobRef, Outcome, State, Status
from airflow_mpi_provider.job.stored.tracking import Record
from airflow_mpi_provider.kubernetes.states import nodes
from airflow_mpi_provider.kubernetes.states.assess import Timers, assess, ranks_still_save
from airflow_mpi_provider.kubernetes.states.disruption import may_have_lost_a_node
from airflow_mpi_provider.kubernetes.states.snapshot import Snapshot, Verdict
from airflow_mpi_provider.runner.backend import Backend, Observation
from airflow_mpi_provider.runner.diagnose import diagnose_failure, printed_exception
from airflow_mpi_provider.runner.finalize import record
from airflow_mpi_provider.runner.logs import format_1
from airflow_mpi_provider.runner.logs.reader import JobLogs
from airflow_mpi_provider.runner.repairs import Repairs
from airflow_mpi_provider.runner.report.usage import unused_requests
from airflow_mpi_provider.runner.reporter import Reporter, Throttle
from airflow_mpi_provider.runner.status_tracker import StatusTracker
from airflow_mpi_provider.runner.stored_code import LinkRenewal

_RECHECK_SECONDS = 3.0
"""Seconds until a verdict that could not be confirmed is looked at again."""
_PAST_DEADLINE = 20.0
"""Seconds past the deadline for which an unreachable cluster is waited for."""
_PAST_GRACE = 15.0
"""Seconds past its grace period for which a lead whose ranks save is waited for."""
_SAVING = 5.0
_REREAD_BYTES = 2 * 1024 * 1024
_REREAD_SECONDS = 3600.0
_PODS_PER_SECOND = 2000
"""A large job changes all the time, so it is judged less often."""


async def supervise(
    backend: Backend, ref: JobRef, reporter: Reporter, *, deadline: float | None = None
) -> Outcome:
    """Wait until the job has ended and its logs are read.

    The job's pods are left as they are: `finalize` comes next.

    :param deadline: Unix time, on this machine's clock, at which the job has failed.
    :raises ClusterError: if the job cannot be watched.
    """
    supervisor = _Supervisor(backend, ref, reporter, deadline)
    try:
        async with _python.timeout(deadline and max(0, deadline - time.time()) + _PAST_DEADLINE):
            outcome = await supervisor.wait()
    except asyncio.TimeoutError:
        if deadline is None or time.time() < deadline:
            raise
        raise JobTimeoutError(
            f"The task's execution_timeout passed while job {ref.name} could not be reached."
        ) from None
    finally:
        await supervisor.close()
    if reporter.on_success and outcome.state is State.SUCCEEDED:
        await reporter.on_success(backend, outcome)
    return outcome


async def current_status(backend: Backend, ref: JobRef, reporter: Reporter) -> Status:
    """Like `supervise`, without waiting. It is an `Outcome` if the job has ended."""
    supervisor = _Supervisor(backend, ref, reporter, None)
    try:
        return await supervisor.look()
    finally:
        await supervisor.close()


class _Supervisor:
    def __init__(self, backend: Backend, ref: JobRef, reporter: Reporter, deadline: float | None) -> None:
        self._backend = backend
        self._ref = ref
        self._reporter = reporter
        self._deadline = deadline
        self._wake = asyncio.Event()
        self._reported: dict[tuple[State, str], None] = {}
        self._connection_error: str | None = None
        self._saving = Throttle(5)
        self._publishing = Throttle(2)
        self._saved: tuple[object, ...] = ()
        self._saved_at = time.monotonic() - random.uniform(0, _REREAD_SECONDS / 2)
        self._waits = False
        self._published: State | None = None
        self._latest: tuple[Snapshot, Verdict] | None = None
        self._tracker: StatusTracker
        self._logs: JobLogs
        self._repairs: Repairs
        self._link_renewal = LinkRenewal(backend, reporter)

    async def look(self) -> Status:
        snapshot = await self._backend.read(self._ref, events=True)
        return await self._judge(snapshot, fresh=True) or await self._catch_up()

    async def wait(self) -> Outcome:
        self._waits = True
        async with self._backend.observe(self._ref, self._wake.set) as observation:
            while True:
                self._wake.clear()
                self._report_connection_error(observation)
                if snapshot := observation.snapshot():
                    if outcome := await self._judge(snapshot, fresh=False):
                        return await self._read_while_ranks_save(outcome, observation)
                    if len(snapshot.pods) > 50:
                        await asyncio.sleep(len(snapshot.pods) / _PODS_PER_SECOND)
                await self._sleep()

    async def _read_while_ranks_save(self, outcome: Outcome, observation: Observation) -> Outcome:
        """The outcome is stored first, since an evicted lead takes the evidence of the failure with it."""
        assert self._latest is not None
        snapshot = self._logs.informed(self._latest[0])
        if not self._reporter.output or not ranks_still_save(snapshot):
            return outcome
        with contextlib.suppress(ClusterError):  # `finalize` tries again, and reports the error.
            outcome = await record(self._backend, snapshot, outcome)
        self._reporter.info(f"Job {self._ref.name}: its ranks are still saving; waiting for their output.")
        began_at = self._backend.now()
        while (seconds := self._time_left_to_save(snapshot, began_at)) > 0:
            self._logs.update(snapshot, follow=True)
            with contextlib.suppress(asyncio.TimeoutError):
                async with _python.timeout(seconds):
                    await self._wake.wait()
            self._wake.clear()
            snapshot = self._logs.informed(observation.snapshot() or snapshot)
        await self._logs.read_to_end(snapshot, nodes.silent_nodes(snapshot, self._latest[1]))
        return outcome

    def _time_left_to_save(self, snapshot: Snapshot, began_at: float) -> float:
        lead = snapshot.lead
        if lead is None or not ranks_still_save(snapshot):
            return 0
        # A forced deletion shortens the grace period, though the kubelet may let the container run on.
        due = (lead.deleted_at or began_at) + lead.grace_seconds + _PAST_GRACE
        seconds = due - self._backend.now()
        return min(seconds, self._deadline - time.time()) if self._deadline else seconds

    async def close(self) -> None:
        if self._latest is not None:
            await self._logs.close()
            self._backend.note_position(self._ref, self._reporter.reader or "", None)
            if not self._latest[1].state.terminal:
                await self._save(at_once=True)

    async def _sleep(self) -> None:
        recheck_at = self._latest and self._latest[1].recheck_at
        repair_at = self._latest and self._repairs.due_at
        is_paused = self._latest is not None and self._latest[1].state is State.PAUSED
        renewal_at = None if is_paused else self._link_renewal.due_at
        delays = (
            repair_at and repair_at - self._backend.now(),
            renewal_at and renewal_at - self._backend.now(),
            recheck_at and recheck_at - self._backend.now(),
            self._saving.due_in,
            self._publishing.due_in,
        )
        delay = min((max(0.05, each) for each in delays if each is not None), default=None)
        timer = delay and asyncio.get_running_loop().call_later(delay, self._wake.set)
        try:
            await self._wake.wait()
        finally:
            if timer:
                timer.cancel()

    def _on_output(self, urgent: bool) -> None:
        # A flood of output must not become a flood of verdicts.
        if urgent or (self._saving.due_in is None and self._publishing.due_in is None):
            self._wake.set()

    def _report_connection_error(self, observation: Observation) -> None:
        connection_error = observation.connection_error()
        if connection_error and not self._connection_error:
            self._reporter.warn(f"{connection_error} The job keeps running; trying again.")
        elif self._connection_error and not connection_error:
            self._reporter.info("The cluster is reachable again.")
        self._connection_error = connection_error

    async def _judge(self, snapshot: Snapshot, *, fresh: bool) -> Outcome | None:
        first = self._latest is None
        if first and snapshot.root is None and not fresh:
            # A shared watch may not have heard of a new job yet.
            snapshot = await self._backend.read(self._ref)
            fresh = True
        if first:
            self._begin(snapshot)
        if (
            not self._waits
            and not snapshot.outcome
            and _can_ask_agent(snapshot)
            and not format_1.is_used_by(snapshot.record)
        ):
            await self._logs.read_agent_state(snapshot)
        verdict = self._assess(snapshot)
        if verdict.state.terminal and not _is_final(snapshot, verdict):
            snapshot, verdict = await self._confirm(snapshot, fresh=fresh)
        if outcome := snapshot.outcome:
            self._latest = snapshot, Verdict(outcome.state)
            if self._reporter.output:
                await self._logs.catch_up(snapshot, last=True)
            return await self._report_outcome(outcome)
        if verdict.state.terminal:
            snapshot, verdict = await self._read_to_end(snapshot, verdict)
        snapshot = self._logs.informed(snapshot)
        report = None
        if verdict.state.terminal and verdict.state is not State.SUCCEEDED:
            verdict, report = await self._diagnose(snapshot, verdict)
        self._tracker.note(snapshot, verdict, self._backend.now())
        self._latest = snapshot, verdict
        if verdict.state.terminal:
            return await self._conclude(snapshot, verdict, report)
        self._report_state(verdict)
        self._logs.update(snapshot, follow=True)
        if self._waits and verdict.state is State.PAUSED:
            await self._repairs.free_pods(snapshot)
        elif self._waits:
            await self._repairs.carry_out(snapshot)
            await self._link_renewal.carry_out(snapshot)
        if first:
            self._saving.done(self._progress_value())
            self._saved = self._progress_value()
        await self._save()
        await self._publish(snapshot, verdict)
        return None

    def _begin(self, snapshot: Snapshot) -> None:
        self._tracker = StatusTracker(snapshot)
        self._repairs = Repairs(self._backend, self._reporter, self._tracker.avoid_nodes)
        earlier = self._tracker.earlier
        cursors = earlier.cursors if earlier and earlier.reader == self._reporter.reader else {}
        results = self._tracker.results
        self._logs = JobLogs(self._backend, snapshot, self._reporter, results, cursors, self._on_output)
        self._logs.agent = earlier.agent if earlier and cursors else None
        if reader := self._reporter.reader:
            self._logs.shown = self._backend.noted_position(self._ref, reader)
        if snapshot.record.limits.idle and not snapshot.record.agent and not snapshot.outcome:
            self._reporter.warn("time_limits.idle cannot stop this job, since no agent sees all its GPUs.")

    def _assess(self, snapshot: Snapshot, *, log_reachable: bool = True) -> Verdict:
        now = self._backend.now()
        deadline = self._deadline and self._deadline + now - time.time()
        silent_since = self._logs.last_alive_at if log_reachable else None
        snapshot = self._logs.informed(snapshot)
        timers = Timers(
            self._tracker.banked_seconds, silent_since, deadline, self._tracker.starting_since(snapshot, now)
        )
        verdict = assess(snapshot, now, timers)
        needs_new_attempt = self._repairs.verdict or self._link_renewal.verdict
        if needs_new_attempt and not verdict.state.terminal and snapshot.pause is None:
            return replace(needs_new_attempt, started_at=verdict.started_at, finished_at=now)
        return self._with_broken_limit(verdict)

    def _with_broken_limit(self, verdict: Verdict) -> Verdict:
        reason = self._logs.broken_limit
        if reason is None or verdict.cause is Cause.DELETED:
            return verdict
        finished_at = verdict.finished_at or self._backend.now()
        return Verdict(
            State.FAILED, reason, Cause.METRIC, started_at=verdict.started_at, finished_at=finished_at
        )

    async def _confirm(self, seen: Snapshot, *, fresh: bool) -> tuple[Snapshot, Verdict]:
        """Judge again on what the cluster says now: watches lag, each by its own measure."""
        snapshot = seen
        if not fresh:
            read = await self._backend.read(self._ref, events=not seen.events)
            snapshot = replace(
                read.with_deleted_from(seen, self._backend.now()), events=seen.events or read.events
            )
        verdict = self._assess(snapshot)
        is_stall = verdict.cause is Cause.STALL_TIMEOUT
        if is_stall or (verdict.state.terminal and not verdict.lost_node and _can_ask_agent(snapshot)):
            # The agent may still be at work, or may have gone on without the pod in question.
            ask = self._logs.look_for_life if is_stall else self._logs.read_agent_state
            is_reachable = await ask(snapshot)
            verdict = self._assess(snapshot, log_reachable=is_reachable)
            if verdict.recheck_at and verdict.recheck_at > self._backend.now():
                return snapshot, verdict
        soon = self._backend.now() + _RECHECK_SECONDS
        return snapshot, replace(verdict, recheck_at=min(soon, verdict.recheck_at or soon))

    async def _read_to_end(self, snapshot: Snapshot, verdict: Verdict) -> tuple[Snapshot, Verdict]:
        """Read the last output of a job that has ended, and return the verdict that holds after that."""
        snapshot = self._logs.informed(snapshot)
        silent = nodes.silent_nodes(snapshot, verdict)
        await self._logs.read_to_end(snapshot, silent)
        lost = self._logs.lost_nodes
        if lost != set(silent):
            # The cluster has marked a node meanwhile. Its loss may be the cause, and a restart avoids it.
            snapshot, verdict = await self._confirm(snapshot, fresh=False)
        warning = nodes.held_claims(pod for pod in snapshot.pods if pod.node in lost)
        if warning and verdict.state.terminal:
            self._reporter.warn(warning)
        return snapshot, self._with_broken_limit(verdict)

    async def _diagnose(self, snapshot: Snapshot, verdict: Verdict) -> tuple[Verdict, FailureReport | None]:
        report = await diagnose_failure(snapshot, verdict, self._logs)
        until = may_have_lost_a_node(snapshot, verdict, self._backend.now())
        if until and re.search(patterns.SECONDARY_ERROR, report.headline):
            doubt = (
                "a rank has lost touch with another; waiting for the cluster to say whether a node has died"
            )
            return Verdict(State.RUNNING, doubt, started_at=verdict.started_at, recheck_at=until), None
        return verdict, report

    async def _conclude(self, snapshot: Snapshot, verdict: Verdict, report: FailureReport | None) -> Outcome:
        if report is None and snapshot.record.warnings and (raised := await printed_exception(self._logs)):
            warnings = " ".join(snapshot.record.warnings)
            self._reporter.warn(f"The job succeeded, but printed a traceback: {raised}\n{warnings}")
        outcome = Outcome.of(self._tracker.status(snapshot, verdict, self._backend.now(), report))
        if outcome.state is State.SUCCEEDED:
            self._give_advice(snapshot.record, outcome)
        return await self._report_outcome(outcome)

    def _give_advice(self, record: Record, outcome: Outcome) -> None:
        if unseen := [name for name in record.metric_limits if name not in outcome.metrics]:
            self._reporter.warn(
                f"metric_limits names {', '.join(unseen):.300}, which the job never reported."
            )
        if unused := unused_requests(outcome.usage, record.requests, outcome.gpus):
            self._reporter.info(unused)

    async def _report_outcome(self, outcome: Outcome) -> Outcome:
        if outcome.report and outcome.cause in (Cause.PAUSE, Cause.CAPACITY):
            self._reporter.info(f"{outcome.report.headline}.")
            return outcome
        # The caller raises any other report, and it need not be there twice.
        why = f" {outcome.report.headline}" if outcome.report and outcome.will_restart else ""
        self._reporter.info(f"Job {self._ref.name}: {outcome.state}.{why}")
        return outcome

    async def _catch_up(self) -> Status:
        assert self._latest is not None
        snapshot, verdict = self._latest
        if self._reporter.output:
            await self._logs.catch_up(snapshot)
        return self._tracker.status(snapshot, verdict, self._backend.now())

    def _report_state(self, verdict: Verdict) -> None:
        """Say each change of state, and each reason once: an image pull alternates between two for ever."""
        if any(state is not verdict.state for state, _ in self._reported) or len(self._reported) > 20:
            self._reported.clear()
        if (verdict.state, verdict.reason) not in self._reported and (verdict.reason or not self._reported):
            self._reported[verdict.state, verdict.reason] = None
            self._reporter.info(Status(job=self._ref, state=verdict.state, reason=verdict.reason).headline())

    def _progress_value(self) -> tuple[object, ...]:
        """What a successor could not work out from the job itself."""
        assert self._latest is not None
        is_held = self._latest[1].state in (State.QUEUED, State.PAUSED)
        agent = self._logs.agent
        course = (agent.faults, agent.vacant_in_run) if agent else None
        return (
            self._logs.cursors,
            self._tracker.banked_seconds,
            is_held,
            course,
            tuple(self._tracker.avoid_nodes),
            self._tracker.results.measurements.stragglers,
        )

    async def _save(self, *, at_once: bool = False) -> None:
        assert self._latest is not None
        reader = self._reporter.reader
        value = self._progress_value()
        if reader is None or not self._ref.ours:
            return
        # Until the log may have been rotated, a successor gets all but its position by reading it again.
        only_moved = value[1:] == self._saved[1:] and self._logs.unsaved_bytes < _REREAD_BYTES
        recent = time.monotonic() < self._saved_at + _REREAD_SECONDS
        may_share = not at_once and only_moved and recent and self._saving.differs(value)
        if may_share and self._backend.note_position(self._ref, reader, self._logs.cursors):
            self._saving.done(value)
        if self._saving.is_due(value) or (at_once and value != self._saved):
            self._saving.done(value)
            self._saved = value
            self._saved_at = time.monotonic()
            self._logs.unsaved_bytes = 0
            status = self._tracker.status(*self._latest, self._backend.now())
            # Without it a successor repeats some lines, which is no reason to stop watching.
            with contextlib.suppress(ClusterError, asyncio.TimeoutError):
                async with _python.timeout(1 if at_once else _SAVING):
                    await self._backend.save(
                        self._ref,
                        self._tracker.progress(status, reader, self._logs.cursors, self._logs.agent),
                    )

    async def _publish(self, snapshot: Snapshot, verdict: Verdict) -> None:
        if publish := self._reporter.publish:
            results = self._tracker.results
            pods = hash(tuple((pod.uid, pod.node, pod.main.state) for pod in snapshot.pods))
            overview = results.measurements.overview
            reported = (dict(results.metrics), results.result, overview and overview.at)
            value = (verdict.reason, pods, snapshot.restarts, reported)
            if self._publishing.is_due(value) or verdict.state is not self._published:
                self._publishing.done(value)
                self._published = verdict.state
                await publish(self._tracker.status(snapshot, verdict, self._backend.now()))


def _can_ask_agent(snapshot: Snapshot) -> bool:
    lead = snapshot.lead
    return snapshot.record.agent and lead is not None and not nodes.is_marked(lead)


def _is_final(snapshot: Snapshot, verdict: Verdict) -> bool:
    """Whether no later news can change this verdict, which spares a thousand ending jobs a read each."""
    lead = snapshot.lead
    if verdict.state is not State.SUCCEEDED or lead is None:
        return False
    if lead.main.exit_code != 0:
        return False  # The watch on pods lags, and a lead that it does not show may hold the result.
    # Our script ends with 0 only if nothing was told to stop, so its Job's success is proof as well.
    return lead.wrapped and bool(snapshot.roles.hosting)
