"""Carries out a schedule's faults, and keeps a record of those that have found their target."""

from dataclasses import dataclass

from tests.simulation.cluster import Cluster
from tests.simulation.containers import Container
from tests.simulation.schedules import (
    ApiOutage,
    Break,
    BreakGpu,
    Cut,
    Evict,
    Fault,
    Hang,
    Kill,
    LateStart,
    Raise,
)
from tests.simulation.training import Rank
from tests.simulation.world import Node, World

_OWN_ERROR = "ValueError: the loss is not finite"
_HARDWARE_ERROR = "RuntimeError: CUDA error: uncorrectable ECC error encountered"


@dataclass(frozen=True)
class Hit:
    fault: Fault
    rank: Rank | None = None
    container: Container | None = None
    nodes: tuple[Node, ...] = ()


class Faults:
    def __init__(self, world: World, cluster: Cluster) -> None:
        self.hits: list[Hit] = []
        self._world = world
        self._cluster = cluster
        for fault in world.schedule.faults:
            world.loop.after(fault.at, self._strike, fault)

    def _strike(self, fault: Fault) -> None:
        match fault:
            case Raise() | Kill() | Hang():
                self._strike_rank(fault)
            case BreakGpu():
                self._break_gpu(fault)
            case Evict():
                self._evict(fault)
            case Cut():
                self._cut(fault)
            case ApiOutage():
                self._record(Hit(fault))
                self._world.api_outages += 1
                self._world.loop.after(fault.seconds, self._end_api_outage)
            case Break():
                self._break(fault)
            case LateStart():
                self._record(Hit(fault))
                self._cluster.start_delays[self._cluster.position_of(fault.pod)] = fault.seconds

    def _record(self, hit: Hit) -> None:
        self._world.note("FAULT", str(hit.fault))
        self.hits.append(hit)

    def _container(self, pod: int) -> Container:
        return self._cluster.newest(self._cluster.position_of(pod))

    def _strike_rank(self, fault: Raise | Kill | Hang) -> None:
        working = [rank for rank in self._cluster.training.ranks if rank.is_working]
        rank = next((rank for rank in working if rank.number == fault.rank), None)
        if rank is None:
            return
        self._record(Hit(fault, rank))
        match fault:
            case Raise():
                exception = _HARDWARE_ERROR if fault.is_hardware else _OWN_ERROR
                print_seconds = fault.exit_seconds if fault.prints_late else 0
                rank.fail(exception, fault.code, fault.exit_seconds, print_seconds)
            case Kill():
                rank.sigkill("the kernel")
            case Hang():
                rank.hang(survives_sigkill=fault.survives_sigkill)

    def _break_gpu(self, fault: BreakGpu) -> None:
        node = self._container(fault.pod).node
        node.has_faulty_gpu = True
        self._record(Hit(fault))
        rank = next(
            (each for each in self._cluster.training.ranks if each.is_working and each.node is node), None
        )
        if rank:
            self._strike_rank(Raise(fault.at, rank.number))

    def _evict(self, fault: Evict) -> None:
        container = self._container(fault.pod)
        if container.exit_code is None and not self._world.api_outages:
            self._record(Hit(fault, container=container))
            self._cluster.evict(container, fault.grace)

    def _cut(self, fault: Cut) -> None:
        nodes = tuple(dict.fromkeys(self._container(pod).node for pod in fault.pods))
        inbound = int(fault.direction != "out")
        outbound = int(fault.direction != "in")
        self._record(Hit(fault, nodes=nodes))
        for node in nodes:
            self._cluster.cut(node, inbound, outbound)
            self._world.loop.after(fault.seconds, self._end_cut, node, inbound, outbound)

    def _end_cut(self, node: Node, inbound: int, outbound: int) -> None:
        self._world.note(node.name, "a cut ends")
        self._cluster.cut(node, -inbound, -outbound)

    def _end_api_outage(self) -> None:
        self._world.note("API server", "an outage ends")
        self._world.api_outages -= 1
        self._cluster.changed()

    def _break(self, fault: Break) -> None:
        container = self._container(fault.pod)
        if container in self._cluster.leads or not container.sockets:
            return
        self._record(Hit(fault, container=container, nodes=(container.node,)))
        socket = container.sockets[-1]
        socket.is_broken = True
        socket.peer.is_broken = True
        if fault.told in ("both", "worker"):
            socket.reset()
        if fault.told in ("both", "lead"):
            socket.peer.reset()
