"""When each job starts and meets its fault: waits overlap, while recoveries, which need CPU, take turns."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager

from benchmarks.healing.cases import DEAD_NODE, HANG, OURS, PLAIN, SIX_EVICTIONS, Case
from benchmarks.healing.outcome import Outcome
from benchmarks.healing.placement import CUT_NODE
from benchmarks.healing.trial import Trial
from benchmarks.testbed import Settings, note
from tests.support.servers import Nodes

_BACKS_OFF_FOR_MINUTES = Case("mpi", PLAIN, SIX_EVICTIONS)
"""Its launcher spends nearly all the time in the kubelet's back-off, so its runs go on beside the rest."""
_STARTS_AT_ONCE = 3
_TURN_SECONDS = 8
"""A job that takes longer than this is waiting for a back-off or for DNS, and lets the next one begin."""
_FIRST_HANG_SECONDS = 11
"""Hangs begin this long after the cut, so they are noticed when our jobs have left the dead node."""
_SECONDS_BETWEEN_HANGS = 4
_DEAD_NODE_SECONDS = 62
"""By this long after the cut, the cluster has marked the node and the plain jobs have their new pods."""


async def measure(
    settings: Settings, nodes: Nodes, cases: Sequence[Case], runs: int
) -> dict[Case, list[Outcome]]:
    slow = [case for case in cases if case == _BACKS_OFF_FOR_MINUTES] * runs
    others = [case for case in cases if case != _BACKS_OFF_FOR_MINUTES]
    first_run_is_training = asyncio.Event()
    async with asyncio.TaskGroup() as group:
        background = group.create_task(_in_background(settings, slow, first_run_is_training))
        trials = []
        for number in range(1, runs + 1):
            note(f"Run {number} of {runs}.")
            async with _started(settings, others) as started:
                note("Its jobs have started.")
                first_run_is_training.set()
                await _run(nodes, started)
            trials += started
    outcomes = defaultdict(list)
    for trial in (*trials, *background.result()):
        if outcome := trial.outcome:
            outcomes[trial.case].append(outcome)
    return dict(outcomes)


async def _in_background(settings: Settings, cases: Sequence[Case], may_begin: asyncio.Event) -> list[Trial]:
    async with _started(settings, cases) as trials:
        await may_begin.wait()
        await _take_turns(trials)
    return trials


async def _run(nodes: Nodes, trials: Sequence[Trial]) -> None:
    """The faults that take long to be noticed come first, and together. The others follow in turn."""
    on_dead_node = [trial for trial in trials if trial.case.fault == DEAD_NODE]
    hanging = [trial for trial in trials if trial.case.fault == HANG]
    quick = [trial for trial in trials if trial.case.fault not in (DEAD_NODE, HANG)]
    await asyncio.gather(*(trial.wait_until_ready() for trial in hanging))
    async with asyncio.TaskGroup() as group:
        waits = [group.create_task(_lose_node(nodes, on_dead_node)), group.create_task(_hang(hanging))]
        await asyncio.wait(waits, timeout=_DEAD_NODE_SECONDS)
        await _take_turns(quick)


@asynccontextmanager
async def _started(settings: Settings, cases: Sequence[Case]) -> AsyncIterator[list[Trial]]:
    """The jobs that train. The plain ones start first, since they may have to wait for DNS."""
    trials = [Trial(settings, case) for case in sorted(cases, key=lambda case: case.way == OURS)]
    turns = asyncio.Semaphore(_STARTS_AT_ONCE)
    try:
        await asyncio.gather(*(_in_turn(turns, trial.start()) for trial in trials))
        yield [trial for trial in trials if trial.needs_fault]
    finally:
        await asyncio.gather(*(trial.close() for trial in trials))


async def _lose_node(nodes: Nodes, trials: Sequence[Trial]) -> None:
    if not trials:
        return
    try:
        await asyncio.to_thread(nodes.cut, CUT_NODE)
        await asyncio.gather(*(trial.meet_fault() for trial in trials))
    finally:
        await asyncio.to_thread(nodes.restore)


async def _hang(trials: Sequence[Trial]) -> None:
    async with asyncio.TaskGroup() as group:
        for number, trial in enumerate(trials):
            await asyncio.sleep(_SECONDS_BETWEEN_HANGS if number else _FIRST_HANG_SECONDS)
            group.create_task(trial.meet_fault())


async def _take_turns(trials: Sequence[Trial]) -> None:
    turns = asyncio.Semaphore()
    await asyncio.gather(*(_meet_faults(trial, turns) for trial in trials))


async def _meet_faults(trial: Trial, turns: asyncio.Semaphore) -> None:
    while trial.needs_fault:
        await trial.wait_until_ready()
        await _in_turn(turns, trial.meet_fault())


async def _in_turn(turns: asyncio.Semaphore, work: Coroutine[None, None, None]) -> None:
    async with asyncio.TaskGroup() as group, turns:
        task = group.create_task(work)
        await asyncio.wait([task], timeout=_TURN_SECONDS)
