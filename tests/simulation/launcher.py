"""mpirun and its daemons. They talk over connections of their own, which a cut delays."""

import asyncio
from collections.abc import Callable

from tests.simulation.training import Rank
from tests.simulation.world import Node, World

_REACTION_SECONDS = 0.05
_RETRANSMISSION_SECONDS = 1.0


class Mpirun:
    """It kills all ranks when one has failed or a daemon has gone, unless it is paused."""

    def __init__(self, world: World, node: Node, size: int) -> None:
        self.exit_code: asyncio.Future[int] = world.loop.create_future()
        self.is_paused = False
        self._world = world
        self._node = node
        self._size = size
        self._daemons: list[Daemon] = []
        self._succeeded = 0
        self._unread_codes: list[int] = []

    def start_daemon(self, node: Node) -> "Daemon":
        daemon = Daemon(self, node)
        self._daemons.append(daemon)
        return daemon

    def report_exit(self, node: Node, code: int) -> None:
        self._send(node, lambda: self._hear_exit(code))

    def resume(self) -> None:
        self.is_paused = False
        while self._unread_codes:
            self._hear_exit(self._unread_codes.pop(0))

    def end(self, code: int) -> None:
        """A daemon kills its ranks when its connection to mpirun closes."""
        if self.exit_code.done():
            return
        self._world.note("mpirun", f"exits with {code}")
        self.exit_code.set_result(code)
        for daemon in self._daemons:
            self._send(daemon.node, daemon.kill_ranks)

    def _hear_exit(self, code: int) -> None:
        if self.is_paused:
            self._unread_codes.append(code)
            return
        if code == 0:
            self._succeeded += 1
        if code or self._succeeded == self._size:
            self.end(code)

    def _send(self, node: Node, arrive: Callable[[], None]) -> None:
        if node.talks_to(self._node):
            self._world.loop.after(_REACTION_SECONDS, arrive)
        else:
            self._world.loop.after(_RETRANSMISSION_SECONDS, self._send, node, arrive)


class Daemon:
    def __init__(self, mpirun: Mpirun, node: Node) -> None:
        self.node = node
        self.ranks: list[Rank] = []
        self._mpirun = mpirun
        self._is_alive = True

    def report_exit(self, code: int | None) -> None:
        if self._is_alive and code is not None:
            self._mpirun.report_exit(self.node, code)

    def kill_ranks(self) -> None:
        for rank in self.ranks:
            rank.sigkill("mpirun", code=None)

    def die(self) -> None:
        self.report_exit(1)
        self._is_alive = False
