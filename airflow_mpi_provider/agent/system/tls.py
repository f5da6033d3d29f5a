"""Connections whose two ends have proved that they hold this job's key."""

from __future__ import annotations

import asyncio
import contextlib
import math
import socket
import ssl
import struct
from typing import Callable

from ..link import Connection
from ..messages import Envelope, Hello
from . import streams

_HANDSHAKE_SECONDS = 15.0
_CONNECT_SECONDS = 2.0
_MAX_SILENT = 256
_MAX_HANDSHAKES = 64
_TCP_INFO = struct.Struct("2xB53xI")
"""From Linux's ``tcp_info``: the unanswered retransmissions, and milliseconds since an acknowledgement."""


class _TcpConnection(Connection):
    def unacknowledged_seconds(self) -> float:
        retransmissions, milliseconds = self._read_tcp_info()
        return math.inf if retransmissions else milliseconds / 1000

    def is_retransmitting(self) -> bool:
        retransmissions, _ = self._read_tcp_info()
        return retransmissions > 0

    def _read_tcp_info(self) -> tuple[float, ...]:
        """A system that does not tell counts as having neither retransmitted nor been acknowledged."""
        try:
            own = self.transport.get_extra_info("socket")
            return _TCP_INFO.unpack(own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size))
        except (AttributeError, OSError, struct.error):
            return 0, math.inf


def context(key_file: str, *, server: bool) -> ssl.SSLContext:
    """The file holds a key and its certificate, which is the only one that either end trusts."""
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    made.check_hostname = False
    made.verify_mode = ssl.CERT_REQUIRED
    made.load_cert_chain(key_file)
    made.load_verify_locations(key_file)
    return made


async def dial(address: str, port: int, tls: ssl.SSLContext) -> Connection:
    """:raises OSError: or ``asyncio.TimeoutError``, if the lead does not answer or is not this job's."""
    loop = asyncio.get_running_loop()
    connection = _TcpConnection()
    own = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    try:
        own.setblocking(False)
        own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await asyncio.wait_for(loop.sock_connect(own, (address, port)), _CONNECT_SECONDS)
    except BaseException:
        own.close()
        raise
    await loop.create_connection(
        lambda: connection, sock=own, ssl=tls, server_hostname="", ssl_handshake_timeout=_HANDSHAKE_SECONDS
    )
    return connection


class Listener:
    """Hands on each proved connection with its first message. The oldest unproved ones make room for new."""

    def __init__(
        self, address: str, port: int, tls: ssl.SSLContext, proved: Callable[[Connection, Hello], None]
    ) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._socket = socket.create_server((address, port), family=family, backlog=4096)
        self._socket.setblocking(False)
        self._tls = tls
        self._proved = proved
        self._silent: dict[asyncio.Future[None], None] = {}
        self._in_handshake: dict[asyncio.Future[None], None] = {}

    async def serve(self, workers: int) -> None:
        while True:
            try:
                peer, _ = await asyncio.get_running_loop().sock_accept(self._socket)
            except OSError:
                await asyncio.sleep(0.1)
                continue
            task = asyncio.ensure_future(self._admit(peer, workers))
            _enter(self._silent, task, _MAX_SILENT + workers)
            await asyncio.sleep(0)

    async def _admit(self, peer: socket.socket, workers: int) -> None:
        loop = asyncio.get_running_loop()
        task = asyncio.current_task()
        connection = _TcpConnection()
        connection.receiver = lambda envelope: self._receive_hello(connection, envelope)
        assert task is not None
        with contextlib.suppress(OSError, asyncio.TimeoutError):
            try:
                peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                # A handshake takes memory, so it begins only with the first byte of one.
                await asyncio.wait_for(streams.ready(peer.fileno()), _HANDSHAKE_SECONDS)
                if peer.recv(1, socket.MSG_PEEK) != b"\x16":
                    raise ConnectionError
            except BaseException:
                peer.close()
                raise
            self._silent.pop(task, None)
            _enter(self._in_handshake, task, _MAX_HANDSHAKES + workers)
            await loop.connect_accepted_socket(
                lambda: connection, peer, ssl=self._tls, ssl_handshake_timeout=_HANDSHAKE_SECONDS
            )

    def _receive_hello(self, connection: Connection, envelope: Envelope) -> None:
        if isinstance(envelope.message, Hello):
            self._proved(connection, envelope.message)
        else:
            connection.abort()


def _enter(waiting: dict[asyncio.Future[None], None], task: asyncio.Future[None], most: int) -> None:
    waiting[task] = None
    task.add_done_callback(lambda _: waiting.pop(task, None))
    if len(waiting) > most:
        oldest = next(iter(waiting))
        del waiting[oldest]
        oldest.cancel()
