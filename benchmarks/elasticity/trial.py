"""One job, which loses a worker's node and later gets it back."""

import asyncio
import time
from contextlib import AsyncExitStack
from pathlib import Path

from benchmarks import plain_jobs
from benchmarks.elasticity.outcome import Change, Outcome
from benchmarks.elasticity.ways import MIN_WORKERS, WORKERS, Ours, Way
from benchmarks.healing import ours
from benchmarks.healing.pods import JobPods
from benchmarks.healing.shared_folder import Mark, SharedFolder
from benchmarks.testbed import Testbed, in_background
from tests.support.servers import Nodes

_OUTAGE_SECONDS = 75
"""By then the cluster has marked the node, and each job has a new pod that waits for one."""
_STEADY_SECONDS = 15
"""A job has reached a size once the same ranks have trained at it for this long."""
_LIMIT_SECONDS = 300


class Trial:
    def __init__(self, testbed: Testbed, namespace: str, nodes: Nodes, way: Way) -> None:
        self._testbed = testbed
        self._namespace = namespace
        self._nodes = nodes
        self._way = way
        program = Path(__file__).with_name("program.py")
        self._folder = SharedFolder(testbed.settings.new_folder("elasticity"), program)
        self._pods = JobPods()

    async def run(self) -> Outcome:
        async with AsyncExitStack() as stack:
            await self._submit(stack)
            await self._wait_until_steady(WORKERS)
            node = self._node_of_a_worker()
            try:
                await asyncio.to_thread(self._nodes.cut, node)
                cut_at = time.time()
                await asyncio.sleep(_OUTAGE_SECONDS)
                await self._wait_until_steady(MIN_WORKERS)
            finally:
                await asyncio.to_thread(self._nodes.mend, node)
            mended_at = time.time()
            await self._wait_until_steady(WORKERS)
            steps = self._steps()
        return Outcome(
            loss=Change.of(steps, cut_at, mended_at),
            growth=Change.of(steps, mended_at, steps[-1].at),
        )

    async def _submit(self, stack: AsyncExitStack) -> None:
        folder = self._folder.path
        await stack.enter_async_context(in_background(self._pods.watch(self._testbed.admin, self._namespace)))
        if isinstance(self._way, Ours):
            following = ours.follow(str(self._way), self._way.job(self._namespace, folder), folder)
            await stack.enter_async_context(in_background(following))
        else:
            await plain_jobs.submit(self._testbed, self._namespace, self._way.manifest(folder))

    def _node_of_a_worker(self) -> str:
        """The first node cannot be cut, and the lead may be on either of the others."""
        for pod in self._pods.all:
            if pod.is_running and not pod.is_lead and pod.node in self._nodes.names:
                return pod.node
        raise RuntimeError("No worker runs on a further node.")

    async def _wait_until_steady(self, workers: int) -> None:
        deadline = time.monotonic() + _LIMIT_SECONDS
        while not self._is_steady(workers):
            if time.monotonic() > deadline:
                raise TimeoutError(f"The job did not train with {workers} workers in {_LIMIT_SECONDS} s.")
            await asyncio.sleep(1)

    def _is_steady(self, workers: int) -> bool:
        steps = self._steps()
        if not steps or steps[-1].ranks != workers:
            return False
        latest = steps[-1]
        first = next(step for step in steps if step.rank_started_at == latest.rank_started_at)
        return latest.at - first.at >= _STEADY_SECONDS

    def _steps(self) -> list[Mark]:
        return self._folder.marks("step", of_ranks_after=0)
