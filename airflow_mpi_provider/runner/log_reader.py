"""Reading a job's output: each line once and in order, across broken streams and changes of supervisor."""

import asyncio
import contextlib
import re
import time
from collections import deque
from collections.abc import Callable

from airflow_mpi_provider.backends.base import Backend, LogGoneError, LogQuery
from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.lifecycle.snapshot import Pod, Snapshot
from airflow_mpi_provider.logs.lines import TAG, Line, LineJoiner, LogLines, unix_time
from airflow_mpi_provider.logs.results import PART, ResultsAndMetrics
from airflow_mpi_provider.runner.reporter import Reporter
from airflow_mpi_provider.state.status import Cursor, JobRef
from airflow_mpi_provider.state.tracking import BEGIN, CONTROL, stem

MAX_PODS = 16
"""How many of a job's deciding pods are read: MXNet may have thousands."""
_REMEMBERED_LINES = 40
_REMEMBERED_RANKS = 2048
_MAX_WARNINGS = 10
_READ_TRIES = 6
_BARE_TAG = re.compile(rf"(?:{TAG.pattern}|\[\d+\])?\s*")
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
        self._joiner = LineJoiner()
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
                self._take(self.lines.close() if last else [])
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
                if lines := self.lines.feed(chunk):
                    self._longest_unfinished = 0
                    self._take(lines)
                # A progress bar is a sign of life too, though it never ends its line.
                _, newline, rest = chunk.rpartition(b"\n")
                unfinished = len(rest) + (0 if newline else unfinished)
                if unfinished > max(self._longest_unfinished, 1024) and not newline:
                    self._longest_unfinished, self.last_output_at = unfinished, owner.backend.now()
                await asyncio.sleep(0)
        if ended and not self.pod.restartable:
            self.complete = True
            self._take(self.lines.close())

    def _take(self, lines: list[Line]) -> None:
        if not lines:
            return
        owner, shown = self._owner, []
        if owner.reporter.output:
            self._report_gap(lines[0][1])
        self._begun, self.last_output_at = True, max(self.last_output_at, unix_time(lines[-1][0]))
        for timestamp, text in lines:
            if "::" in text or self._joiner.begun:
                line, rest = self._joiner.join(text)
                owner.read_report(line, timestamp)
                if rest is None:
                    continue
                before, marker, control = rest.partition(CONTROL)
                if control.startswith("rank-start") and len(self.rank_hosts) < _REMEMBERED_RANKS:
                    self.rank_hosts.append(f"{marker}{control:.300}")
                if marker and _BARE_TAG.fullmatch(before):
                    continue
                text = before
            shown.append(text)
        self.recent.extend(text[:1000] for text in shown[-_REMEMBERED_LINES:])
        if shown and owner.reporter.output:
            several = len(FRAMEWORKS[owner.ref.kind].success_roles) > 1
            label = self.pod.hostname.removeprefix(f"{stem(owner.ref.name)}-")
            owner.reporter.output([f"[{label}] {text}" for text in shown] if several else shown)
        owner.moved()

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
        ref: JobRef,
        reporter: Reporter,
        results: ResultsAndMetrics,
        cursors: dict[str, Cursor],
        moved: Callable[[], None],
    ) -> None:
        self.backend, self.ref, self.reporter, self.moved = backend, ref, reporter, moved
        self.pods: dict[str, PodLog] = {}
        self._results, self._inherited = results, cursors
        self._warnings = 0

    @property
    def cursors(self) -> dict[str, Cursor]:
        return self._inherited | {uid: at for uid, log in self.pods.items() if (at := log.lines.cursor)}

    @property
    def last_output_at(self) -> float:
        return max((log.last_output_at for log in self.pods.values()), default=0)

    def update(self, snapshot: Snapshot, *, follow: bool = False) -> None:
        framework = snapshot.framework
        started = [pod for pod in snapshot.with_role(*framework.success_roles) if pod.main.started_at]
        started.sort(key=lambda pod: (pod.role != framework.lead, pod.index, -pod.created_at))
        for pod in sorted(started[:MAX_PODS], key=lambda pod: pod.created_at):
            log = self.pods.get(pod.uid) or PodLog(self, pod, self._inherited.get(pod.uid))
            self.pods[pod.uid], log.pod = log, pod
            log.complete |= pod.gone
            if follow and self.reporter.output:
                log.follow()

    async def catch_up(self, snapshot: Snapshot, *, last: bool = False) -> bool:
        self.update(snapshot)
        return all([await log.catch_up(last=last) for log in self.pods.values()])

    async def close(self) -> None:
        for log in self.pods.values():
            await log.pause()
        # Without these cycles a job's memory is free at once, and not at the next full garbage collection.
        self._inherited, self.pods = self.cursors, {}
        del self.moved

    def read_report(self, text: str, timestamp: bytes) -> None:
        if "::metric::" not in text and "::result::" not in text:
            return
        try:
            self._results.read(text, unix_time(timestamp))
        except ValueError as error:
            self._warnings += 1
            if self._warnings <= _MAX_WARNINGS and not text.startswith(CONTROL):
                self.reporter.warn(f"Ignoring a malformed report, since {error}: {text:.120}")


class _Parts(JobLogs):
    found: dict[str, str]

    def read_report(self, text: str, timestamp: bytes) -> None:
        number, _, part = text.partition(PART)[2].partition(" ")
        if number in self.found:
            self.found[number] = part[:_MAX_PART_LENGTH]


async def read_parts(backend: Backend, ref: JobRef, count: int) -> str | None:
    """The parts put together, or None if the cluster no longer has them all.

    :raises ClusterError: if it may have them, but the log cannot be read now.
    """
    snapshot = await backend.read(ref)
    logs = _Parts(backend, ref, Reporter(), ResultsAndMetrics(), {}, lambda: None)
    logs.found = dict.fromkeys(map(str, range(min(count, _MAX_PARTS))), "")
    read = await logs.catch_up(snapshot, last=True)
    await logs.close()
    if all(logs.found.values()):
        return "".join(logs.found.values())
    if not read:
        raise ClusterError(f"Job {ref.name} succeeded, but the log with its return value cannot be read.")
    return None
