"""TCP between nodes that can be cut off, with acknowledgements and retransmissions as Linux times them."""

import asyncio
import collections
import math

from airflow_mpi_provider.agent.link import Connection
from tests.simulation.loop import Process
from tests.simulation.world import Node, World

LATENCY = 0.002
_FIRST_RETRANSMISSION = 0.2
_LONGEST_RETRANSMISSION = 120.0


class _TcpConnection(Connection):
    def __init__(self, socket: "Socket") -> None:
        super().__init__()
        self._socket = socket

    def unacknowledged_seconds(self) -> float:
        return self._socket.unacknowledged_seconds()

    def is_retransmitting(self) -> bool:
        return self._socket.unacknowledged_seconds() == math.inf


class Socket(asyncio.Transport):
    """One end of a connection."""

    peer: "Socket"

    def __init__(self, world: World, node: Node, process: Process) -> None:
        super().__init__()
        self.connection = _TcpConnection(self)
        self.connection.connection_made(self)
        self.is_broken = False
        """Nothing that it sends arrives, as when a firewall has forgotten the connection."""
        self.is_closed = False
        self._world = world
        self._node = node
        self._process = process
        self._unsent: collections.deque[bytes] = collections.deque()
        self._is_sending = False
        self._retransmissions = 0
        self._acknowledged_at = world.now

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self._unsent.append(bytes(data))
        if not self._is_sending:
            self._is_sending = True
            self._world.loop.after(LATENCY, self._transmit)

    def abort(self) -> None:
        """The other end is told once, after the data that is on its way."""
        if not self.is_closed:
            self.reset()
            self._world.loop.after(2 * LATENCY, self._tell_of_close)

    def reset(self) -> None:
        """Close this end, and tell only its own process."""
        if not self.is_closed:
            self.is_closed = True
            self._world.loop.within(self._process, self.connection.connection_lost, None)

    def unacknowledged_seconds(self) -> float:
        return math.inf if self._retransmissions else self._world.now - self._acknowledged_at

    @property
    def _is_delivered(self) -> bool:
        return not self.is_broken and self._node.delivers_to(self.peer._node)

    def _tell_of_close(self) -> None:
        if self._is_delivered:
            self.peer.reset()

    def _transmit(self) -> None:
        peer = self.peer
        if self._is_delivered and self._unsent:
            peer._receive(b"".join(self._unsent))
            self._unsent.clear()
        # The address of a pod that has ended answers nothing.
        is_answered = self._is_delivered and peer._is_delivered and peer._process.is_alive
        if is_answered:
            self._note_answer()
        elif not self.is_closed:
            pause = min(_FIRST_RETRANSMISSION * 2**self._retransmissions, _LONGEST_RETRANSMISSION)
            self._retransmissions += 1
            self._world.loop.after(pause, self._transmit)

    def _note_answer(self) -> None:
        self._is_sending = False
        self._retransmissions = 0
        self._acknowledged_at = self._world.now
        if self.peer.is_closed:
            self.reset()

    def _receive(self, data: bytes) -> None:
        if not self.is_closed:
            self._acknowledged_at = self._world.now
            self._world.loop.within(self._process, self.connection.data_received, data)


def pair(one: Socket, other: Socket) -> None:
    one.peer = other
    other.peer = one
