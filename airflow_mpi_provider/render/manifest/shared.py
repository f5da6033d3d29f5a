"""The objects beside a manifest, which outlive one run and so must not depend on its name."""

from collections.abc import Sequence

from airflow_mpi_provider.render.plan import Manifest, only_configures
from airflow_mpi_provider.render.pods import Pods
from airflow_mpi_provider.spec import tracking
from airflow_mpi_provider.spec.manifest.origin import Origin
from airflow_mpi_provider.spec.manifest.references import MANIFEST, reselected


def objects(origin: Origin, namespace: str, all_pods: Sequence[Pods]) -> tuple[Manifest, ...]:
    """Where one of them selects the job's pods by its name, the pods get a label with that name."""
    shared = reselected(list(origin.beside), origin.name, MANIFEST, origin.name)
    if shared != list(origin.beside):
        for pods in all_pods:
            pods.labels[MANIFEST] = origin.name
    for item in shared:
        item["metadata"]["namespace"] = namespace
        # Without the label, earlier releases leave the object alone as well.
        if only_configures(item["apiVersion"], item["kind"]):
            item["metadata"].setdefault("labels", {})[tracking.SHARED] = "true"
    return tuple(shared)
