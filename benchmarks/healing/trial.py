"""One job, which meets one kind of fault. No job is used twice, because back-offs remember earlier faults."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager

from airflow_mpi_provider.kubernetes.client.resources import PODS
from benchmarks import plain_jobs
from benchmarks.first_output import sandbox_namespace
from benchmarks.healing import ours, outcome, peers, placement
from benchmarks.healing.cases import CRASH, DEAD_NODE, HANG, LOST_LEAD, OURS, Case
from benchmarks.healing.outcome import Outcome, Recovery
from benchmarks.healing.pods import JobPods, Pod
from benchmarks.healing.shared_folder import Mark, SharedFolder
from benchmarks.testbed import Settings, in_background, note

_START_SECONDS = 180
_DNS_CACHE_SECONDS = 31
_STEPPING_SECONDS = 1
"""How long a job trains between its recovery and its next fault, at least."""


class Trial:
    def __init__(self, settings: Settings, case: Case) -> None:
        self.case = case
        self._settings = settings
        self._folder = SharedFolder(settings.new_folder("healing"))
        self._pods = JobPods()
        self._stack = AsyncExitStack()
        self._recoveries: list[Recovery] = []
        self._has_given_up = False
        self._is_spoilt = False
        self._ready_at = 0.0

    @property
    def needs_fault(self) -> bool:
        if self._has_given_up or self._is_spoilt:
            return False
        return len(self._recoveries) < self.case.fault.count

    @property
    def outcome(self) -> Outcome | None:
        if self._is_spoilt:
            return None
        lost = self.case.fault.cap if self._has_given_up else self._lost_so_far()
        return Outcome(lost, tuple(self._recoveries))

    async def start(self) -> None:
        """Submit the job, and wait until it trains."""
        with self._spoilt_by_errors():
            await self._start()

    async def meet_fault(self) -> None:
        """Cause the fault once, and wait for the recovery. The caller cuts off a node for several jobs."""
        with self._spoilt_by_errors():
            await self._meet_fault()

    async def wait_until_ready(self) -> None:
        await asyncio.sleep(self._ready_at - time.time())

    async def close(self) -> None:
        try:
            await self._stack.aclose()
        except Exception as error:
            note(f"{self.case}: an error came to light as the job was removed: {error!r}")

    @contextmanager
    def _spoilt_by_errors(self) -> Iterator[None]:
        """One broken job must not cost the measurements of all the others."""
        try:
            yield
        except Exception as error:
            self._is_spoilt = True
            note(f"{self.case}: not measured, because of {error!r}")

    async def _start(self) -> None:
        await self._submit()
        step = await self._folder.first_step(of_ranks_after=0, deadline=time.time() + _START_SECONDS)
        if step is None:
            raise TimeoutError("The job did not start.")
        # A job that has run for hours has no name in a DNS cache, where an old address would delay a peer.
        self._ready_at = step.at + (_STEPPING_SECONDS if self.case.way == OURS else _DNS_CACHE_SECONDS)
        if any(pod.container_restarts for pod in self._pods.all):
            note(f"{self.case}: a container has restarted before the fault, so its back-off has begun.")
        # The kubelet must report the pods as running before their node is cut off.
        await self._running_pod(lead=False)

    async def _meet_fault(self) -> None:
        victim = await self._victim()
        began = time.time()
        if self.case.fault in (CRASH, HANG):
            self._folder.ask_rank_to(self.case.fault.name)
        elif self.case.fault != DEAD_NODE:
            await self._evict(victim)
        deadline = began + self.case.fault.cap - self._lost_so_far()
        step = await self._folder.first_step(of_ranks_after=began, deadline=deadline)
        if step is None:
            self._has_given_up = True
            note(f"{self.case}: no recovery.")
            return
        recovery = await self._recovery(began, victim, step)
        self._recoveries.append(recovery)
        self._ready_at = step.at + _STEPPING_SECONDS
        note(f"{self.case}: {outcome.describe(recovery)}")

    def _lost_so_far(self) -> float:
        return sum(recovery[outcome.FIRST_STEP] for recovery in self._recoveries)

    async def _submit(self) -> None:
        testbed, self._namespace = await self._stack.enter_async_context(sandbox_namespace(self._settings))
        self._admin = testbed.admin
        await self._stack.enter_async_context(in_background(self._pods.watch(self._admin, self._namespace)))
        if placement.needs_placeholder(self.case):
            await self._admin.create(PODS, placement.placeholder(self.case, self._namespace))
        if self.case.way == OURS:
            following = ours.run(self.case, self._namespace, self._folder.path)
            await self._stack.enter_async_context(in_background(following))
        else:
            await plain_jobs.submit(testbed, self._namespace, peers.manifest(self.case, self._folder.path))

    async def _running_pod(self, *, lead: bool) -> Pod:
        """The newest such pod. Ranks can step before the kubelet has reported their pod as running."""
        async with asyncio.timeout(_START_SECONDS):
            while self._pods.has_pending() or not (pod := self._pods.newest_running(lead=lead)):
                await asyncio.sleep(0.1)
        return pod

    async def _victim(self) -> Pod:
        newest = await self._running_pod(lead=self.case.fault == LOST_LEAD)
        if self.case.fault != DEAD_NODE:
            return newest
        on_cut_node = [pod for pod in self._pods.all if pod.is_running and pod.node == placement.CUT_NODE]
        if len(on_cut_node) != 1 or on_cut_node[0].is_lead:
            raise RuntimeError("The job's pods are on the wrong nodes.")
        return on_cut_node[0]

    async def _evict(self, pod: Pod) -> None:
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
        path = f"{PODS.path(self._namespace, pod.name)}/eviction"
        await self._admin.request("POST", path, "evict a pod", body=eviction)

    async def _recovery(self, began: float, victim: Pod, step: Mark) -> Recovery:
        lead = await self._running_pod(lead=True)
        new_pods = [pod for pod in self._pods.all if pod.created_at > began]
        ranks_started = self._ranks_start(began, step)
        moments = {
            outcome.OLD_POD_ENDED: victim.ended_at,
            outcome.NEW_POD_MADE: new_pods[0].created_at if new_pods else None,
            outcome.CONTAINER_STARTED: self._container_start(began, new_pods, ranks_started),
            outcome.RANKS_STARTED: ranks_started,
            outcome.FIRST_STEP: step.at,
        }
        if self.case.way == OURS:
            moments[outcome.NOTICED] = await ours.noticed_at(self._admin, self._namespace, lead.name, began)
        return {name: at - began for name, at in moments.items() if at is not None and at <= step.at}

    def _container_start(self, began: float, new_pods: list[Pod], ranks_started: float) -> float | None:
        """Ranks know when their containers started. A launcher has only the kubelet's late report."""
        marks = self._folder.marks("container", of_ranks_after=began)
        by_ranks = [mark.at for mark in marks if mark.at > began]
        by_kubelet = [min(pod.running_at, ranks_started) for pod in new_pods if pod.running_at]
        return max(by_ranks or by_kubelet, default=None)

    def _ranks_start(self, began: float, step: Mark) -> float:
        """When the last of the ranks that made this step started."""
        marks = self._folder.marks("container", of_ranks_after=began)
        return max(mark.rank_started_at for mark in marks if mark.rank_started_at < step.at)
