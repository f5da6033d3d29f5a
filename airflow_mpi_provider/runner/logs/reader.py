"""Reading a job's output: each line once and in order, across broken streams and changes of supervisor."""

import asyncio
import contextlib
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from operator import attrgetter, itemgetter

from pydantic import JsonValue, ValidationError

from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.job.backend_values import LogGoneError, LogQuery
from airflow_mpi_provider.job.stored.status import AgentState, Cursor, JobRef
from airflow_mpi_provider.job.stored.tracking import BEGIN, CONTROL, stem
from airflow_mpi_provider.kubernetes.states.snapshot import Pod, Snapshot
from airflow_mpi_provider.runner.backend import Backend
from airflow_mpi_provider.runner.logs.lines import (
    RANK_TAG,
    Line,
    LineJoiner,
    LogLines,
    position_of,
    unix_time,
)
from airflow_mpi_provider.runner.logs.patterns import Patterns
from airflow_mpi_provider.runner.logs.presentation import Presentation
from airflow_mpi_provider.runner.logs.results import PART, ResultsAndMetrics
from airflow_mpi_provider.runner.reporter import Reporter

MAX_FOLLOWED = 128
"""Pods of one job whose logs are followed as they grow. The others' are read when it ends."""
_MAX_CURSORS = 512
"""More would not fit into an annotation. A successor repeats the other pods' lines."""
_READERS = 8
_END = f"{CONTROL}end"
_REPEATED_RESULT = f"{CONTROL}result::"
_REMEMBERED_LINES = 40
_REMEMBERED_RANKS = 2048
_MAX_WARNINGS = 10
_READ_TRIES = 6
_MAX_PARTS = 1000
_MAX_PART_LENGTH = 4096


