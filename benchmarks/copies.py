"""Multiplying objects inside the API server's own etcd.

Creating 10,000 jobs with their pods and statuses through the API would take longer than all the measuring.
"""

import asyncio
import re
import secrets
from base64 import b64decode, b64encode
from itertools import islice
from typing import Any

import aiohttp

from airflow_mpi_provider.backends.kubernetes.client import absent_is_fine
from airflow_mpi_provider.backends.kubernetes.resources import JOBS, PODS
from benchmarks.stage import Stage

TOKEN_LENGTH = 10
"""Tokens are all of one length, so that swapping them leaves the stored protobuf valid."""
_UID = re.compile(rb"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_PUTS_AT_ONCE = 50


def new_token() -> str:
    return secrets.token_hex(TOKEN_LENGTH // 2)


def copied_uid(uid: str, token: str) -> str:
    return uid[:-TOKEN_LENGTH] + token


async def multiply(stage: Stage, namespace: str, stem: str, token: str, count: int) -> list[str]:
    """Copy the Jobs and pods whose names start with ``<stem>-<token>``. Return each copy's own token."""
    tokens = [new_token() for _ in range(count)]
    async with aiohttp.ClientSession(stage.etcd_url, raise_for_status=True) as session:

        async def etcd(verb: str, body: object) -> Any:
            async with session.post(f"/v3/kv/{verb}", json=body) as response:
                return await response.json()

        for resource in (JOBS, PODS):
            prefix = f"/registry/{resource.plural}/{namespace}/{stem}-{token}".encode()
            found = await etcd("range", {"key": _text(prefix), "range_end": _text(prefix + b"\xff")})
            originals = [(b64decode(each["key"]), b64decode(each["value"])) for each in found.get("kvs", ())]
            if not originals or not tokens:
                continue
            # UIDs end in the token from here on, so that one replacement makes a copy.
            old = token.encode()
            marked = [
                (key, _UID.sub(lambda uid, old=old: uid[0][: -len(old)] + old, v)) for key, v in originals
            ]
            puts = (
                {"key": _text(key.replace(old, new)), "value": _text(value.replace(old, new))}
                for new in map(str.encode, tokens)
                for key, value in marked
            )
            while batch := [{"request_put": put} for put in islice(puts, _PUTS_AT_ONCE)]:
                await etcd("txn", {"success": batch})
            last = marked[-1][0].decode().rpartition("/")[2].replace(token, tokens[-1])
            await _await_cache(stage, resource.path(namespace, last))
    return tokens


async def _await_cache(stage: Stage, path: str) -> None:
    async with asyncio.timeout(300):
        while True:
            with absent_is_fine():
                await stage.admin.request("GET", path, "find a copy", params={"resourceVersion": "0"})
                return
            await asyncio.sleep(0.1)


def _text(data: bytes) -> str:
    return b64encode(data).decode()
