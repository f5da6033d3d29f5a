"""Following logs: a thousand quiet ones, and one that floods."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks import fleet
from benchmarks.inspection.readings import summary_line
from benchmarks.table import Row, figure
from benchmarks.testbed import Testbed, note
from benchmarks.triggerer import Sample, Triggerer, triggerer
from benchmarks.waiting import collection, stall
from sandbox.proxy_log import ScriptedLog

_LINE = "epoch 12 step 34567 loss 0.123456 accuracy 0.987654 learning rate 0.000125 samples a second 12345.6"
_LINE_BYTES = len(_LINE) + 1
_LINES_PER_STAMP = 100
_CHAT_PERIOD = 10
_LINES_PER_SUMMARY = 60 // _CHAT_PERIOD
"""A lead sends a summary of its ranks each minute. The jobs take turns at that."""
_SAVE_DELAY = 12
"""A little more than a new trigger waits before it saves its place in the log."""


@dataclass(frozen=True)
class Quiet:
    """Triggers that follow their jobs' silent logs. They cost little, so other rows run meanwhile."""

    subject: Triggerer
    jobs: Sequence[fleet.OurJob]
    base: Sample
    first: Sample
    seconds: float

    async def rows(self) -> AsyncIterator[Row]:
        count, first = len(self.jobs), self.first
        await asyncio.sleep(first.at + self.seconds - time.monotonic())
        last = await self.subject.sample()
        if (streams := self.subject.proxy.open_streams("/log")) != count:
            raise RuntimeError(f"Only {streams} of {count} log streams are still open.")
        seconds = last.at - first.at
        rate = (last.requests - first.requests) / count * 300 / seconds
        note(f"The quiet logs were followed for {seconds:.0f} s.")
        memory = (last.memory - self.base.memory) / count / 1000
        measure = f"API requests per job in 5 minutes, {count:,} quiet logs followed"
        yield Row(measure, figure(rate), goal="≤ 1", met=rate <= 1)
        costs = f"{figure(60 * (last.cpu - first.cpu) / seconds)} s, {figure(memory)} kB"
        yield Row("The same: CPU a minute, added memory per job", costs)
        yield stall(f"Longest event-loop gap, opening {count:,} logs", [first])
        yield await collection(self.subject, f"{count:,} logs followed")
        yield await self._chatter()

    async def _chatter(self) -> Row:
        subject, rounds = self.subject, max(1, round(self.seconds / 5 / _CHAT_PERIOD))
        await subject.profile()
        first = await subject.sample()
        for number, job in enumerate([*self.jobs] * rounds, 1):
            subject.logs[job.launcher].write(_LINE)
            past_rounds, place_in_round = divmod(number, len(self.jobs))
            if (past_rounds + place_in_round) % _LINES_PER_SUMMARY == 0:
                subject.logs[job.launcher].write(summary_line(job.launcher))
            await asyncio.sleep(first.at + number * _CHAT_PERIOD / len(self.jobs) - time.monotonic())
        last = await subject.sample()
        await subject.profile("chatter")
        minutes = (last.at - first.at) / 60
        requests, cpu = (last.requests - first.requests) / minutes, (last.cpu - first.cpu) / minutes
        return Row(
            f"Requests and CPU a minute, {len(self.jobs):,} jobs printing a line every {_CHAT_PERIOD} s",
            f"{figure(requests)}, {figure(cpu)} s",
            goal="< 100 requests",
            met=requests < 100,
        )


@asynccontextmanager
async def quiet(testbed: Testbed, jobs: Sequence[fleet.OurJob]) -> AsyncIterator[Quiet]:
    async with triggerer(testbed) as subject:
        base = await subject.warm_up()
        for job in jobs:
            subject.logs[job.launcher].write(*job.first_lines(), _LINE)
        await subject.profile()
        await subject.start(jobs, get_logs=True)
        # The jobs are quiet only once the triggers have saved how far they have read.
        saves = None
        while saves != (saves := len(subject.proxy.seen("PATCH"))):
            await asyncio.sleep(_SAVE_DELAY)
        await subject.profile("open-logs")
        yield Quiet(subject, jobs, base, await subject.sample(), testbed.settings.period(300, at_least=10))


async def flood(testbed: Testbed) -> AsyncIterator[Row]:
    lines = _whole(testbed.settings.size(200_000_000) // _LINE_BYTES)
    namespace = await testbed.namespace("flood")
    ours, theirs = await fleet.our_jobs(testbed, namespace, 2)
    async with triggerer(testbed) as subject:
        await subject.warm_up()
        log = subject.logs[ours.launcher]
        log.write(*ours.first_lines())
        await subject.start([ours], get_logs=True)
        await subject.profile()
        before = await subject.sample()
        _fill(log, lines)
        await _await_last_line(subject)
        after = await subject.sample()
        await subject.profile("flood")
        await subject.delays(await subject.end([ours], 0))
        _check_count(subject.log_file, lines)
    our_rate = lines / (after.at - before.at)

    # A rate needs no more than a tenth, and the whole would take the peer minutes.
    peer_lines = _whole(lines // 10)
    async with triggerer(testbed, "peer") as subject:
        _fill(subject.logs[theirs.launcher], peer_lines)
        await subject.end([theirs], 0)
        peer_rate = peer_lines / await subject.call("follow_as_peer", namespace, theirs.launcher)
        _check_count(subject.log_file, peer_lines)

    size, added = f"{figure(lines * _LINE_BYTES / 1e6)} MB of output", (after.peak - before.memory) / 1e6
    yield Row(f"{size}: added memory at its peak", f"{figure(added)} MB", goal="< 50 MB", met=added < 50)
    rates = figure(our_rate), f"{figure(peer_rate)} (`KubernetesPodOperator`)", figure(our_rate / peer_rate)
    yield Row(f"{size}: lines a second", *rates, "≥ 1", our_rate >= peer_rate)
    yield stall(f"{size}: longest event-loop gap", [after])


def _whole(lines: int) -> int:
    return max(1, lines // _LINES_PER_STAMP) * _LINES_PER_STAMP


def _fill(log: ScriptedLog, lines: int) -> None:
    for _ in range(lines // _LINES_PER_STAMP):
        log.write(_LINE, repeat=_LINES_PER_STAMP)
    log.write("the last line")


async def _await_last_line(subject: Triggerer) -> None:
    async with asyncio.timeout(600):
        with subject.log_file.open("rb") as file:
            while True:
                file.seek(max(0, subject.log_file.stat().st_size - 100_000))
                if b"the last line" in file.read():
                    return
                await subject.call("progress")
                await asyncio.sleep(0.1)


def _check_count(log_file: Path, lines: int) -> None:
    # The trigger's event may quote the log's end.
    with log_file.open("rb") as file:
        found = sum(record.count(_LINE.encode()) for record in file if b"Trigger fired event" not in record)
    log_file.unlink()
    if found != lines:
        raise RuntimeError(f"The job printed {lines:,} lines, but {found:,} were logged.")
