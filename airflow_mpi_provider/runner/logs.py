"""Reading a job's output: each line once and in order, across broken streams and changes of supervisor."""

import asyncio
import contextlib
import re
import time
from collections import deque
from collections.abc import Callable

from airflow_mpi_provider.backends.base import Backend, LogGoneError
from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.lifecycle.log_lines import Line, LogLines, unix_time
from airflow_mpi_provider.lifecycle.outcome import Cursor
from airflow_mpi_provider.lifecycle.rank_tags import TAG, Pieces
from airflow_mpi_provider.lifecycle.reports import Reports
from airflow_mpi_provider.lifecycle.snapshot import JobRef, Pod, Snapshot
from airflow_mpi_provider.runner.audience import Audience
from airflow_mpi_provider.spec.tracking import BEGIN, CONTROL, stem

MAX_PODS = 16
"""How many of a job's deciding pods are read: MXNet may have thousands."""
_REMEMBERED_LINES = 40
_REMEMBERED_RANKS = 2048
_MAX_WARNINGS = 10
_READ_TRIES = 6
_BARE_TAG = re.compile(rf"(?:{TAG.pattern}|\[\d+\])?\s*")


class PodLog:
    """One pod's log, and how far it has been read."""

    def __init__(self, owner: "JobLogs", pod: Pod, cursor: Cursor | None) -> None:
        self.pod = pod
        self.lines = LogLines(cursor)
        self.heard_at = unix_time(cursor.timestamp) if cursor else 0.0
        self.complete = False
        self.recent: deque[str] = deque(maxlen=_REMEMBERED_LINES)
        """For the report, in case the pod is gone by then."""
        self.rank_places: list[str] = []
        self._owner = owner
        self._pieces = Pieces()
        self._begun = cursor is not None
        self._follower: asyncio.Task[None] | None = None
        self._chunk_at = 0.0
        self._longest_unfinished = 0

    def follow(self) -> None:
        if self._follower is None and not self.complete:
            self._follower = asyncio.create_task(self._follow())

    async def pause(self, *, patiently: bool = False) -> None:
        if follower := self._follower:
            # A stream that lags behind an ended container may hold lines that rotation has since taken.
            while patiently and not follower.done() and time.monotonic() - self._chunk_at < 0.5:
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
        await self.pause(patiently=self.pod.main.state == "terminated")
        for failures in range(_READ_TRIES if last else 1):
            try:
                if not self.complete:
                    await self._read(follow=False)
            except LogGoneError:
                break
            except ClusterError as error:
                if last and (failures == _READ_TRIES - 1 or not await self._cluster_answers()):
                    self._owner.audience.warn(
                        f"The end of the log of {self.pod.name} cannot be read. {error}"
                    )
                    break
                await asyncio.sleep(0.25 * 2**failures)
            else:
                self._take(self.lines.close() if last else [])
                return True
        return False

    async def _cluster_answers(self) -> bool:
        """Wait out an outage: the result is worth it, which it is not when only one node is silent."""
        try:
            await self._owner.backend.read(self._owner.ref)
        except ClusterError:
            return False
        return True

    async def _read(self, *, follow: bool) -> None:
        owner, ended, unfinished = self._owner, self.pod.main.state == "terminated", 0
        stream = owner.backend.log(owner.ref, self.pod, since=self.lines.reopen(), follow=follow)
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
                    self._longest_unfinished, self.heard_at = unfinished, owner.backend.now()
                await asyncio.sleep(0)
        if ended and not self.pod.restartable:
            self.complete = True
            self._take(self.lines.close())

    def _take(self, lines: list[Line]) -> None:
        if not lines:
            return
        owner, shown = self._owner, []
        if owner.audience.output:
            self._report_gap(lines[0][1])
        self._begun, self.heard_at = True, max(self.heard_at, unix_time(lines[-1][0]))
        for timestamp, text in lines:
            if "::" in text or self._pieces.begun:
                line, rest = self._pieces.join(text)
                owner.read_report(line, timestamp)
                if rest is None:
                    continue
                before, marker, control = rest.partition(CONTROL)
                if control.startswith("rank-start") and len(self.rank_places) < _REMEMBERED_RANKS:
                    self.rank_places.append(f"{marker}{control:.300}")
                if marker and _BARE_TAG.fullmatch(before):
                    continue
                text = before
            shown.append(text)
        self.recent.extend(text[:1000] for text in shown[-_REMEMBERED_LINES:])
        if shown and owner.audience.output:
            several = len(owner.ref.facts.deciding) > 1
            label = self.pod.hostname.removeprefix(f"{stem(owner.ref.name)}-")
            owner.audience.output([f"[{label}] {text}" for text in shown] if several else shown)
        owner.moved()

    def _report_gap(self, first: str) -> None:
        warn, name = self._owner.audience.warn, self.pod.name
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
        audience: Audience,
        reports: Reports,
        cursors: dict[str, Cursor],
        moved: Callable[[], None],
    ) -> None:
        self.backend, self.ref, self.audience, self.moved = backend, ref, audience, moved
        self.pods: dict[str, PodLog] = {}
        self._reports, self._inherited = reports, cursors
        self._warnings = 0

    @property
    def cursors(self) -> dict[str, Cursor]:
        return self._inherited | {uid: at for uid, log in self.pods.items() if (at := log.lines.cursor)}

    @property
    def heard_at(self) -> float:
        return max((log.heard_at for log in self.pods.values()), default=0)

    def update(self, snapshot: Snapshot, *, follow: bool = False) -> None:
        kind = self.ref.facts
        started = [pod for pod in snapshot.with_role(*kind.deciding) if pod.main.started_at]
        started.sort(key=lambda pod: (pod.role != kind.lead, pod.index, -pod.created_at))
        for pod in sorted(started[:MAX_PODS], key=lambda pod: pod.created_at):
            log = self.pods.get(pod.uid) or PodLog(self, pod, self._inherited.get(pod.uid))
            self.pods[pod.uid], log.pod = log, pod
            log.complete |= pod.gone
            if follow and self.audience.output:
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
            self._reports.read(text, unix_time(timestamp))
        except ValueError as error:
            self._warnings += 1
            if self._warnings <= _MAX_WARNINGS and not text.startswith(CONTROL):
                self.audience.warn(f"Ignoring a malformed report, since {error}: {text:.120}")
