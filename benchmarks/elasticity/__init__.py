"""The time that a job loses when one of its three nodes goes and later returns, beside elastic PyTorchJobs.

The jobs take turns, because ranks that restart at the same moment would compete for the cores.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import closing

import sandbox
from benchmarks import plain_jobs
from benchmarks.elasticity import rows
from benchmarks.elasticity.outcome import Outcome
from benchmarks.elasticity.trial import Trial
from benchmarks.elasticity.ways import PEERS, Ours, Way
from benchmarks.first_output import sandbox_namespace
from benchmarks.healing import images
from benchmarks.healing.cases import OURS, PLAIN, Selection
from benchmarks.healing.placement import FURTHER_NODES
from benchmarks.table import Row
from benchmarks.testbed import Settings, note
from sandbox.layout import HOME
from sandbox.system import locked
from tests.support.kube import Kube
from tests.support.servers import Nodes

_NODES_LOCK = HOME / "nodes.lock"
"""The tests hold it too while they use the further nodes."""


async def measure(settings: Settings, selection: Selection) -> AsyncIterator[Row]:
    outcomes: dict[Way, list[Outcome]] = {way: [] for way in await _ways(settings, selection)}
    with closing(Kube(sandbox.KUBECONFIG)) as admin:
        nodes = Nodes(admin, FURTHER_NODES)
        with locked(_NODES_LOCK):
            await asyncio.to_thread(nodes.restore)
            await images.unpack(settings)
        for number in range(1, selection.runs + 1):
            note(f"Run {number} of {selection.runs}.")
            for way, found in outcomes.items():
                if outcome := await _outcome(settings, nodes, way):
                    found.append(outcome)
    for row in rows.table(outcomes, selection.runs):
        yield row


async def _ways(settings: Settings, selection: Selection) -> list[Way]:
    ways: list[Way] = [Ours()] if OURS in selection.ways else []
    if PLAIN not in selection.ways:
        return ways
    async with sandbox_namespace(settings) as (testbed, _):
        if await plain_jobs.is_served(testbed, plain_jobs.PYTORCH_JOBS):
            return [*ways, *PEERS]
    note("The elastic PyTorchJobs are left out, because the sandbox does not run their controller.")
    return ways


async def _outcome(settings: Settings, nodes: Nodes, way: Way) -> Outcome | None:
    """One broken job must not cost the measurements of all the others."""
    try:
        async with sandbox_namespace(settings) as (testbed, namespace):
            with locked(_NODES_LOCK):
                await asyncio.to_thread(nodes.restore)
                outcome = await Trial(testbed, namespace, nodes, way).run()
    except Exception as error:
        note(f"{way}: not measured, because of {error!r}")
        return None
    note(f"{way}: at the loss {outcome.loss}; at the return {outcome.growth}")
    return outcome
