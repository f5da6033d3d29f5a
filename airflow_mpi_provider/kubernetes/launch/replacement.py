"""Which of a job's pods get successors while its other pods stay."""

from collections.abc import Sequence
from dataclasses import dataclass

from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.job.launch_plan import LaunchPlan
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.pods import INDEXES, Pods
from airflow_mpi_provider.kubernetes.transports.base import Network

_MAX_HOST_NAME = 63


@dataclass(frozen=True)
class Replacement:
    replaces_workers: bool = False
    renumbers_workers: bool = False
    """A worker's successor may have a new index, for which its Job does not back off."""
    replaces_lead: bool = False


def replacement(
    context: RenderContext, all_pods: Sequence[Pods], plan: LaunchPlan, network: Network
) -> Replacement:
    spec = context.spec
    conditions = (
        network.replaces_workers,
        plan.lead_speaks_for_all and not (spec.manifest or spec.elastic),
        spec.budget(context.attempt).may_allow_a_restart,
        context.pod_counts.total() > 1,
        # A lead that is tried again must find its workers as it left them.
        not spec.backoff_limit,
    )
    if not (all(conditions) or spec.optional_workers):
        return Replacement()
    has_spare_indexes = all(_has_spare_indexes(context, pods) for pods in all_pods)
    # A manifest's pods keep their names.
    renumbers = context.has_success_policy and has_spare_indexes and not spec.manifest
    if spec.optional_workers and plan.mpirun and not renumbers:
        raise InvalidJobError(
            "min_workers needs Kubernetes 1.31 or later for an MPI job, and at most "
            f"{INDEXES // 2:,} workers. Drop min_workers."
        )
    # An Indexed Job would replace the host name, and would make pod after pod that its one node refuses.
    is_lead_fixed = "hostname" in all_pods[0].spec or "nodeName" in all_pods[0].spec
    return Replacement(True, renumbers, renumbers and not is_lead_fixed)


def _has_spare_indexes(context: RenderContext, pods: Pods) -> bool:
    last_host_name = f"{context.name}-{pods.group.name}-{INDEXES - 1}"
    return len(last_host_name) <= _MAX_HOST_NAME and 2 * pods.group.replicas <= INDEXES
