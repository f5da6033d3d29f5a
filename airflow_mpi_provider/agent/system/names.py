"""Questions to the cluster's DNS that no cache can answer, and that teach none to deny an address.

A cache keeps "no such name" for up to 30 seconds, for that name and type of record. So each question here is
for another of the types that are kept for private use. Cluster DNS answers them with no record or no name.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import struct
import time
from typing import NamedTuple, Sequence

from ..job import SERVICE_PORTS
from ..waiting import now
from . import streams

_PRIVATE_TYPES = range(65280, 65535)
_NO_ERROR = 0
_NO_SUCH_NAME = 3
_ANSWER_SECONDS = 1.4
_WAIT_SECONDS = 30
_CLUSTER_DOMAINS = 3
"""The cluster's own domains come first in a pod's search list."""


class _Resolver(NamedTuple):
    server: str
    domains: Sequence[str]


def _resolver() -> _Resolver:
    """:raises OSError: or KeyError, if the pod's settings cannot be used."""
    with open("/etc/resolv.conf") as file:
        lines = [line.split() for line in file]
    # The first line of each kind counts.
    settings = {words[0]: words[1:] for words in reversed(lines) if len(words) > 1}
    return _Resolver(settings["nameserver"][0], settings["search"][:_CLUSTER_DOMAINS])


async def wait_for(hosts: Sequence[str], askers: int, seconds: float = _WAIT_SECONDS) -> None:
    """Return when these names exist, or at once if the server's answers cannot be used.

    :param askers: how many wait like this at the same time. More of them ask less often.
    """
    pause = min(1.0, max(0.125, askers / 100))
    deadline = now() + seconds
    with contextlib.suppress(OSError, KeyError, asyncio.TimeoutError):
        resolver = _resolver()
        for host in hosts:
            while await _is_denied(host, resolver) and now() < deadline:
                await asyncio.sleep(pause)


async def address(host: str) -> str:
    """:raises OSError: if it has none."""
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError as error:
        raise OSError(f"{host}: {error}") from None
    return str(found[0][4][0])


async def current_address(service: str, askers: int) -> str:
    """The address of a Service's only pod, also while a cache still has that of the pod before it.

    CoreDNS gives it for the name of each of the Service's ports too. Other servers have only the plain name.
    """
    await wait_for([service], askers)
    try:
        return await address(f"_n{int(time.time()) % SERVICE_PORTS}._udp.{service}")
    except OSError:
        return await address(service)


async def server_answers() -> bool:
    """A cache on this node that cannot reach the server answers with an error, or not at all."""
    try:
        resolver = _resolver()
        name = f"airflow-mpi-{os.urandom(6).hex()}.{resolver.domains[0]}"
        return await _response_code(name, resolver.server) in (_NO_ERROR, _NO_SUCH_NAME)
    except (OSError, KeyError, asyncio.TimeoutError):
        return False


async def _is_denied(host: str, resolver: _Resolver) -> bool:
    for domain in resolver.domains:
        if await _response_code(f"{host}.{domain}", resolver.server) != _NO_SUCH_NAME:
            return False
    return True


async def _response_code(name: str, server: str) -> int:
    labels = b"".join(bytes([len(label)]) + label for label in name.rstrip(".").encode().split(b"."))
    record_type = _PRIVATE_TYPES[int(time.time() * 8) % len(_PRIVATE_TYPES)]
    header = os.urandom(2) + struct.pack("!5H", 0x0100, 1, 0, 0, 0)
    with socket.socket(socket.AF_INET6 if ":" in server else socket.AF_INET, socket.SOCK_DGRAM) as own:
        own.setblocking(False)
        own.connect((server, 53))
        own.send(header + labels + struct.pack("!BHH", 0, record_type, 1))
        await asyncio.wait_for(streams.ready(own.fileno()), _ANSWER_SECONDS)
        return own.recv(512).ljust(4)[3] & 0x0F
