"""The lead's exchange with one worker, which outlasts any number of broken connections."""

from __future__ import annotations

import asyncio
import collections
import math
from typing import Callable, cast

from . import frames, messages
from .messages import Credit, Data, Envelope, Heartbeat, Message
from .waiting import now

_HEARTBEAT_SECONDS = 0.5
"""This gives a heartbeat at every tick."""
_LONGEST_TICK = 5.0
"""Time in which we did not run ourselves says nothing about the other end."""
_STARVED_SECONDS = 120.0
"""How long an agent may say nothing while its node still acknowledges our packets."""
_WINDOW = 256 * 1024
"""Bytes of one stream that may be on their way, or waiting at the other end."""


class Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self.receiver: Callable[[Envelope], None] = lambda _: None
        self.on_close: Callable[[], None] = lambda: None
        self.is_open = False
        self._parser = frames.Parser()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.is_open = True

    def connection_lost(self, error: Exception | None) -> None:
        self.is_open = False
        self.on_close()

    def data_received(self, data: bytes) -> None:
        try:
            for header, payload in self._parser.feed(data):
                if self.is_open:
                    self.receiver(messages.decode(header, payload))
        except frames.MessageError:
            self.abort()

    def send(self, envelope: Envelope) -> None:
        if self.is_open:
            self.transport.write(messages.encode(envelope))

    def abort(self) -> None:
        if self.is_open:
            self.is_open = False
            self.transport.abort()

    def unacknowledged_seconds(self) -> float:
        """How long ago the other end's node last acknowledged all that we had sent."""
        return math.inf

    def is_retransmitting(self) -> bool:
        """Whether something that we have sent is known not to have arrived."""
        return False


class _InProcess(Connection):
    """One end of a connection whose other end is in this process too."""

    peer: _InProcess

    def send(self, envelope: Envelope) -> None:
        asyncio.get_running_loop().call_soon(lambda: self.peer.receiver(envelope))


def join(first: Link, second: Link) -> None:
    """Connect two links of this process."""
    one = _InProcess()
    other = _InProcess()
    one.peer = other
    other.peer = one
    for link, end in ((first, one), (second, other)):
        end.is_open = True
        link.attach(end)


class Link:
    """Messages arrive once and in order. A stream's data waits for the reader, and holds up nothing else.

    A worker counts its silence from the sending of the last heartbeat that the lead has answered. So it is
    never shorter than the lead's, even if packets are lost in one direction only.
    """

    def __init__(self, receiver: Callable[[Message], None], *, is_worker: bool = False) -> None:
        self.connection: Connection | None = None
        self.silence = 0.0
        """Seconds since the last sign of the other end."""
        self.undelivered = 0.0
        """Seconds for which nothing of ours has arrived. The other end may still be heard meanwhile."""
        self._receiver = receiver
        self._is_worker = is_worker
        self._unconfirmed: collections.deque[Envelope] = collections.deque()
        self._sent = 0
        self._received = 0
        self._unread: dict[str, int] = {}
        self._room = asyncio.Event()
        self._counted_at = now()
        self._ticked_at = self._beat_at = self._heard_at = now()

    @property
    def is_connected(self) -> bool:
        return self.connection is not None and self.connection.is_open

    def attach(self, connection: Connection) -> None:
        if self.connection:
            self.connection.abort()
        self.connection = connection
        connection.receiver = self._receive
        self._hear(now())
        self.undelivered = 0.0
        for envelope in self._unconfirmed:
            connection.send(envelope)

    def send(self, message: Message) -> None:
        self._sent += 1
        envelope = Envelope(message, self._sent, self._received)
        self._unconfirmed.append(envelope)
        if self.connection:
            self.connection.send(envelope)

    async def push(self, data: Data) -> None:
        """Send data, and return when there is room for more."""
        self.send(data)
        self._unread[data.stream] = self._unread.get(data.stream, 0) + len(data.payload)
        while self._unread.get(data.stream, 0) > _WINDOW:
            self._room.clear()
            await self._room.wait()

    def credit(self, stream: str, size: int) -> None:
        self.send(Credit(stream, size))

    def tick(self) -> None:
        """To be called every second."""
        moment = now()
        self.silence += min(moment - self._ticked_at, _LONGEST_TICK)
        self._ticked_at = moment
        self._count_undelivered(moment)
        if self.connection is None or not self.connection.is_open:
            return
        if moment - self._heard_at < _STARVED_SECONDS:
            self.silence = min(self.silence, self.connection.unacknowledged_seconds())
        # The lead sends one of its own only to learn whether a quiet worker's node still acknowledges.
        last_exchange = self._beat_at if self._is_worker else max(self._beat_at, self._heard_at + 1)
        if moment - last_exchange > _HEARTBEAT_SECONDS:
            self._beat_at = moment
            self.connection.send(Envelope(Heartbeat(moment if self._is_worker else -1), 0, self._received))

    def _count_undelivered(self, moment: float) -> None:
        if self.connection and self.connection.is_open:
            is_undelivered = self.connection.is_retransmitting()
        else:
            is_undelivered = self.undelivered > 0
        elapsed = min(moment - self._counted_at, _LONGEST_TICK)
        self.undelivered = self.undelivered + elapsed if is_undelivered else 0.0
        self._counted_at = moment

    def _hear(self, moment: float) -> None:
        self._heard_at = moment
        self._ticked_at = now()
        self.silence = self._ticked_at - moment

    def _receive(self, envelope: Envelope) -> None:
        message = envelope.message
        while self._unconfirmed and self._unconfirmed[0].number <= envelope.received:
            self._unconfirmed.popleft()
        if not self._is_worker:
            self._hear(now())
        if isinstance(message, Heartbeat):
            self._receive_heartbeat(message)
        elif envelope.number == self._received + 1:
            self._received += 1
            if isinstance(message, Credit):
                self._receive_credit(message)
            else:
                self._receiver(message)

    def _receive_heartbeat(self, heartbeat: Heartbeat) -> None:
        if not self._is_worker and self.connection:
            self.connection.send(Envelope(heartbeat, 0, self._received))
        elif heartbeat.sent_at > self._heard_at:
            # A starved lead answers late, and its node's acknowledgements have counted meanwhile.
            silence = min(self.silence, now() - heartbeat.sent_at)
            self._hear(heartbeat.sent_at)
            self.silence = silence

    def _receive_credit(self, credit: Credit) -> None:
        unread = self._unread.pop(credit.stream, 0) - credit.size
        if unread > 0:
            self._unread[credit.stream] = unread
        self._room.set()
