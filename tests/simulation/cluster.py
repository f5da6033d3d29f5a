"""Kubernetes: nodes and their marks, kubelets, and the Jobs that make another pod for an evicted worker."""

import itertools
from collections.abc import Callable

from airflow_mpi_provider.agent import events
from airflow_mpi_provider.agent.positions import worker_positions
from tests.simulation.containers import Container, LeadContainer, WorkerContainer
from tests.simulation.launcher import Mpirun
from tests.simulation.programs import FakePrograms
from tests.simulation.scheduler import Scheduler
from tests.simulation.training import Training
from tests.simulation.world import Node, World

POD_START_SECONDS = 3.0
_MARK_SECONDS = (40.0, 53.0)
_JOB_BACKOFF_SECONDS = 10.0
_JOB_SYNC_SECONDS = 1.0


class Cluster:
    def __init__(self, world: World) -> None:
        self.training = Training(world)
        self.scheduler = Scheduler(world, self.changed)
        self.workers: list[WorkerContainer] = []
        """All that were ever made, in their order."""
        self.watchers: list[Callable[[], None]] = []
        self.start_delays: dict[str, float] = {}
        """How late the next pod for a position starts."""
        self.makes_successors = world.job.replaces_workers
        self._world = world
        self._launchers: dict[int, Mpirun] = {}
        self._nodes = {number: Node(f"node-{number}") for number in world.schedule.nodes}
        self._serial_numbers = itertools.count(1)
        self._positions = [position.name for position in worker_positions(world.job)]
        self._seen_ended: list[Container] = []
        self._evicted: list[WorkerContainer] = []
        self._kubelet_orders: list[tuple[Node, Callable[[], None]]] = []
        node = self._nodes[world.schedule.nodes[0]]
        self.leads = [LeadContainer(world, "lead", node, self._programs("lead", node), self.changed)]
        """All that were ever made, in their order."""
        self.is_workers_job_complete = False
        self._indexes = itertools.count(len(self._positions))

    @property
    def lead(self) -> LeadContainer:
        return self.leads[-1]

    @property
    def states(self) -> list[events.AgentState]:
        return [state for lead in self.leads for state in lead.states]

    @property
    def containers(self) -> list[Container]:
        return [*self.leads, *self.workers]

    def start(self) -> None:
        self.scheduler.add(self.lead, lambda: self._world.loop.after(0, self.lead.start))
        for position, number in zip(self._positions, self._world.schedule.nodes[1:], strict=True):
            if self.scheduler.has_room:
                seconds = self._world.chance.uniform(0, 1)
                self._make_worker(position, position, position, self._nodes[number], seconds)
            else:
                self._make_worker(position, position, position, Node(f"{position}-node"), POD_START_SECONDS)

    def position_of(self, pod: int) -> str:
        return self._positions[pod - 1] if pod else "lead"

    def newest(self, position: str) -> Container:
        workers = (worker for worker in reversed(self.workers) if worker.position == position)
        return next(workers, self.lead)

    def is_seen_ended(self, container: Container) -> bool:
        return container in self._seen_ended

    def make_successor(self, worker: WorkerContainer) -> None:
        """Start a pod on a new node, unless this worker has a successor already."""
        if (
            self.makes_successors
            and not self.is_workers_job_complete
            and self.newest(worker.position) is worker
        ):
            number = next(self._serial_numbers)
            name = f"worker-{next(self._indexes)}" if self._world.job.renumbers_workers else worker.name
            pod = f"{name}-successor-{number}"
            self._make_worker(pod, worker.position, name, Node(f"new-node-{number}"), POD_START_SECONDS)

    def _make_next_lead(self) -> None:
        index = len(self.leads)
        pod = f"lead-{index}"
        node = Node(f"new-node-{next(self._serial_numbers)}")
        lead = LeadContainer(self._world, pod, node, self._programs(pod, node), self.changed)
        lead.identity = lead.identity._replace(pod_index=index)
        self.leads.append(lead)
        self._schedule(lead, POD_START_SECONDS)

    def evict(self, container: Container, grace: float | None) -> None:
        if isinstance(container, WorkerContainer):
            self._evicted.append(container)
        self.delete(container, grace)

    def delete(self, container: Container, grace: float | None = None) -> None:
        if container.deleted_at is None:
            container.deleted_at = self._world.now
            self.scheduler.withdraw(container)
            seconds = self._world.job.grace if grace is None else grace
            self._order(container.node, lambda: container.stop(seconds))

    def cut(self, node: Node, inbound: int, outbound: int) -> None:
        """Add cuts in each direction, or take them away with negative numbers."""
        node.inbound_cuts += inbound
        node.outbound_cuts += outbound
        if node.is_connected:
            node.cut_at = None
            node.marked_at = None
        elif node.cut_at is None:
            node.cut_at = self._world.now
            self._world.loop.after(self._world.chance.uniform(*_MARK_SECONDS), self._mark, node, node.cut_at)
        self.changed()

    def changed(self) -> None:
        self._world.loop.after(0, self._reconcile)

    def _mark(self, node: Node, cut_at: float) -> None:
        if node.cut_at == cut_at:
            self._world.note(node.name, "is marked")
            node.marked_at = self._world.now
            self.changed()

    def _programs(self, pod: str, node: Node) -> FakePrograms:
        return FakePrograms(self.training, self._launchers, pod, node)

    def _make_worker(self, pod: str, position: str, name: str, node: Node, seconds: float) -> None:
        worker = WorkerContainer(self._world, pod, node, self._programs(pod, node), self.changed)
        worker.leads = self.leads
        worker.name = name
        worker.position = position
        self.workers.append(worker)
        seconds += self.start_delays.pop(position, 0)
        self._schedule(worker, seconds)

    def _schedule(self, container: Container, seconds: float) -> None:
        """:param seconds: how long it takes to start once it has its node."""

        def start() -> None:
            self._world.loop.after(seconds, self._order, container.node, container.start)

        self.scheduler.add(container, start)

    def _order(self, node: Node, action: Callable[[], None]) -> None:
        """Have a kubelet do this, as soon as it reaches the API server."""
        self._kubelet_orders.append((node, action))
        self.changed()

    def _reconcile(self) -> None:
        for order in list(self._kubelet_orders):
            node, action = order
            if self._world.reaches_api_server(node):
                self._kubelet_orders.remove(order)
                action()
        for container in self.containers:
            is_reported = container.has_ended and self._world.reaches_api_server(container.node)
            if is_reported and not self.is_seen_ended(container):
                self._see_end(container)
        if not self._world.api_outages:
            for watcher in self.watchers:
                watcher()

    def _see_end(self, container: Container) -> None:
        self._seen_ended.append(container)
        # Airflow keeps the job off a node that a pod has left for its GPUs.
        if container.is_placed and container.termination_message != events.FAULTY_NODE:
            self.scheduler.add_room(1)
        if self._world.job.renumbers_workers:
            self._renumber(container)
        elif container in self._evicted:
            seconds = self._world.chance.choice((0, _JOB_BACKOFF_SECONDS))
            self._world.loop.after(seconds, self.make_successor, container)

    def _renumber(self, ended: Container) -> None:
        """Follow the policies of `kubernetes.controllers.job_policies`."""
        asks_for_successor = ended.exit_code == events.SUCCESSOR_EXIT
        if not isinstance(ended, WorkerContainer):
            if asks_for_successor and self.makes_successors:
                self._make_next_lead()
        elif ended.exit_code != 0:
            self._world.loop.after(
                0 if asks_for_successor else _JOB_BACKOFF_SECONDS, self.make_successor, ended
            )
        elif not self.is_workers_job_complete:
            self.is_workers_job_complete = True
            self._world.note("the workers' Job", f"is complete, since {ended.pod} has succeeded")
            for worker in self.workers:
                self._world.loop.after(_JOB_SYNC_SECONDS, self.delete, worker)
