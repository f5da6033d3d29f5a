"""The logs of the pods that decide a job, and what the agent says in them."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace

from pydantic import JsonValue

from airflow_mpi_provider.agent import events
from airflow_mpi_provider.agent.budget import Budget
from airflow_mpi_provider.agent.events import AgentState, Event, PackedOverview, TrainerLog
from airflow_mpi_provider.agent.output.lines import CONTROL
from airflow_mpi_provider.agent.output.mpirun_tags import RANK_TAG, LineJoiner
from airflow_mpi_provider.agent.output.reports import AGAIN, PART
from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.job.stored.status import Cursor
from airflow_mpi_provider.kubernetes.states import nodes, size
from airflow_mpi_provider.kubernetes.states.snapshot import Pod, Snapshot
from airflow_mpi_provider.runner.backend import Backend
from airflow_mpi_provider.runner.logs import format_1
from airflow_mpi_provider.runner.logs.agent_events import AgentLog, shows_trouble, unpacked
from airflow_mpi_provider.runner.logs.lines import unix_time
from airflow_mpi_provider.runner.logs.patterns import Patterns
from airflow_mpi_provider.runner.logs.pod_log import PodLog
from airflow_mpi_provider.runner.logs.results import ResultsAndMetrics
from airflow_mpi_provider.runner.logs.set_up import SetUp
from airflow_mpi_provider.runner.reporter import Reporter

MAX_FOLLOWED = 128
"""Pods of one job whose logs are followed as they grow. The others' are read when it ends."""
_MAX_CURSORS = 512
"""More would not fit into an annotation. A successor repeats the other pods' lines."""
_READERS = 8
_MAX_WARNINGS = 10


