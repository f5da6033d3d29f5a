"""The lead's exchange with one worker, which outlasts any number of broken connections."""

from __future__ import annotations

import asyncio
import collections
import socket
import struct
import time
from typing import Any, Callable, cast

from .messages import Fields, MessageError, Parser, encode

Receiver = Callable[[Fields, bytes], None]

_HEARTBEAT_SECONDS = 2.0
_LONGEST_TICK = 5.0
"""Time in which we did not run ourselves says nothing about the other end."""
_STARVED_SECONDS = 120.0
"""How long an agent may say nothing while its node still acknowledges our packets."""
_WINDOW = 256 * 1024
"""Bytes of one stream that may be on their way, or waiting at the other end."""
_LAST_ACK = struct.Struct("56xI")
"""Milliseconds since the last acknowledgement, in Linux's ``tcp_info``."""


class Connection(asyncio.Protocol):
    def __init__(self, receiver: Receiver) -> None:
        self.receiver, self.is_open = receiver, False
        self._parser = Parser()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport, self.is_open = cast(asyncio.Transport, transport), True

    def connection_lost(self, error: Exception | None) -> None:
        self.is_open = False

    def data_received(self, data: bytes) -> None:
        try:
            for fields, payload in self._parser.feed(data):
                if self.is_open:
                    self.receiver(fields, payload)
        except MessageError:
            self.abort()

    def write(self, message: bytes) -> None:
        if self.is_open:
            self.transport.write(message)

    def abort(self) -> None:
        if self.is_open:
            self.is_open = False
            self.transport.abort()

    def unacknowledged_seconds(self) -> float:
        try:
            own = self.transport.get_extra_info("socket")
            info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_ACK.size)
            return float(_LAST_ACK.unpack(info)[0] / 1000)
        except (AttributeError, OSError, struct.error):
            return float("inf")


class Link:
    """Messages arrive once and in order. A stream's data waits for the reader, and holds up nothing else."""

    def __init__(self, receiver: Receiver) -> None:
        self.connection: Connection | None = None
        self.silence = 0.0
        """Seconds since the last sign of the other end."""
        self._receiver = receiver
        self._unconfirmed: collections.deque[tuple[int, bytes]] = collections.deque()
        self._sent = self._received = 0
        self._unread: dict[str, int] = {}
        self._room = asyncio.Event()
        self._ticked_at = self._beat_at = self._heard_at = time.monotonic()

    @property
    def is_connected(self) -> bool:
        return self.connection is not None and self.connection.is_open

    def attach(self, connection: Connection) -> None:
        if self.connection:
            self.connection.abort()
        self.connection, self.silence, connection.receiver = connection, 0.0, self._receive
        for _, message in self._unconfirmed:
            connection.write(message)

    def send(self, kind: str, payload: bytes = b"", **fields: Any) -> None:
        self._sent += 1
        message = encode({"kind": kind, "number": self._sent, "received": self._received, **fields}, payload)
        self._unconfirmed.append((self._sent, message))
        if self.connection:
            self.connection.write(message)

    async def push(self, stream: str, data: bytes) -> None:
        """Send data, and return when there is room for more. Empty data ends the stream."""
        self.send("data", data, stream=stream)
        self._unread[stream] = self._unread.get(stream, 0) + len(data)
        while self._unread.get(stream, 0) > _WINDOW:
            self._room.clear()
            await self._room.wait()

    def credit(self, stream: str, size: int) -> None:
        """Say that this much of a stream has been dealt with."""
        self.send("credit", stream=stream, size=size)

    def tick(self) -> None:
        """To be called every second."""
        now = time.monotonic()
        self.silence += min(now - max(self._ticked_at, self._heard_at), _LONGEST_TICK)
        self._ticked_at = now
        if self.connection and self.connection.is_open:
            if now - self._heard_at < _STARVED_SECONDS:
                self.silence = min(self.silence, self.connection.unacknowledged_seconds())
            if now - self._beat_at > _HEARTBEAT_SECONDS - 0.5:
                self._beat_at = now
                self.connection.write(encode({"kind": "heartbeat", "received": self._received}))

    def _receive(self, fields: Fields, payload: bytes) -> None:
        self.silence, self._heard_at = 0.0, time.monotonic()
        while self._unconfirmed and self._unconfirmed[0][0] <= fields.get("received", 0):
            self._unconfirmed.popleft()
        if fields.get("number") != self._received + 1:
            return
        self._received += 1
        if fields["kind"] != "credit":
            self._receiver(fields, payload)
            return
        if (unread := self._unread.pop(fields["stream"], 0) - fields["size"]) > 0:
            self._unread[fields["stream"]] = unread
        self._room.set()
