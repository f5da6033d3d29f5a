"""Multiplying objects inside the API server's own etcd.

Creating 10,000 jobs with their pods and statuses through the API would take longer than all the measuring.
"""

import asyncio
import re
import secrets
from base64 import b64decode, b64encode
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import aiohttp

from airflow_mpi_provider.kubernetes.client.errors import ignore_not_found
from airflow_mpi_provider.kubernetes.client.resources import JOBS, PODS, Resource
from benchmarks.testbed import Testbed

TOKEN_LENGTH = 10
"""Tokens are all of one length, so that swapping them leaves the stored protobuf valid."""
_UID = re.compile(rb"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_PUTS_AT_ONCE = 50


def new_token() -> str:
    return secrets.token_hex(TOKEN_LENGTH // 2)


def copied_uid(uid: str, token: str) -> str:
    return uid[:-TOKEN_LENGTH] + token


@dataclass(frozen=True)
class Originals:
    """Objects as etcd holds them, whose names and UIDs have one token in them."""

    session: aiohttp.ClientSession
    token: str
    stored: list[tuple[bytes, bytes]]

    async def copy(self, tokens: Iterable[str]) -> None:
        """Store the objects under each of these tokens, in place of any that are there."""
        old = self.token.encode()
        puts = (
            {"key": _text(key.replace(old, new)), "value": _text(value.replace(old, new))}
            for new in map(str.encode, tokens)
            for key, value in self.stored
        )
        while batch := [{"request_put": put} for put in islice(puts, _PUTS_AT_ONCE)]:
            await _etcd(self.session, "txn", {"success": batch})


def token_of(name: str) -> str:
    return name.split("-")[1]


@asynccontextmanager
async def originals(
    testbed: Testbed, resource: Resource, namespace: str, prefix: str
) -> AsyncIterator[Originals]:
    """The objects whose names start with this prefix, of the form ``<stem>-<token>…``."""
    start, token = f"/registry/{resource.plural}/{namespace}/{prefix}".encode(), token_of(prefix)

    def marked(uid: re.Match[bytes]) -> bytes:
        return copied_uid(uid[0].decode(), token).encode()

    async with aiohttp.ClientSession(testbed.etcd_url, raise_for_status=True) as session:
        found = await _etcd(session, "range", {"key": _text(start), "range_end": _text(start + b"\xff")})
        stored = [
            (b64decode(kv["key"]), _UID.sub(marked, b64decode(kv["value"]))) for kv in found.get("kvs", ())
        ]
        yield Originals(session, token, stored)


async def multiply(testbed: Testbed, namespace: str, stem: str, token: str, count: int) -> list[str]:
    """Copy the Jobs and pods whose names start with ``<stem>-<token>``. Return each copy's own token."""
    tokens = [new_token() for _ in range(count)]
    for resource in (JOBS, PODS):
        async with originals(testbed, resource, namespace, f"{stem}-{token}") as found:
            if found.stored and tokens:
                await found.copy(tokens)
                last = found.stored[-1][0].decode().rpartition("/")[2].replace(token, tokens[-1])
                await _await_cache(testbed, resource.path(namespace, last))
    return tokens


async def _etcd(session: aiohttp.ClientSession, verb: str, body: object) -> Any:
    async with session.post(f"/v3/kv/{verb}", json=body) as response:
        return await response.json()


async def _await_cache(testbed: Testbed, path: str) -> None:
    async with asyncio.timeout(300):
        while True:
            with ignore_not_found():
                await testbed.admin.request("GET", path, "find a copy", params={"resourceVersion": "0"})
                return
            await asyncio.sleep(0.1)


def _text(data: bytes) -> str:
    return b64encode(data).decode()