class JobLogs:
    def __init__(
        self,
        backend: Backend,
        snapshot: Snapshot,
        reporter: Reporter,
        results: ResultsAndMetrics,
        cursors: dict[str, Cursor],
        moved: Callable[[bool], None],
    ) -> None:
        """:param moved: is called after new lines, with whether the job's course has changed."""
        self.backend = backend
        self.ref = snapshot.ref
        self.record = snapshot.record
        self.reporter = reporter
        self.results = results
        self.results.limits = self.record.metric_limits
        self.patterns = Patterns(self.record, reporter.warn)
        self.has_several_logs = len(snapshot.roles.deciding) > 1
        self.agent: AgentState | None = None
        self.shown: dict[str, Cursor] = {}
        self.unsaved_bytes = 0
        self.pods: dict[str, PodLog] = {}
        self._moved = moved
        self._agent_log = AgentLog(backend, snapshot.ref, self.take_event)
        self._set_up = SetUp(backend)
        self.lost_nodes: set[str] = set()
        """Those that no longer answer. Nothing more is read from them."""
        self._inherited = cursors
        self._is_paused = snapshot.pause is not None
        """The agent takes a pause for a fault, and announces a restart in place that does not come."""
        self._warnings = 0
        self._warned_of: list[str] = []
        """The pods whose missing output has been reported."""
        self._former_leads: list[str] = []
        """Those that have handed over since an earlier reader last looked."""

    @property
    def cursors(self) -> dict[str, Cursor]:
        own = {uid: log.lines.cursor for uid, log in self.pods.items() if log.lines.cursor}
        return dict(list((self._inherited | own).items())[:_MAX_CURSORS])

    @property
    def last_alive_at(self) -> float:
        """An agent that still tells its state also keeps the stall limit itself."""
        printed_at = max((log.last_output_at for log in self.pods.values()), default=0)
        return max(printed_at, self._set_up.lasted_until, self.agent.at if self.agent else 0)

    def update(self, snapshot: Snapshot, *, follow: bool = False) -> None:
        self._is_paused = snapshot.pause is not None
        roles = snapshot.roles
        started = [pod for pod in snapshot.with_role(*roles.deciding) if pod.main.started_at]
        started.sort(key=lambda pod: (pod.role != roles.lead, pod.index, -pod.created_at))
        followed = {pod.uid for pod in started[:MAX_FOLLOWED]}
        # The agent may ask for a new worker, which is worth a stream once a pod shows trouble.
        needs_agent = follow and self.record.agent and shows_trouble(snapshot)
        if needs_agent and snapshot.lead:
            self._agent_log.follow(snapshot.lead)
        needs_output = (follow and self.reporter.output) or (needs_agent and format_1.is_used_by(self.record))
        keeps_limits = follow and bool(self.record.metric_limits) and self.agent is None
        for pod in sorted(started, key=lambda pod: pod.created_at):
            if pod.uid not in self.pods:
                self.pods[pod.uid] = PodLog(self, pod, self._inherited.get(pod.uid))
            log = self.pods[pod.uid]
            log.pod = pod
            log.is_complete |= pod.gone or pod.node in self.lost_nodes
            if (needs_output or keeps_limits) and pod.uid in followed:
                log.follow()
            elif follow and self.record.metric_limits:
                log.unfollow()

    @property
    def broken_limit(self) -> str | None:
        """We keep ``metric_limits`` ourselves only for a job whose lead has no agent."""
        return None if self.agent else self.results.broken_limit

    def informed(self, snapshot: Snapshot) -> Snapshot:
        """The snapshot with what the logs have shown."""
        lead = snapshot.lead
        is_of_earlier_lead = self.agent and lead and self.agent.pod not in ("", lead.name)
        # A lead that has handed over has passed its state on.
        is_outdated = is_of_earlier_lead and not self.record.replaces_lead
        snapshot = replace(snapshot, agent=None if is_outdated else self.agent)
        if not any(pod.node_lost_at for pod in snapshot.pods):
            return snapshot
        return replace(snapshot, pods=tuple(map(self._without_stale_mark, snapshot.pods)))

    def _without_stale_mark(self, pod: Pod) -> Pod:
        """A pod that has printed since the cluster gave its node up is alive, whatever its status says."""
        log = self.pods.get(pod.uid)
        if log is None or pod.node_lost_at is None:
            return pod
        told_at = self.agent.at if self.agent and self.agent.pod == pod.name else 0
        return replace(pod, node_lost_at=None) if max(log.last_output_at, told_at) > pod.node_lost_at else pod

    async def read_agent_state(self, snapshot: Snapshot) -> bool:
        """Bring the agent's state up to date, and return whether the job has one."""
        lead = snapshot.lead
        if lead is None or not self.record.agent or lead.node in self.lost_nodes:
            return False
        if format_1.is_used_by(self.record):
            return await self.catch_up(snapshot)
        agent = self.agent
        if agent and agent.pod == lead.name and agent.phase == events.ENDED and agent.verdict:
            return True
        return await self._agent_log.read(lead)

    async def look_for_life(self, snapshot: Snapshot) -> bool:
        """Bring `last_alive_at` up to date, and return whether that worked."""
        if format_1.is_used_by(self.record):
            return await self.catch_up(snapshot)  # Its scripts do not tell when the program starts.
        if await self.read_agent_state(snapshot):
            return True
        # An agent that starts between these two reads is seen by the second.
        return await self._set_up.look(snapshot) and await self.catch_up(snapshot)

    async def catch_up(self, snapshot: Snapshot, *, last: bool = False) -> bool:
        """Read all that has been printed so far, and return whether that worked."""
        self.update(snapshot)
        logs = list(self.pods.values())
        # One at a time keeps the lines of a small job's pods apart.
        size = 1 if len(logs) <= 2 * _READERS else _READERS
        are_read = []
        for start in range(0, len(logs), size):
            are_read += await asyncio.gather(*(log.catch_up(last=last) for log in logs[start : start + size]))
        return all(are_read)

    async def read_to_end(self, snapshot: Snapshot, lost_nodes: Collection[str]) -> None:
        """Read what an ended job has printed, and then the agent's last word, which outweighs that."""
        self.lost_nodes = set(lost_nodes)
        await self.catch_up(snapshot, last=True)
        if not format_1.is_used_by(self.record):
            await self.read_agent_state(snapshot)
        if self.agent and self.agent.phase == events.ENDED:
            self.results.take_from(self.agent)
        self._warn_of_unread_output(snapshot)

    async def may_answer(self, node: str) -> bool:
        """Whether to ask this node again for a log that it has not given.

        An outage of the API server is waited out, since the result is worth it. A node that has died as the
        job ended is waited for only until the cluster marks it.
        """
        try:
            snapshot = await self.backend.read(self.ref)
        except ClusterError:
            return False
        self.lost_nodes.update(pod.node for pod in self.informed(snapshot).pods if nodes.is_marked(pod))
        for log in self.pods.values():
            log.is_complete |= log.pod.node in self.lost_nodes
        return node not in self.lost_nodes

    def _warn_of_unread_output(self, snapshot: Snapshot) -> None:
        """Say so if a pod was removed, or lost its node, while nobody was reading its log."""
        if not self.reporter.output:
            return
        unread = [log.pod.name for log in self.pods.values() if not log.is_up_to_date]
        known = {log.pod.name for log in self.pods.values()}
        unread += [name for name in self._former_leads if name not in known]
        if snapshot.lead is None and snapshot.lost_pod:
            unread.append(snapshot.lost_pod)
        newly_unread = [name for name in unread[:_MAX_WARNINGS] if name not in self._warned_of]
        self._warned_of += newly_unread
        for name in newly_unread:
            self.reporter.warn(
                f"The last output of {name} is missing: the pod was lost before its log was read."
            )

    async def close(self) -> None:
        await self._agent_log.close()
        for log in self.pods.values():
            await log.pause()
        # Without these cycles a job's memory is free at once, and not at the next full garbage collection.
        self._inherited = self.cursors
        self.pods = {}
        del self._moved

    def note_output(self) -> None:
        self._moved(self.broken_limit is not None)

    def take_event(self, event: Event | str) -> None:
        """Take an event of the agent, or a line that a pod without one has printed again."""
        if isinstance(event, str):
            for line in LineJoiner().feed(event.removeprefix(AGAIN)):
                self.read_report(line if PART in line else f"{AGAIN}{line}", None, {})
        elif isinstance(event, AgentState):
            with self._telling_of_findings():
                self._take_state(event)
        elif isinstance(event, TrainerLog):
            with self._telling_of_findings():
                self.results.take_logged(event)
        elif isinstance(event, PackedOverview):
            self._take_overview(event)

    def _take_overview(self, event: PackedOverview) -> None:
        if overview := unpacked(event):
            summary = overview.summary()
            redact = self.reporter.redact
            stacks = (replace(stack, frames=tuple(map(redact, stack.frames))) for stack in summary.stacks)
            self.results.measurements.take_overview(replace(summary, stacks=tuple(stacks)))

    def _take_state(self, event: AgentState) -> None:
        earlier = self.agent
        if earlier and (event.at, event.number) < (earlier.at, earlier.number):
            return
        if earlier and earlier.open_fault and event.phase == events.WAITING and self.record.replaces_lead:
            return  # The next lead has yet to learn what we know.
        self.agent = event
        self.results.take_from(event)
        if self.record.replaces_lead:
            newly_left = (name for name in event.left if not (earlier and name in earlier.left))
            self._former_leads += [name for name in newly_left if name.startswith(f"{self.ref.name}-")]
        known = {fault.at for fault in earlier.faults} if earlier else set()
        for fault in event.faults:
            if fault.at not in known and not self._is_paused:
                budget = Budget(self.record.max_restarts, restarts=fault.restart, uncounted=fault.uncounted)
                sequel = budget.next_restart(is_counted=fault.is_counted, cause=fault.cause)
                self.reporter.info(f"Job {self.ref.name}: {fault.reason.rstrip('.')}; {sequel}, in place.")
        self._tell_of_size(event, earlier)
        self._moved(earlier is None or _course(event) != _course(earlier))

    def _tell_of_size(self, state: AgentState, earlier: AgentState | None) -> None:
        workers = size.full_size(self.ref.kind, self.record)
        if self.record.elasticity is None or workers is None or state.started_at is None:
            return
        if earlier is None or earlier.started_at is None or earlier.restarts != state.restarts:
            running = workers - state.vacant_in_run
            self.reporter.info(
                f"Job {self.ref.name}: the ranks have started on {running} of {workers} workers."
            )

    def read_report(self, text: str, timestamp: bytes | None, matched: Mapping[str, JsonValue]) -> str | None:
        """Returns the line as it is to be shown, if at all. Without a timestamp it adds to no curve."""
        tag = RANK_TAG.match(text)
        if text.startswith(PART, tag.end() if tag else 0):
            self.read_part(text)
            return None
        if not matched and "::metric::" not in text and "::result::" not in text:
            return text
        with self._warning_of(text):
            return self.results.read(text, unix_time(timestamp) if timestamp else None, matched)
        return text

    def read_part(self, text: str) -> None:
        """Only the reader of a return value keeps its parts."""

    @contextlib.contextmanager
    def _warning_of(self, text: str) -> Iterator[None]:
        try:
            with self._telling_of_findings():
                yield
        except ValueError as error:
            self._warnings += 1
            # A line of ours only repeats what the program has printed before.
            if self._warnings <= _MAX_WARNINGS and not text.startswith(CONTROL):
                self.reporter.warn(f"Ignoring a malformed report, since {error}: {text:.120}")

    @contextlib.contextmanager
    def _telling_of_findings(self) -> Iterator[None]:
        """Say each warning, and name each straggler, when it first appears."""
        warnings = len(self.results.warnings)
        stragglers = len(self.results.measurements.stragglers)
        try:
            yield
        finally:
            for warning in self.results.warnings[warnings:]:
                self.reporter.warn(warning)
            for straggler in self.results.measurements.stragglers[stragglers:]:
                self.reporter.warn(f"{straggler.description}.")


def _course(state: AgentState) -> tuple[object, ...]:
    """The part of a state that a verdict depends on."""
    return state.phase, state.restarts, state.left, state.replace, state.failed_at, state.vacant_in_run
