"""Opens a back end for a task or a trigger, which know only the `Backend` and `Cluster` protocols."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

from airflow_mpi_provider.kubernetes.backend.backend import KubernetesBackend, connected
from airflow_mpi_provider.kubernetes.client.credentials import ClusterConfig
from airflow_mpi_provider.runner.backend import Backend, Cluster

T = TypeVar("T")


async def with_cluster(
    config: ClusterConfig, work: Callable[[Cluster], Awaitable[T]], *, retry_outages: bool = False
) -> T:
    """Do the work in a process that has a single job.

    :param retry_outages: wait out an outage from the first request on, since a job is known to exist.
    """
    return await connected(config, work, retry_outages=retry_outages)


async def with_local_backend(work: Callable[[Backend], Awaitable[T]]) -> T:
    # Most tasks run in a cluster, and need not import this.
    from airflow_mpi_provider.local.backend import LocalBackend

    async with LocalBackend.open() as backend:
        return await work(backend)


def shared_cluster(config: ClusterConfig) -> AbstractAsyncContextManager[Cluster]:
    """The cluster of a job that exists, in a process whose many jobs share their watches."""
    return KubernetesBackend.open(config, single_job=False, retry_outages=True)
