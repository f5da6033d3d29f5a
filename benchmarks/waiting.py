"""A thousand jobs wait and then end, in our trigger and in the peer's."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass

from benchmarks import fleet
from benchmarks.fleet import Waitable
from benchmarks.table import Row, figure, p95, quotient
from benchmarks.testbed import Testbed, note
from benchmarks.triggerer import Sample, Triggerer, triggerer

WATCHDOG_LIMIT = 0.2
_POLL = 10
"""The peer's polling period. EndDelays are spread over one, so that they fall on every phase of it."""


@dataclass(frozen=True)
class EndDelays:
    one_by_one: float
    burst: float
    burst_seconds: float
    """How long the server really took to accept the burst."""
    sample: Sample


async def measure(testbed: Testbed) -> AsyncIterator[Row]:
    settings = testbed.settings
    count, spare = settings.size(1000), max(5, settings.size(50))
    our_jobs = await fleet.our_jobs(testbed, await testbed.namespace("ours"), count + spare)
    peer_jobs = await fleet.peer_jobs(testbed, await testbed.namespace("peer"), count + spare)
    note("The jobs exist.")
    async with AsyncExitStack() as stack:
        ours = await stack.enter_async_context(triggerer(testbed))
        our_base = await ours.warm_up()
        await ours.profile()
        await ours.start(our_jobs[:count])
        await ours.profile("start")
        our_start = await ours.sample()
        note(f"Our triggers started in {our_start.at - our_base.at:.1f} s.")

        async with AsyncExitStack() as smaller:
            sizes, subjects = [settings.size(10), settings.size(100)], []
            for size in sizes:
                subjects.append(await smaller.enter_async_context(triggerer(testbed)))
                await subjects[-1].start(await fleet.our_jobs(testbed, await testbed.namespace("few"), size))
            peer = await stack.enter_async_context(triggerer(testbed, "peer"))
            peer_base = await peer.warm_up()
            await peer.start(peer_jobs[:count])
            peer_start = await peer.sample()
            note(f"The peer's triggers started in {peer_start.at - peer_base.at:.1f} s.")
            subjects += [ours, peer]
            before = [await subject.sample() for subject in subjects]
            await asyncio.sleep(settings.period(60, at_least=_POLL))
            after = [await subject.sample() for subject in subjects]
        await ours.profile("wait")

        def per_minute(field: str) -> list[float]:
            pairs = zip(before, after, strict=True)
            return [60 * (getattr(b, field) - getattr(a, field)) / (b.at - a.at) for a, b in pairs]

        yield _requests([*sizes, count], per_minute("requests"))
        yield _less(f"Triggerer CPU a minute, {count:,} waiting", "s", *per_minute("cpu")[-2:], goal=20)
        added = [(after[-2].memory - our_base.memory), (after[-1].memory - peer_base.memory)]
        yield _less("Added memory per waiting job", "kB", *(each / count / 1000 for each in added), goal=5)
        yield Row(f"XCom writes a minute, {count:,} waiting", *map(figure, per_minute("messages")[-2:]))
        cpu = our_start.cpu - our_base.cpu, peer_start.cpu - peer_base.cpu
        yield _less(f"Triggerer CPU to start {count:,} triggers", "s", *cpu)

        yield await collection(ours, f"{count:,} waiting", peer)

        theirs = await _end_delays(peer, peer_jobs, spare)
        await ours.sample()
        mine = await _end_delays(ours, our_jobs, spare)

    measure = f"Job ends → event, p95, {count:,} waiting"
    yield _less(f"{measure}, one by one", "s", mine.one_by_one, theirs.one_by_one, goal=100)
    note(f"The bursts took {mine.burst_seconds:.1f} s (ours) and {theirs.burst_seconds:.1f} s (the peer's).")
    yield _less(
        f"{measure}, all in {max(mine.burst_seconds, _POLL):.0f} s", "s", mine.burst, theirs.burst, goal=20
    )
    for phase, sample in {"start": our_start, "wait": after[-2], "end": mine.sample}.items():
        note(f"Longest gap, {phase}: {sample.gap:.3f} s; longest collection: {sample.collection:.3f} s.")
    yield stall(
        f"Longest event-loop gap, {count:,} jobs starting, waiting and ending",
        [our_start, after[-2], mine.sample],
        [peer_start, after[-1], theirs.sample],
    )
    yield stall("The same while the first trigger loads its code", [our_base], [peer_base])


async def _end_delays(subject: Triggerer, jobs: Sequence[Waitable], spare: int) -> EndDelays:
    await subject.start(jobs[-spare:])
    one_by_one = await subject.delays(await subject.end(jobs[:spare], _POLL))
    await subject.profile("one-by-one")
    ended = await subject.end(jobs[spare:], _POLL, like=jobs[0])
    burst = await subject.delays(ended)
    await subject.profile("burst")
    return EndDelays(
        p95(one_by_one), p95(burst), max(ended.values()) - min(ended.values()), await subject.sample()
    )


def _requests(sizes: list[int], rates: list[float]) -> Row:
    *ours, peer = rates
    fewer = quotient(peer, ours[-1])
    # A minute holds one renewal of each watch or two, depending on when it begins.
    flat = ours[-1] <= 2.1 * max(ours[:-1])
    return Row(
        f"API requests a minute, {' / '.join(f'{size:,}' for size in sizes)} waiting, logs off",
        " / ".join(f"{rate:.0f}" for rate in ours),
        f"{figure(peer)} at {sizes[-1]:,}",
        f"1/{figure(fewer)}",
        "flat, ≤ 10, ≤ 1/100",
        flat and max(ours) <= 10 and fewer >= 100,
    )


def _less(measure: str, unit: str, ours: float, peer: float, goal: float | None = None) -> Row:
    times = quotient(peer, ours)
    judgement = (f"≤ 1/{goal}", times >= goal) if goal else ("", None)
    return Row(measure, f"{figure(ours)} {unit}", f"{figure(peer)} {unit}", f"1/{figure(times)}", *judgement)


async def collection(ours: Triggerer, load: str, peer: Triggerer | None = None) -> Row:
    """Full collections are too rare to fall into every measurement, so this forces one."""
    seconds = [f"{figure(await each.call('collect'))} s" for each in (ours, peer) if each]
    return Row(f"One full garbage collection, forced, {load}", *seconds)


def stall(measure: str, ours: Sequence[Sample], peer: Sequence[Sample] = ()) -> Row:
    worst = max(ours, key=lambda sample: sample.gap)
    other = f"{figure(max(sample.gap for sample in peer))} s" if peer else ""
    text = f"{figure(worst.gap)} s (longest garbage collection: {worst.collection:.2f} s)"
    return Row(measure, text, other, "", f"< {WATCHDOG_LIMIT} s", worst.gap < WATCHDOG_LIMIT)
