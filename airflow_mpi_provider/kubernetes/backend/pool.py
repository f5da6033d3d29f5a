"""One client and one set of watches per event loop and cluster configuration."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from airflow_mpi_provider.kubernetes.backend.observation import Watches
from airflow_mpi_provider.kubernetes.backend.positions import Positions
from airflow_mpi_provider.kubernetes.client.client import Client
from airflow_mpi_provider.kubernetes.client.credentials import ClusterConfig


@dataclass
class Shared:
    client: Client
    watches: Watches = field(default_factory=dict)
    positions: Positions = field(default_factory=Positions)
    users: int = 0


_POOL: dict[tuple[asyncio.AbstractEventLoop, ClusterConfig], Shared] = {}


@contextlib.asynccontextmanager
async def shared_client(config: ClusterConfig) -> AsyncIterator[Shared]:
    key = (asyncio.get_running_loop(), config)
    if key not in _POOL:
        _POOL[key] = Shared(Client(config))
    shared = _POOL[key]
    shared.users += 1
    try:
        yield shared
    finally:
        shared.users -= 1
        if not shared.users:
            del _POOL[key]
            shared.positions.close()
            await shared.client.close()
