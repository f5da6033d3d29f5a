"""Kubeflow's controller or plain Jobs: the choice, and the checks that come before creating anything."""

from airflow_mpi_provider.backends.base import Say
from airflow_mpi_provider.backends.kubernetes import permissions
from airflow_mpi_provider.backends.kubernetes.decode import QUEUE_LABEL
from airflow_mpi_provider.backends.kubernetes.discovery import JobDiscovery
from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.render.job import inexpressible
from airflow_mpi_provider.render.plan import Plan, Target
from airflow_mpi_provider.spec.jobs import JobSpec
from airflow_mpi_provider.spec.kinds import KINDS


async def choose(discovery: JobDiscovery, spec: JobSpec, namespace: str, say: Say) -> Target:
    native = Target("native", namespace)
    if spec.backend == "native":
        say("Back end: native (plain Kubernetes Jobs), as asked.")
        return native
    kind = KINDS[spec.kind]
    resource = await discovery.best(kind)
    if resource is None and spec.backend == "kubeflow":
        served = ", ".join(f"{k.api_kind} {r.api_version}" for k, r in await discovery.served())
        raise ClusterError(
            f"The cluster does not serve {kind.api_kind} {' or '.join(kind.versions)}; it serves "
            f'{served or "none of the Kubeflow job kinds"}. Install its controller, or use backend="native".'
        )
    if resource is None:
        say(f"Back end: native (plain Kubernetes Jobs), since the cluster does not serve {kind.api_kind}.")
        return native
    kubeflow = Target("kubeflow", namespace, resource.api_version.partition("/")[2])
    if spec.backend != "kubeflow" and (obstacle := inexpressible(spec, kubeflow)):
        say(
            f"Back end: native (plain Kubernetes Jobs), since {kind.api_kind} cannot express this: {obstacle}"
        )
        return native
    why = "as asked" if spec.backend == "kubeflow" else "since the cluster serves it"
    say(f"Back end: kubeflow ({kind.api_kind} {resource.api_version}), {why}.")
    return kubeflow


async def check(discovery: JobDiscovery, plan: Plan, source: str) -> None:
    """Refuse a job that we could start here but not see through."""
    metadata = plan.root["metadata"]
    if QUEUE_LABEL in metadata["labels"] and not await discovery.versions("kueue.x-k8s.io"):
        raise ClusterError(
            f"The job asks for queue {metadata['labels'][QUEUE_LABEL]}, but the cluster has no Kueue to "
            "admit it. Install Kueue, or drop the queue."
        )
    root, *children = [await discovery.resource_of(manifest) for manifest in plan.manifests]
    wanted = permissions.needed(root, children)
    wanted += [
        ("patch", await discovery.resource_of(manifest))
        for manifest in plan.shared
        if manifest not in plan.kept
    ]
    if missing := await discovery.missing(wanted, metadata["namespace"]):
        raise ClusterError(
            f"Not allowed to {permissions.spelled(missing)} in namespace {metadata['namespace']}. "
            f"Grant that to the user of {source}."
        )
