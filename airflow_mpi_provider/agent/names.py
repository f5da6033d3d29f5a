"""Whether a host name exists yet, asked so that no DNS cache learns to deny its address.

A cache keeps "no such name" for up to 30 seconds, for that name and type of record. So each question here is
for another of the types that are kept for private use. Cluster DNS answers them with no record or no name.
"""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import time
from typing import Sequence

_PRIVATE_TYPES = range(65280, 65535)
_NO_SUCH_NAME = 3
_PATIENCE = 30
_CLUSTER_DOMAINS = 3
"""They come first in a pod's search list."""


def wait_for(hosts: Sequence[str], pause: float) -> None:
    """Returns at once if the server's answers cannot be used."""
    with contextlib.suppress(OSError, KeyError, IndexError):
        with open("/etc/resolv.conf") as file:
            settings = {words[0]: words[1:] for words in map(str.split, reversed(list(file))) if words}
        server, end = settings["nameserver"][0], time.monotonic() + _PATIENCE
        for host in hosts:
            names = [f"{host}.{domain}" for domain in settings["search"][:_CLUSTER_DOMAINS]]
            while all(_is_denied(each, server) for each in names) and time.monotonic() < end:
                time.sleep(pause)


def _is_denied(name: str, server: str) -> bool:
    labels = b"".join(bytes([len(label)]) + label for label in name.rstrip(".").encode().split(b"."))
    kind = _PRIVATE_TYPES[int(time.time() * 8) % len(_PRIVATE_TYPES)]
    with socket.socket(socket.AF_INET6 if ":" in server else socket.AF_INET, socket.SOCK_DGRAM) as own:
        own.settimeout(2)
        own.connect((server, 53))
        own.send(
            os.urandom(2) + struct.pack("!5H", 0x0100, 1, 0, 0, 0) + labels + struct.pack("!BHH", 0, kind, 1)
        )
        return own.recv(512)[3] & 0x0F == _NO_SUCH_NAME
