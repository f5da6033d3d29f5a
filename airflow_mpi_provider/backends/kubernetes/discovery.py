"""Which kinds of job a cluster serves."""

from airflow_mpi_provider.kube.discovery import Discovery
from airflow_mpi_provider.kube.resources import JOBS, Resource
from airflow_mpi_provider.spec.kinds import KINDS, KUBEFLOW_GROUP, Kind


class JobDiscovery(Discovery):
    async def served(self) -> list[tuple[Kind, Resource]]:
        """Kubeflow's kinds of job that this cluster has, in any version."""
        found = []
        for api_version in await self.versions(KUBEFLOW_GROUP):
            plurals = await self.plurals(api_version)
            found += [(k, Resource(api_version, k.plural)) for k in KINDS.values() if k.api_kind in plurals]
        return found

    async def best(self, kind: Kind) -> Resource | None:
        """The best version of this kind that we can render and the cluster serves."""
        served = {resource for _, resource in await self.served()}
        wanted = (Resource(f"{KUBEFLOW_GROUP}/{version}", kind.plural) for version in kind.versions)
        return next((resource for resource in wanted if resource in served), None)

    async def job_resources(self, namespace: str | None) -> list[Resource]:
        """Everywhere that a job can be, as far as we may look."""
        kubeflow = [resource for kind in KINDS.values() if (resource := await self.best(kind))]
        barred = await self.missing([("list", resource) for resource in kubeflow], namespace)
        return [JOBS, *(resource for resource in kubeflow if ("list", resource) not in barred)]