class PodLog:
    """One pod's log, and how far it has been read."""

    def __init__(self, owner: "JobLogs", pod: Pod, cursor: Cursor | None) -> None:
        self.pod = pod
        self.lines = LogLines(cursor)
        self.last_output_at = unix_time(cursor.timestamp) if cursor else 0.0
        self.complete = False
        self.recent: deque[str] = deque(maxlen=_REMEMBERED_LINES)
        """For the report, in case the pod is gone by then."""
        self.rank_hosts: list[str] = []
        self._owner = owner
        self._shown_until = position_of(owner.shown.get(pod.uid))
        """A predecessor may have shown lines since it last saved the job's progress."""
        self._in_curves_until = owner.results.curves.inherited_until(pod.uid)
        self._joiner, self._presentation = LineJoiner(), Presentation(owner.record.log_ranks)
        self._folded = False
        self._begun = cursor is not None
        self._follower: asyncio.Task[None] | None = None
        self._chunk_at = 0.0
        self._longest_unfinished = 0

    def follow(self) -> None:
        if self._follower is None and not self.complete:
            self._follower = asyncio.create_task(self._follow())

    async def pause(self, *, drain: bool = False) -> None:
        if follower := self._follower:
            # A stream that lags behind an ended container may hold lines that rotation has since taken.
            while drain and not follower.done() and time.monotonic() - self._chunk_at < 0.5:
                await asyncio.wait([follower], timeout=0.1)
            self._follower = None
            follower.cancel()
            await asyncio.wait([follower])

    async def _follow(self) -> None:
        failures = 0
        while not self.complete:
            began = time.monotonic()
            with contextlib.suppress(ClusterError, LogGoneError):
                await self._read(follow=True)
            failures = failures + 1 if time.monotonic() - began < 10 else 0
            await asyncio.sleep(min(15.0, 0.25 * 2 ** min(failures, 6)))

    async def catch_up(self, *, last: bool) -> bool:
        """Read all that has been printed so far, and return whether that worked."""
        await self.pause(drain=self.pod.main.state == "terminated")
        for failures in range(_READ_TRIES if last else 1):
            try:
                if not self.complete:
                    await self._read(follow=False)
            except LogGoneError:
                break
            except ClusterError as error:
                if last and (failures == _READ_TRIES - 1 or not await self._cluster_is_reachable()):
                    self._owner.reporter.warn(
                        f"The end of the log of {self.pod.name} cannot be read. {error}"
                    )
                    break
                await asyncio.sleep(0.25 * 2**failures)
            else:
                self._take(self.lines.close() if last else [], last=last)
                return True
        return False

    async def _cluster_is_reachable(self) -> bool:
        """Wait out an outage: the result is worth it, which it is not when only one node is silent."""
        try:
            await self._owner.backend.read(self._owner.ref)
        except ClusterError:
            return False
        return True

    async def _read(self, *, follow: bool) -> None:
        owner, ended, unfinished = self._owner, self.pod.main.state == "terminated", 0
        stream = owner.backend.log(owner.ref, self.pod, LogQuery(since=self.lines.reopen(), follow=follow))
        async with contextlib.aclosing(stream):
            async for chunk in stream:
                self._chunk_at = time.monotonic()
                owner.unsaved_bytes += len(chunk)
                if lines := self._without_shown(self.lines.feed(chunk)):
                    self._longest_unfinished = 0
                    self._take(lines)
                # A progress bar is a sign of life too, though it never ends its line.
                _, newline, rest = chunk.rpartition(b"\n")
                unfinished = len(rest) + (0 if newline else unfinished)
                grows = unfinished > max(self._longest_unfinished, 1024) and not newline
                if grows and not owner.record.progress_pattern:
                    self._longest_unfinished, self.last_output_at = unfinished, owner.backend.now()
                await asyncio.sleep(0)
        if ended and not self.pod.restartable:
            self.complete = True
            self._take(self.lines.close(), last=True)

    def _without_shown(self, lines: list[Line]) -> list[Line]:
        """The others still count for the results and the job's state."""
        shown = bisect_right(lines, self._shown_until, key=attrgetter("position"))
        if shown:
            reporter = self._owner.reporter
            self._owner.reporter = Reporter()
            try:
                self._take(lines[:shown])
            finally:
                self._owner.reporter = reporter
        return lines[shown:]

    def _take(self, lines: list[Line], *, last: bool = False) -> None:
        owner, earlier = self._owner, self._owner.agent
        if lines and owner.reporter.output:
            self._report_gap(lines[0].text)
        self._begun |= bool(lines)
        # lead.sh ends the output with _END, even in the middle of a line. A rank's own is followed by filler.
        whole = [
            line if joined == line.text else Line(line.timestamp, joined, line.position)
            for line in lines
            for joined in self._joiner.feed(_END if line.text == _END else line.text.removesuffix(_END))
        ]
        if last and (cursor := self.lines.cursor):
            end = position_of(cursor)
            whole += [Line(cursor.timestamp.encode(), text, end) for text in self._joiner.close()]
        for is_control, run in groupby(whole, lambda line: line.text.startswith(CONTROL)):
            if is_control:
                for line in run:
                    self._control(line.text, line.timestamp)
            else:
                self._output(list(run))
        if last and owner.reporter.output:
            self._show([(False, line) for line in self._presentation.close()])
            self._fold(None)
        if lines:
            owner.moved(owner.agent != earlier)

    def _output(self, lines: list[Line]) -> None:
        owner = self._owner
        texts = [line.text for line in lines]
        matched = owner.patterns.metrics(texts)
        if matched or owner.patterns.show_life(texts) or any("::metric::" in text for text in texts):
            self.last_output_at = max(self.last_output_at, unix_time(lines[-1].timestamp))
        shown = [
            self._read_report(line, matched.get(index, {}))
            if index in matched or "::" in line.text
            else line.text
            for index, line in enumerate(lines)
        ]
        self.recent.extend(text[:1000] for text in texts[-_REMEMBERED_LINES:])
        if owner.reporter.output:
            self._show([each for text in shown if text is not None for each in self._presentation.sort(text)])

    def _read_report(self, line: Line, matched: Mapping[str, JsonValue]) -> str | None:
        is_new = line.position > self._in_curves_until
        return self._owner.read_report(line.text, line.timestamp if is_new else None, matched)

    def _show(self, lines: list[tuple[bool, str]]) -> None:
        owner, prefix = self._owner, f"{stem(self._owner.ref.name)}-"
        name = self.pod.hostname if self.pod.hostname.startswith(prefix) else self.pod.name
        label = f"[{name.removeprefix(prefix)}] " if owner.several else ""
        for is_traceback, run in groupby(lines, itemgetter(0)):
            if write := (is_traceback and owner.reporter.traceback) or owner.reporter.output:
                write([label + text if label and not RANK_TAG.match(text) else text for _, text in run])

    def _control(self, line: str, timestamp: bytes) -> None:
        owner, (word, _, rest) = self._owner, line.removeprefix(CONTROL).partition(" ")
        # Other lines of ours may quote a report that the program has printed before.
        if line.startswith((_REPEATED_RESULT, PART)):
            owner.read_report(line, None, {})
        elif word == "rank-start" and len(self.rank_hosts) < _REMEMBERED_RANKS:
            self.rank_hosts.append(f"{line:.300}")
        elif word == "run":
            self.rank_hosts.clear()
            self.recent.clear()
        elif word in ("rank-exit", "hang"):
            self.recent.append(line)
        elif word == "state":
            owner.read_state(rest)
        elif word == "transport" and owner.reporter.output:
            owner.reporter.info(f"Transport: {rest:.200}.")
        elif word == "fold" and not owner.several:
            self._fold(rest or None)
        if word in ("run", "state") or (word == "alive" and not owner.record.progress_pattern):
            self.last_output_at = max(self.last_output_at, unix_time(timestamp))

    def _fold(self, title: str | None) -> None:
        reporter = self._owner.reporter
        if reporter.fold and reporter.output and self._folded != bool(title):
            self._folded = bool(title)
            reporter.fold(title)

    def _report_gap(self, first: str) -> None:
        warn, name = self._owner.reporter.warn, self.pod.name
        if gap := self.lines.gap:
            self.lines.gap = None
            warn(
                f"Lines of {name} between {gap[0]} and {gap[1]} may be missing: "
                "the cluster no longer has them."
            )
        elif not self._begun and self.pod.wrapped and first != BEGIN:
            warn(f"The first lines of {name} are missing: the cluster no longer has them.")


