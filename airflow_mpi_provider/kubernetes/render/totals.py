"""How much of each resource all of a job's pods ask for together."""

from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal

from airflow_mpi_provider.job.spec.quantities import amount
from airflow_mpi_provider.kubernetes.render.pods import Pods


def requests(all_pods: Sequence[Pods], without_workers: int = 0) -> dict[str, Decimal]:
    """Kubernetes takes a limit for the request, where there is none."""
    return _total(all_pods, ("limits", "requests"), without_workers)


def quota_needs(all_pods: Sequence[Pods], optional_workers: int) -> dict[str, float]:
    """The least that the job takes of a ResourceQuota, by the names that a quota gives to resources."""
    pod_count = sum(pods.group.replicas for pods in all_pods) - optional_workers
    needs = dict.fromkeys(("pods", "count/pods"), float(pod_count))
    for name, total in requests(all_pods, optional_workers).items():
        needs |= dict.fromkeys((name, f"requests.{name}"), float(total))
    for name, total in _total(all_pods, ("limits",), optional_workers).items():
        needs[f"limits.{name}"] = float(total)
    return needs


def _total(all_pods: Sequence[Pods], sides: Sequence[str], without_workers: int) -> dict[str, Decimal]:
    """:param sides: the keys of a container's ``resources``. A later one takes precedence."""
    totals: defaultdict[str, Decimal] = defaultdict(Decimal)
    for pods in all_pods:
        count = pods.group.replicas - (without_workers if pods is all_pods[-1] else 0)
        for container in pods.spec["containers"]:
            resources = container.get("resources", {})
            asked = {name: each for side in sides for name, each in resources.get(side, {}).items()}
            for name, quantity in asked.items():
                totals[name] += count * amount(str(quantity))
    return totals
