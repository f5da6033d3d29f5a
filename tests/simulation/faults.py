"""Carries out a schedule's faults, and keeps a record of those that have found their target."""

import math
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
    Flap,
    Hang,
    Kill,
    LateStart,
    Pause,
    Raise,
    Reclaim,
    Room,
    RoomAtMove,
)
from tests.simulation.task import Task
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
    def __init__(self, world: World, cluster: Cluster, task: Task) -> None:
        self.hits: list[Hit] = []
        self._world = world
        self._cluster = cluster
        self._task = task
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
            case Room():
                self._record(Hit(fault))
                self._cluster.scheduler.add_room(fault.pods)
            case Reclaim():
                self._reclaim(fault)
            case Flap():
                self._flap_up(fault, fault.times)
            case RoomAtMove():
                self._add_room_at_move(fault)
            case Pause():
                self._pause(fault)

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
        container = self._container(fault.pod)
        node = container.node
        node.faulty_since = min(node.faulty_since, self._world.now)
        self._record(Hit(fault, container=container))
        rank = next(
            (each for each in self._cluster.training.ranks if each.is_working and each.node is node), None
        )
        if rank:
            self._strike_rank(Raise(fault.at, rank.number))

    def _evict(self, fault: Evict) -> None:
        container = self._container(fault.pod)
        if self._can_evict(container):
            self._record(Hit(fault, container=container))
            self._cluster.evict(container, fault.grace)

    def _can_evict(self, container: Container) -> bool:
        return container.is_placed and container.exit_code is None and not self._world.api_outages

    def _reclaim(self, fault: Reclaim) -> None:
        if not self._can_evict(self._container(fault.pod)):
            return
        self._record(Hit(fault))
        self._cluster.scheduler.add_room(-1)
        self._evict(Evict(fault.at, fault.pod))
        self._world.loop.after(fault.seconds, self._strike, Room(fault.at + fault.seconds))

    def _flap_up(self, fault: Flap, times: int) -> None:
        if times:
            self._strike(Room(self._world.now))
            self._world.loop.after(fault.up_seconds, self._flap_down, fault, times)

    def _flap_down(self, fault: Flap, times: int) -> None:
        cluster = self._cluster
        cluster.scheduler.add_room(-1)
        numbers = {self._container(pod): pod for pod in range(1, len(self._world.schedule.nodes))}
        workers = [each for each in cluster.scheduler.placed if each in numbers and each.deleted_at is None]
        deleted = [each for each in cluster.scheduler.placed if each.deleted_at is not None]
        terminating = sum(not cluster.is_seen_ended(each) for each in deleted)
        if workers and cluster.scheduler.room + terminating < 0:
            self._evict(Evict(self._world.now, numbers[workers[-1]]))
        self._world.loop.after(fault.down_seconds, self._flap_up, fault, times - 1)

    def _add_room_at_move(self, fault: RoomAtMove) -> None:
        seconds = self._task.waits_until - fault.seconds_before - self._world.now
        if seconds < math.inf:
            room = Room(self._world.now + max(0, seconds), len(self._world.schedule.nodes))
            self._world.loop.after(max(0, seconds), self._strike, room)
        else:
            self._world.loop.after(1, self._add_room_at_move, fault)

    def _pause(self, fault: Pause) -> None:
        if not (self._task.ending or self._world.api_outages):
            self._record(Hit(fault))
            self._task.pause(fault.seconds)

    def _cut(self, fault: Cut) -> None:
        placed = (each for each in map(self._container, fault.pods) if each.is_placed)
        nodes = tuple(dict.fromkeys(each.node for each in placed))
        if not nodes:
            return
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
