"""Which controllers a cluster serves, which one gets a job, and the checks that come before creating it."""

from collections.abc import Iterable
from dataclasses import replace

from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.job.backend_values import Log
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.kubernetes.backend import admission
from airflow_mpi_provider.kubernetes.client.client import Client
from airflow_mpi_provider.kubernetes.client.discovery import Discovery, Permission
from airflow_mpi_provider.kubernetes.client.resources import EVENTS, JOBS, POD_LOGS, PODS, Resource
from airflow_mpi_provider.kubernetes.controllers import NATIVE, api_kinds, candidates, custom_controllers
from airflow_mpi_provider.kubernetes.controllers.base import Controller, CustomController
from airflow_mpi_provider.kubernetes.render.plan import Plan
from airflow_mpi_provider.kubernetes.render.scheduling import QUEUE, queue_labels
from airflow_mpi_provider.kubernetes.renderer import Target, choose_target, kinds_of


def root_resource(controller: Controller) -> Resource:
    return Resource(controller.api_version, controller.plural)


class JobDiscovery(Discovery):
    async def served_versions(self, controller: CustomController) -> list[str]:
        """The API versions in which the cluster has this controller's kind, whether or not we know them."""
        versions = await self.versions(root_resource(controller).group)
        return [version for version in versions if controller.kind in await self.plurals(version)]

    async def best(self, controllers: Iterable[CustomController]) -> CustomController | None:
        """The first of these whose resource the cluster serves."""
        for controller in controllers:
            if controller.api_version in await self.served_versions(controller):
                return controller
        return None

    async def served(self) -> list[CustomController]:
        """The best one for each kind that the cluster serves."""
        of_kinds = ([each for each in custom_controllers() if each.kind == kind] for kind in api_kinds())
        return [best for of_kind in of_kinds if (best := await self.best(of_kind))]

    async def controllers(self, namespace: str | None) -> list[Controller]:
        """All that can have a job, as far as we may look."""
        custom = await self.served()
        barred = await self.missing([("list", root_resource(each)) for each in custom], namespace)
        return [NATIVE, *(each for each in custom if ("list", root_resource(each)) not in barred)]


async def select_target(
    client: Client, discovery: JobDiscovery, spec: JobSpec, namespace: str, info: Log
) -> Target:
    server_version = await admission.server_version(client)
    if reason := admission.too_old(server_version):
        raise ClusterError(reason)
    served = None if spec.backend == "native" else await discovery.best(candidates(spec))
    if served is None and spec.backend == "kubeflow":
        versions = " or ".join(each.version for each in candidates(spec))
        kinds = [
            f"{each.kind} {v}" for each in custom_controllers() for v in await discovery.served_versions(each)
        ]
        raise ClusterError(
            f"The cluster does not serve {kinds_of(spec)} {versions}; it serves "
            f"{', '.join(dict.fromkeys(kinds)) or 'none of the Kubeflow job kinds'}. "
            'Install its controller, or use backend="native".'
        )
    target, why = choose_target(spec, namespace, served)
    how = f"{served.kind} {served.api_version}" if served and target.version else "plain Kubernetes Jobs"
    info(f"Back end: {target.backend} ({how}), {why}")
    queue = await admission.default_queue(client, discovery, namespace)
    if queue and not queue_labels(spec):
        info(f"Kueue puts this namespace's jobs into the queue {queue}.")
    minimum = await admission.container_minimum(client, discovery, namespace)
    has_success_policy = admission.has_success_policy(server_version)
    return replace(
        target, default_queue=queue, container_minimum=minimum, has_success_policy=has_success_policy
    )


async def check(discovery: JobDiscovery, plan: Plan, source: str) -> None:
    """Refuse a job that we could start here but not see through."""
    metadata = plan.root["metadata"]
    queue = plan.record.pod_group or metadata["labels"].get(QUEUE)
    if queue and not await discovery.versions(admission.KUEUE):
        raise ClusterError(
            f"The job asks for queue {queue}, but the cluster has no Kueue to "
            "admit it. Install Kueue, or drop the queue."
        )
    root, *children = [await discovery.resource_of(manifest) for manifest in plan.manifests]
    wanted = needed_permissions(root, children)
    wanted += [
        ("patch", await discovery.resource_of(manifest))
        for manifest in plan.shared
        if manifest not in plan.kept
    ]
    if missing := await discovery.missing(wanted, metadata["namespace"]):
        raise ClusterError(
            f"Not allowed to {describe_permissions(missing)} in namespace {metadata['namespace']}. "
            f"Grant that to the user of {source}."
        )


def needed_permissions(root: Resource, children: Iterable[Resource]) -> list[Permission]:
    """For a job with that root object, from creation to clean-up. deploy/ grants these."""
    table = [
        (root, "create get list watch patch delete"),
        # Looking for a native attempt of the same job, and stopping a launcher that a controller made.
        (JOBS, "get list patch"),
        (PODS, "list watch delete"),
        (POD_LOGS, "get"),
        (EVENTS, "list watch"),
        *((child, "create get") for child in children),
    ]
    return list(dict.fromkeys((verb, resource) for resource, verbs in table for verb in verbs.split()))


def describe_permissions(permissions: Iterable[Permission]) -> str:
    verbs: dict[Resource, list[str]] = {}
    for verb, resource in permissions:
        verbs.setdefault(resource, []).append(verb)
    return "; ".join(f"{', '.join(names)} {resource}" for resource, names in verbs.items())
