"""Ten times the jobs, ten times the workers, and a namespace full of other people's pods."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from airflow_mpi_provider.kubernetes.backend.submit import submit
from airflow_mpi_provider.kubernetes.client.discovery import Discovery
from airflow_mpi_provider.kubernetes.client.resources import JOBS
from benchmarks import fleet
from benchmarks.table import Row, figure, quotient
from benchmarks.testbed import Testbed, note
from benchmarks.triggerer import Sample, triggerer

OBJECT_LIMIT = 1024 * 1024
"""The API server's limit for a ConfigMap or Secret. Other objects may have half as much again."""
_ABOUT_TENFOLD = 12
_NOISE = 1.25
"""Two runs of the same thing differ by up to this factor."""


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu: float
    megabytes: float
    requests: int

    @classmethod
    def between(cls, before: Sample, after: Sample) -> "Cost":
        added = (after.peak - before.memory) / 1e6
        return cls(after.at - before.at, after.cpu - before.cpu, added, after.requests - before.requests)

    def __str__(self) -> str:
        return f"{figure(self.seconds)} s, {figure(self.cpu)} s CPU, {figure(self.megabytes)} MB"


async def start_triggers(testbed: Testbed, jobs: Sequence[fleet.OurJob], phase: str) -> Cost:
    """What it costs a new triggerer until every trigger has seen its job run."""
    async with triggerer(testbed) as subject:
        before = await subject.warm_up()
        await subject.profile()
        await subject.start(jobs)
        await subject.profile(phase)
        return Cost.between(before, await subject.sample())


async def unrelated(testbed: Testbed, jobs: Sequence[fleet.OurJob]) -> AsyncIterator[Row]:
    """The pods arrive while one triggerer waits, and are there when another starts."""
    count = testbed.settings.size(10_000)
    async with triggerer(testbed) as subject:
        before = await subject.warm_up()
        await subject.start(jobs)
        started = await subject.sample()
        await fleet.unrelated_pods(testbed, jobs[0].ref.namespace, count)
        arrived = Cost.between(started, await subject.sample())
    yield Row(f"Waiting while {count:,} unrelated pods arrive", f"{arrived}, {arrived.requests} requests")
    without, among = Cost.between(before, started), await start_triggers(testbed, jobs, "unrelated")
    cpu, memory = quotient(among.cpu, without.cpu), quotient(among.megabytes, without.megabytes)
    yield Row(
        f"Starting {len(jobs):,} triggers among {count:,} unrelated pods",
        f"{among}, {among.requests} requests",
        f"{without}, {without.requests} requests without them",
        f"{figure(cpu)} CPU, {figure(memory)} memory",
        "no effect",
        # A full last page is followed by an empty one if any other pod's name sorts after it.
        max(cpu, memory) <= _NOISE and among.requests <= without.requests + 1,
    )


async def many(testbed: Testbed) -> AsyncIterator[Row]:
    jobs = await fleet.our_jobs(testbed, await testbed.namespace("many"), testbed.settings.size(1000))
    tenth = await start_triggers(testbed, jobs, "tenth")
    more = await fleet.our_jobs(testbed, jobs[0].ref.namespace, 9 * len(jobs))
    note("The jobs exist.")
    whole = await start_triggers(testbed, [*jobs, *more], "many")
    times = {"time": whole.seconds / tenth.seconds, "CPU": whole.cpu / tenth.cpu}
    times["memory"] = quotient(whole.megabytes, tenth.megabytes)
    yield _tenfold(
        f"Starting {10 * len(jobs):,} triggers in one process", whole, f"{tenth} for {len(jobs):,}", times
    )


async def wide(testbed: Testbed) -> AsyncIterator[Row]:
    workers = testbed.settings.size(1000)
    tenth, _ = await _follow_wide(testbed, max(1, workers // 10))
    whole, largest = await _follow_wide(testbed, workers)
    # The time from start to end is the server's, which the benchmark keeps busy with the pods' statuses.
    times = {"CPU": whole.cpu / tenth.cpu, "memory": quotient(whole.megabytes, max(tenth.megabytes, 1))}
    yield _tenfold(f"One job of {workers:,} workers, start to end", whole, f"{tenth} for a tenth", times)
    yield Row(
        "The same: largest rendered object",
        f"{figure(largest / 1000)} kB",
        goal=f"< {figure(OBJECT_LIMIT / 1000)} kB",
        met=largest < OBJECT_LIMIT,
    )


async def _follow_wide(testbed: Testbed, workers: int) -> tuple[Cost, int]:
    namespace = await testbed.namespace("wide")
    plan = fleet.native_plan(fleet.job_spec(workers), namespace)
    ref = await submit(testbed.admin, Discovery(testbed.admin), plan)
    jobs = sorted(
        await testbed.admin.items(JOBS, namespace), key=lambda job: job["metadata"]["uid"] != ref.uid
    )
    async with triggerer(testbed) as subject:
        before = await subject.warm_up()
        await subject.profile()
        await subject.add([fleet.OurJob(ref, "", "")])
        await asyncio.sleep(0.5)  # So that it sees the pods come one by one, the costly way.
        job = await fleet.run_pods(testbed.admin, jobs)
        await subject.all_running()
        await subject.delays(await subject.end([job], 0))
        await subject.profile("wide")
        cost = Cost.between(before, await subject.sample())
    return cost, max(len(json.dumps(manifest)) for manifest in plan.manifests)


def _tenfold(measure: str, whole: Cost, other: str, times: dict[str, float]) -> Row:
    ratios = ", ".join(f"{figure(value)} {name}" for name, value in times.items())
    goal = f"about 10 (≤ {_ABOUT_TENFOLD})"
    return Row(measure, str(whole), other, ratios, goal, max(times.values()) <= _ABOUT_TENFOLD)
