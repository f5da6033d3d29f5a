"""Keeping the runs of a PyTorchJob manifest apart in their rendezvous."""

from collections.abc import Sequence

from airflow_mpi_provider.frameworks.rendezvous import is_own_pod, outlives_run
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods

_RUN_ID = "PET_RDZV_ID"


def policy_for_run(
    context: RenderContext, all_pods: Sequence[Pods], slots_per_worker: int | None
) -> Manifest | None:
    """The manifest's ``elasticPolicy``, with this run's names and what parameters change."""
    manifest = context.spec.manifest
    if manifest is None or "elasticPolicy" not in manifest.spec:
        return None
    policy = dict(manifest.spec["elasticPolicy"])
    if is_own_pod(manifest, policy.get("rdzvHost", "")):
        policy["rdzvHost"] = context.name + policy["rdzvHost"].removeprefix(manifest.name)
    has_own_id = any(each["name"] == _RUN_ID for pods in all_pods for each in pods.main.get("env", ()))
    if outlives_run(manifest) and not has_own_id:
        policy.setdefault("rdzvId", context.name)
    if slots_per_worker:
        policy.pop("nProcPerNode", None)  # It would take precedence over the parameter.
    return policy


def set_run_id(context: RenderContext, all_pods: Sequence[Pods]) -> None:
    """Do for a rendezvous on torchrun's command line what `policy_for_run` does for an ``elasticPolicy``."""
    manifest = context.spec.manifest
    if manifest and "elasticPolicy" not in manifest.spec and outlives_run(manifest):
        for pods in all_pods:
            pods.default_env({_RUN_ID: context.name})
