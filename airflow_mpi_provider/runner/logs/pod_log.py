"""One pod's output: each line once and in order, across broken streams and changes of supervisor."""

import asyncio
import contextlib
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Mapping
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Protocol

from pydantic import JsonValue

from airflow_mpi_provider.agent.events import Event, TrainerLog
from airflow_mpi_provider.agent.output.lines import BEGIN, CONTROL, FILLER
from airflow_mpi_provider.agent.output.mpirun_tags import RANK_TAG, LineJoiner
from airflow_mpi_provider.agent.output.reports import AGAIN, PART
from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.job.backend_values import LogGoneError, LogQuery
from airflow_mpi_provider.job.stored.status import Cursor, JobRef
from airflow_mpi_provider.job.stored.tracking import Record, stem
from airflow_mpi_provider.kubernetes.states.snapshot import Pod
from airflow_mpi_provider.runner.backend import Backend
from airflow_mpi_provider.runner.logs import format_1
from airflow_mpi_provider.runner.logs.agent_events import EventLines
from airflow_mpi_provider.runner.logs.lines import Line, LogLines, position_of, unix_time
from airflow_mpi_provider.runner.logs.patterns import Patterns
from airflow_mpi_provider.runner.logs.presentation import Presentation
from airflow_mpi_provider.runner.logs.results import ResultsAndMetrics
from airflow_mpi_provider.runner.reporter import Reporter

_SCRIPT_WORDS = ("begin", "transport", "fold", "program-start", "rank-start", "rank-exit", "again", "value")
_SCRIPT_LINES = tuple(f"{CONTROL}{word}" for word in _SCRIPT_WORDS)
"""What our start-up scripts print for us. Any other line is the program's, however it starts."""
_REMEMBERED_LINES = 40
_REMEMBERED_RANKS = 2048
_READ_TRIES = 6


class Owner(Protocol):
    """What the logs of one job's pods share."""

    backend: Backend
    ref: JobRef
    record: Record
    reporter: Reporter
    patterns: Patterns
    results: ResultsAndMetrics
    shown: dict[str, Cursor]
    has_several_logs: bool
    unsaved_bytes: int

    def read_report(
        self, text: str, timestamp: bytes | None, matched: Mapping[str, JsonValue]
    ) -> str | None: ...

    def take_event(self, event: Event | str) -> None: ...

    def note_output(self) -> None: ...

    async def may_answer(self, node: str) -> bool: ...


