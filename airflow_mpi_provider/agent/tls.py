"""Connections whose two ends have proved that they hold this job's key."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import ssl
from typing import Callable

from . import streams
from .link import Connection, Receiver
from .messages import Fields

_HANDSHAKE_SECONDS = 15.0
_CONNECT_SECONDS = 2.0
_MAX_SILENT = 256
_MAX_HANDSHAKES = 64


def context(key_file: str, *, server: bool) -> ssl.SSLContext:
    """The file holds a key and its certificate, which is the only one that either end trusts."""
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    made.check_hostname, made.verify_mode = False, ssl.CERT_REQUIRED
    made.load_cert_chain(key_file)
    made.load_verify_locations(key_file)
    return made


async def dial(address: str, port: int, tls: ssl.SSLContext, receiver: Receiver) -> Connection:
    """:raises OSError: or ``asyncio.TimeoutError``, if the lead does not answer or is not this job's."""
    loop, connection = asyncio.get_running_loop(), Connection(receiver)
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
        self, address: str, port: int, tls: ssl.SSLContext, proved: Callable[[Connection, Fields], None]
    ) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._socket = socket.create_server((address, port), family=family, backlog=4096)
        self._socket.setblocking(False)
        self._tls, self._proved = tls, proved
        self._silent: dict[asyncio.Future[None], None] = {}
        self._shaking: dict[asyncio.Future[None], None] = {}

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
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        connection = Connection(lambda fields, _: self._proved(connection, fields))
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
            _enter(self._shaking, task, _MAX_HANDSHAKES + workers)
            await loop.connect_accepted_socket(
                lambda: connection, peer, ssl=self._tls, ssl_handshake_timeout=_HANDSHAKE_SECONDS
            )


def _enter(waiting: dict[asyncio.Future[None], None], task: asyncio.Future[None], most: int) -> None:
    waiting[task] = None
    task.add_done_callback(lambda _: waiting.pop(task, None))
    if len(waiting) > most:
        oldest = next(iter(waiting))
        del waiting[oldest]
        oldest.cancel()
