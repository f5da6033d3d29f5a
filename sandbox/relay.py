"""Copying connections from a listening socket to another address."""

import socket
from collections.abc import Callable
from contextlib import suppress
from threading import Thread


def relay(listener: socket.socket, connect: Callable[[], socket.socket]) -> None:
    """From now on, join each connection to ``listener`` with a new one from ``connect``."""

    def accept() -> None:
        while True:
            client, _ = listener.accept()
            Thread(target=_join, args=(client, connect), daemon=True).start()

    Thread(target=accept, daemon=True).start()


def _join(client: socket.socket, connect: Callable[[], socket.socket]) -> None:
    with suppress(OSError), client, connect() as server:
        for end in (client, server):
            if end.family == socket.AF_INET:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        requests = Thread(target=_copy, args=(client, server), daemon=True)
        requests.start()
        _copy(server, client)
        requests.join()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    # TLS has no use for a half-open connection, and closing both ways wakes the opposite copy.
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