class PodLog:
    """One pod's log, and how far it has been read."""

    def __init__(self, owner: Owner, pod: Pod, cursor: Cursor | None) -> None:
        self.pod = pod
        self.lines = LogLines(cursor)
        self.last_output_at = unix_time(cursor.timestamp) if cursor else 0.0
        self.is_complete = False
        """Nothing more can be read."""
        self.is_up_to_date = False
        """The last read has not failed, and has reached the end that the log had then."""
        self.recent: deque[str] = deque(maxlen=_REMEMBERED_LINES)
        """For the report, in case the pod is gone by then."""
        self.rank_hosts: list[str] = []
        self._owner = owner
        self._is_format_1 = format_1.is_used_by(owner.record)
        self._events = EventLines(pod.name)
        self._own_starts = (CONTROL,) if self._is_format_1 else (self._events.line_start, *_SCRIPT_LINES)
        self._shown_until = position_of(owner.shown.get(pod.uid))
        """A predecessor may have shown lines since it last saved the job's progress."""
        self._in_curves_until = owner.results.curves.inherited_until(pod.uid)
        self._joiner = LineJoiner()
        self._presentation = Presentation(owner.record.log_ranks)
        self._is_folded = False
        self._has_begun = cursor is not None
        self._follower: asyncio.Task[None] | None = None
        self._has_open_stream = False
        self._chunk_at = 0.0
        self._longest_unfinished = 0

    def follow(self) -> None:
        if self._follower is None and not self.is_complete:
            self._follower = asyncio.create_task(self._follow())

    def unfollow(self) -> None:
        if self._follower:
            self._follower.cancel()
        self._follower = None

    async def pause(self, *, drain: bool = False) -> None:
        if follower := self._follower:
            # A stream that lags behind an ended container may hold lines that rotation has since taken.
            while drain and self._has_open_stream and time.monotonic() - self._chunk_at < 0.5:
                await asyncio.sleep(0.01)
            self._follower = None
            follower.cancel()
            await asyncio.wait([follower])

    async def _follow(self) -> None:
        failures = 0
        while not self.is_complete:
            began = time.monotonic()
            self._has_open_stream = True
            try:
                with contextlib.suppress(ClusterError, LogGoneError):
                    await self._read(follow=True)
            finally:
                self._has_open_stream = False
            failures = failures + 1 if time.monotonic() - began < 10 else 0
            await asyncio.sleep(min(15.0, 0.25 * 2 ** min(failures, 6)))

    async def catch_up(self, *, last: bool) -> bool:
        """Read all that has been printed so far, and return whether that worked."""
        await self.pause(drain=self.pod.main.state == "terminated")
        for failures in range(_READ_TRIES if last else 1):
            try:
                if not self.is_complete:
                    await self._read(follow=False)
            except LogGoneError:
                break
            except ClusterError as error:
                if last and (failures == _READ_TRIES - 1 or not await self._owner.may_answer(self.pod.node)):
                    self._owner.reporter.warn(
                        f"The end of the log of {self.pod.name} cannot be read. {error}"
                    )
                    self.is_up_to_date = True  # The warning has said all that can be said.
                    break
                await asyncio.sleep(0.25 * 2**failures)
            else:
                self._take(self.lines.close() if last else [], last=last)
                return True
        return False

    async def _read(self, *, follow: bool) -> None:
        had_ended = self.pod.main.state == "terminated"
        try:
            await self._read_stream(LogQuery(since=self.lines.reopen(), follow=follow))
        except ClusterError:
            self.is_up_to_date = False
            raise
        if had_ended and not self.pod.restartable:
            self.is_complete = True
            self._take(self.lines.close(), last=True)

    async def _read_stream(self, query: LogQuery) -> None:
        owner = self._owner
        unfinished = 0
        stream = owner.backend.log(owner.ref, self.pod, query)
        async with contextlib.aclosing(stream):
            async for chunk in stream:
                self.is_up_to_date = True
                self._chunk_at = time.monotonic()
                owner.unsaved_bytes += len(chunk)
                if lines := self._without_shown(self.lines.feed(chunk)):
                    self._longest_unfinished = 0
                    self._take(lines)
                _, newline, rest = chunk.rpartition(b"\n")
                unfinished = len(rest) if newline else unfinished + len(rest)
                # A progress bar is a sign of life too, though it never ends its line.
                grows = not newline and unfinished > max(self._longest_unfinished, 1024)
                if grows and not owner.record.progress_pattern:
                    self._longest_unfinished = unfinished
                    self.last_output_at = owner.backend.now()
                await asyncio.sleep(0)

    def _without_shown(self, lines: list[Line]) -> list[Line]:
        """The lines that a predecessor has shown still count for the results and the job's state."""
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
        owner = self._owner
        if lines and owner.reporter.output:
            self._report_gap(lines[0].text)
        self._has_begun |= bool(lines)
        output: list[Line] = []
        for line in lines:
            if line.text == FILLER:
                continue  # plain.sh prints this to end a line that the program may have left open.
            text = format_1.without_end_marker(line.text) if self._is_format_1 else line.text
            for whole in self._joiner.feed(text):
                if whole.startswith(self._own_starts) and self._is_ours(whole, text):
                    self._output(output)
                    output = []
                    self._control(whole, line)
                else:
                    output.append(line if whole == line.text else line._replace(text=whole))
        if last and (cursor := self.lines.cursor):
            output += [
                Line(cursor.timestamp.encode(), text, position_of(cursor)) for text in self._joiner.close()
            ]
        self._output(output)
        if last and owner.reporter.output:
            self._show([(False, line) for line in self._presentation.close()])
            self._fold(None)
        if lines:
            owner.note_output()

    def _is_ours(self, whole: str, printed: str) -> bool:
        """The agent escapes a program's line that looks like ours, and sends no event through mpirun."""
        if printed.startswith(FILLER):
            return False
        return whole == printed or not whole.startswith(self._events.line_start)

    def _output(self, lines: list[Line]) -> None:
        if not lines:
            return
        owner = self._owner
        texts = [line.text for line in lines]
        matched = owner.patterns.metrics(texts)
        if matched or owner.patterns.show_life(texts) or any("::metric::" in text for text in texts):
            self._note_life(lines[-1].timestamp)
        shown = [
            self._read_report(line, matched.get(index, {}))
            if index in matched or "::" in line.text
            else line.text
            for index, line in enumerate(lines)
        ]
        self.recent.extend(text[:1000] for text in texts[-_REMEMBERED_LINES:])
        if owner.reporter.output:
            self._show([each for text in shown if text is not None for each in self._presentation.sort(text)])

    def _note_life(self, timestamp: bytes) -> None:
        self.last_output_at = max(self.last_output_at, unix_time(timestamp))

    def _read_report(self, line: Line, matched: Mapping[str, JsonValue]) -> str | None:
        is_new = line.position > self._in_curves_until
        return self._owner.read_report(line.text, line.timestamp if is_new else None, matched)

    def _show(self, lines: list[tuple[bool, str]]) -> None:
        owner = self._owner
        prefix = f"{stem(owner.ref.name)}-"
        name = self.pod.hostname if self.pod.hostname.startswith(prefix) else self.pod.name
        label = f"[{name.removeprefix(prefix)}] " if owner.has_several_logs else ""
        for is_traceback, run in groupby(lines, itemgetter(0)):
            write = (
                owner.reporter.traceback
                if is_traceback and owner.reporter.traceback
                else owner.reporter.output
            )
            if write:
                write([label + text if label and not RANK_TAG.match(text) else text for _, text in run])

    def _control(self, line: str, source: Line) -> None:
        owner = self._owner
        word, _, rest = line.removeprefix(CONTROL).partition(" ")
        if line.startswith(PART):
            owner.read_report(line, None, {})
        elif word == "rank-start" and len(self.rank_hosts) < _REMEMBERED_RANKS:
            self.rank_hosts.append(f"{line:.300}")
        elif word == "rank-exit":
            self.recent.append(line)
        elif word == "transport" and owner.reporter.output:
            owner.reporter.info(f"Transport: {rest:.200}.")
        elif word == "fold" and not owner.has_several_logs:
            self._fold(rest or None)
        elif self._is_format_1:
            self._control_of_format_1(line, source.timestamp)
        elif line.startswith(AGAIN):
            owner.take_event(line)
        elif word == "event" and (event := self._events.feed(line)):
            self._note_life(source.timestamp)
            if not isinstance(event, TrainerLog) or source.position > self._in_curves_until:
                owner.take_event(event)

    def _control_of_format_1(self, line: str, timestamp: bytes) -> None:
        said = format_1.read(line, self._owner.record)
        if said.state:
            self._owner.take_event(said.state)
        if said.starts_run:
            self.rank_hosts.clear()
            self.recent.clear()
        if said.shows_life:
            self._note_life(timestamp)
        if said.repeats_result:
            self._owner.read_report(line, None, {})
        if said.explains_failure:
            self.recent.append(line)

    def _fold(self, title: str | None) -> None:
        reporter = self._owner.reporter
        if reporter.fold and reporter.output and self._is_folded != bool(title):
            self._is_folded = bool(title)
            reporter.fold(title)

    def _report_gap(self, first: str) -> None:
        warn = self._owner.reporter.warn
        name = self.pod.name
        if gap := self.lines.gap:
            self.lines.gap = None
            warn(
                f"Lines of {name} between {gap[0]} and {gap[1]} may be missing: "
                "the cluster no longer has them."
            )
        elif not self._has_begun and self.pod.wrapped and first != BEGIN:
            warn(f"The first lines of {name} are missing: the cluster no longer has them.")
