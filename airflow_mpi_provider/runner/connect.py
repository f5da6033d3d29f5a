"""Opens a back end for a task or a trigger, which know only the `Backend` and `Cluster` protocols."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import TypeVar

from airflow_mpi_provider.job.spec.alternatives import Alternative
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


class Backends(AsyncExitStack):
    """The back ends of one task's alternatives. Each is opened on first use, and stays open."""

    def __init__(self, configs: Mapping[str | None, ClusterConfig]) -> None:
        """:param configs: by the alternatives' ``kubernetes_conn_id``."""
        super().__init__()
        self._configs = configs
        self._clusters: dict[tuple[ClusterConfig, bool], Cluster] = {}

    async def of(self, alternative: Alternative, *, retry_outages: bool = False) -> Backend:
        if not alternative.spec.is_local:
            return await self.cluster(alternative, retry_outages=retry_outages)
        # Most tasks run in a cluster, and need not import this.
        from airflow_mpi_provider.local.backend import LocalBackend

        return await self.enter_async_context(LocalBackend.open())

    async def cluster(self, alternative: Alternative, *, retry_outages: bool = False) -> Cluster:
        """:param retry_outages: as for `with_cluster`."""
        config = self._configs[alternative.kubernetes_conn_id]
        if (config, retry_outages) not in self._clusters:
            opening = KubernetesBackend.open(config, retry_outages=retry_outages)
            self._clusters[config, retry_outages] = await self.enter_async_context(opening)
        return self._clusters[config, retry_outages]


def shared_cluster(config: ClusterConfig) -> AbstractAsyncContextManager[Cluster]:
    """The cluster of a job that exists, in a process whose many jobs share their watches."""
    return KubernetesBackend.open(config, single_job=False, retry_outages=True)
