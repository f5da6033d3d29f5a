"""What a measurement runs on: a real API server, namespaces in it, and a counting proxy before each."""

import asyncio
import secrets
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from airflow_mpi_provider.kubernetes.client.client import Client
from airflow_mpi_provider.kubernetes.client.credentials import ClusterConfig
from airflow_mpi_provider.kubernetes.client.resources import Resource
from sandbox.apiserver import bare_api_server
from sandbox.proxy import Proxy

NAMESPACES = Resource("v1", "namespaces")
_WRITERS = 8
_BEGAN = time.monotonic()

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Settings:
    folder: Path
    scale: float = 1
    """Multiplies every size and every period of observation."""
    profiles: Path | None = None
    """Where our triggerers leave their profiles, which slows them."""

    def size(self, full: int) -> int:
        return max(1, round(full * self.scale))

    def period(self, full: float, at_least: float) -> float:
        return max(at_least, full * self.scale)

    def new_folder(self, stem: str) -> Path:
        folder = self.folder / f"{stem}-{secrets.token_hex(3)}"
        folder.mkdir()
        return folder


@dataclass(frozen=True)
class Testbed:
    settings: Settings
    kubeconfig: Path
    admin: Client
    """Goes straight to the server, so the benchmark's own requests are never counted."""
    etcd_url: str | None = None

    async def namespace(self, stem: str) -> str:
        name = f"{stem}-{secrets.token_hex(3)}"
        await self.admin.create(NAMESPACES, {"metadata": {"name": name}})
        return name

    def proxy(self) -> Proxy:
        return Proxy(self.kubeconfig, self.settings.new_folder("proxy"))


@asynccontextmanager
async def existing_testbed(
    settings: Settings, kubeconfig: Path, etcd_url: str | None = None
) -> AsyncIterator[Testbed]:
    admin = Client(ClusterConfig(kube_config_path=str(kubeconfig)))
    try:
        yield Testbed(settings, kubeconfig, admin, etcd_url)
    finally:
        await admin.close()


@asynccontextmanager
async def bare_testbed(settings: Settings) -> AsyncIterator[Testbed]:
    with bare_api_server(settings.new_folder("api-server")) as server:
        async with existing_testbed(settings, server.kubeconfig, server.etcd_url) as testbed:
            yield testbed


async def for_each(items: Iterable[T], act: Callable[[T], Awaitable[R]]) -> list[R]:
    """Act on a few items at a time, and return the results in the items' order."""
    numbered, results = enumerate(items), dict[int, R]()

    async def work() -> None:
        for number, item in numbered:
            results[number] = await act(item)

    await asyncio.gather(*(work() for _ in range(_WRITERS)))
    return [results[number] for number in sorted(results)]


@asynccontextmanager
async def in_background(work: Coroutine[None, None, None]) -> AsyncIterator[None]:
    """Do the work while the block runs, and cancel it afterwards."""
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


def note(text: str) -> None:
    """Say what is going on, beside the table."""
    print(f"[{time.monotonic() - _BEGAN:4.0f} s] {text}", file=sys.stderr, flush=True)
