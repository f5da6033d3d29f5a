"""The time that a job loses to each kind of fault, on three nodes, beside plain jobs."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import closing

import sandbox
from benchmarks import plain_jobs
from benchmarks.healing import images, peers, placement, rows, schedule
from benchmarks.healing.cases import PLAIN, Case, Selection
from benchmarks.table import Row
from benchmarks.testbed import Settings, Testbed, existing_testbed, note
from tests.support.kube import Kube
from tests.support.servers import Nodes


async def measure(settings: Settings, selection: Selection) -> AsyncIterator[Row]:
    if not sandbox.is_running():
        raise RuntimeError("The sandbox is down: see docs/verification.md.")
    async with existing_testbed(settings, sandbox.KUBECONFIG) as testbed:
        cases = [case for case in selection.cases() if await _can_run(testbed, case)]
    with closing(Kube(sandbox.KUBECONFIG)) as admin:
        nodes = Nodes(admin, placement.FURTHER_NODES)
        await asyncio.to_thread(nodes.restore)
        await images.unpack(settings)
        outcomes = await schedule.measure(settings, nodes, cases, selection.runs)
    for row in rows.table(selection, outcomes):
        yield row


async def _can_run(testbed: Testbed, case: Case) -> bool:
    if case.way != PLAIN or await plain_jobs.is_served(testbed, peers.RESOURCES[case.kind]):
        return True
    note(f"{case}: left out, because the sandbox does not run its controller.")
    return False