class JobLogs:
    """The logs of the pods that decide a job."""

    def __init__(
        self,
        backend: Backend,
        snapshot: Snapshot,
        reporter: Reporter,
        results: ResultsAndMetrics,
        cursors: dict[str, Cursor],
        moved: Callable[[bool], None],
    ) -> None:
        """:param moved: is called after new lines, with whether the agent's state has changed."""
        self.backend, self.ref, self.reporter, self.moved = backend, snapshot.ref, reporter, moved
        self.record, self.several = snapshot.record, len(snapshot.roles.deciding) > 1
        self.agent: AgentState | None = None
        self.shown: dict[str, Cursor] = {}
        self.unsaved_bytes = 0
        self.patterns = Patterns(self.record, reporter.warn)
        self.results = results
        self._lost_nodes: Collection[str] = ()
        self.pods: dict[str, PodLog] = {}
        self._inherited = cursors
        self._warnings = 0

    @property
    def cursors(self) -> dict[str, Cursor]:
        own = {uid: at for uid, log in self.pods.items() if (at := log.lines.cursor)}
        return dict(list((self._inherited | own).items())[:_MAX_CURSORS])

    @property
    def last_output_at(self) -> float:
        return max((log.last_output_at for log in self.pods.values()), default=0)

    def update(self, snapshot: Snapshot, *, follow: bool = False) -> None:
        roles = snapshot.roles
        started = [pod for pod in snapshot.with_role(*roles.deciding) if pod.main.started_at]
        started.sort(key=lambda pod: (pod.role != roles.lead, pod.index, -pod.created_at))
        # The agent asks for new workers in its log, which is worth a stream once a pod shows trouble.
        troubled = any(pod.node_lost_at or pod.deleted_at or pod.finished for pod in snapshot.pods)
        healing = (
            self.record.replaces_workers and troubled and any(pod.main.state == "running" for pod in started)
        )
        followed = {pod.uid for pod in started[:MAX_FOLLOWED]}
        for pod in sorted(started, key=lambda pod: pod.created_at):
            log = self.pods.get(pod.uid) or PodLog(self, pod, self._inherited.get(pod.uid))
            self.pods[pod.uid], log.pod = log, pod
            log.complete |= pod.gone or pod.node in self._lost_nodes
            if follow and (self.reporter.output or healing) and pod.uid in followed:
                log.follow()

    def without_stale_marks(self, snapshot: Snapshot) -> Snapshot:
        """A pod that has printed since the cluster gave its node up is alive, whatever its status says."""
        if not any(pod.node_lost_at for pod in snapshot.pods):
            return snapshot

        def corrected(pod: Pod) -> Pod:
            log = self.pods.get(pod.uid)
            if log and pod.node_lost_at and log.last_output_at > pod.node_lost_at:
                return replace(pod, node_lost_at=None)
            return pod

        return replace(snapshot, pods=tuple(map(corrected, snapshot.pods)))

    def abandon(self, nodes: Collection[str]) -> None:
        """Stop reading from nodes that no longer answer."""
        self._lost_nodes = nodes

    async def catch_up(self, snapshot: Snapshot, *, last: bool = False) -> bool:
        self.update(snapshot)
        logs, read = list(self.pods.values()), []
        # One at a time keeps the lines of a small job's pods apart.
        size = 1 if len(logs) <= 2 * _READERS else _READERS
        for start in range(0, len(logs), size):
            read += await asyncio.gather(*(log.catch_up(last=last) for log in logs[start : start + size]))
        return all(read)

    async def close(self) -> None:
        for log in self.pods.values():
            await log.pause()
        # Without these cycles a job's memory is free at once, and not at the next full garbage collection.
        self._inherited, self.pods = self.cursors, {}
        del self.moved

    def read_report(self, text: str, timestamp: bytes | None, matched: Mapping[str, JsonValue]) -> str | None:
        """Returns the line as it is to be shown, if at all. Without a timestamp it adds to no curve."""
        if text.startswith(PART, tag.end() if (tag := RANK_TAG.match(text)) else 0):
            return None
        if not matched and "::metric::" not in text and "::result::" not in text:
            return text
        with self._warning_of(text):
            return self.results.read(text, unix_time(timestamp) if timestamp else None, matched)
        return text

    def read_state(self, text: str) -> None:
        with contextlib.suppress(ValidationError):
            earlier, self.agent = self.agent, AgentState.model_validate_json(text)
            told = {fault.at for fault in earlier.faults} if earlier else set()
            for fault in (fault for fault in self.agent.faults if fault.at not in told):
                sequel = f"restart {fault.restart + 1} of {self.record.max_restarts} follows, in place"
                self.reporter.info(f"Job {self.ref.name}: {fault.reason.rstrip('.')}; {sequel}.")

    @contextlib.contextmanager
    def _warning_of(self, text: str) -> Iterator[None]:
        known = len(self.results.warnings)
        try:
            yield
        except ValueError as error:
            self._warnings += 1
            if self._warnings <= _MAX_WARNINGS and not text.startswith(CONTROL):
                self.reporter.warn(f"Ignoring a malformed report, since {error}: {text:.120}")
        for warning in self.results.warnings[known:]:
            self.reporter.warn(warning)


class _Parts(JobLogs):
    found: dict[str, str]

    def read_report(self, text: str, timestamp: bytes | None, matched: Mapping[str, JsonValue]) -> None:
        number, _, part = text.partition(PART)[2].partition(" ")
        if number in self.found:
            self.found[number] = part[:_MAX_PART_LENGTH]


async def read_parts(backend: Backend, ref: JobRef, count: int) -> str | None:
    """The parts put together, or None if the cluster no longer has them all.

    :raises ClusterError: if it may have them, but the log cannot be read now.
    """
    snapshot = await backend.read(ref)
    logs = _Parts(backend, snapshot, Reporter(), ResultsAndMetrics(), {}, lambda _: None)
    logs.found = dict.fromkeys(map(str, range(min(count, _MAX_PARTS))), "")
    read = await logs.catch_up(snapshot, last=True)
    await logs.close()
    if all(logs.found.values()):
        return "".join(logs.found.values())
    if not read:
        raise ClusterError(f"Job {ref.name} succeeded, but the log with its return value cannot be read.")
    return None
