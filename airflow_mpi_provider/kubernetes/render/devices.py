"""What a pod's spec shows of the devices and cores that its main container gets."""

import re

from airflow_mpi_provider.job.spec.quantities import amount, is_device
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods

_NOT_FOR_COMPUTING = re.compile(r"(?i)rdma|roce|sriov|infiniband|mlnx|hostdev|/(efa|fuse|hca|ib)")
_NO_VISIBLE_DEVICES = ("", "void", "none", "-1")


def extended_resources(pods: Pods) -> dict[str, int]:
    """How many the main container asks for of each resource that is not built into Kubernetes."""
    limits = pods.main.get("resources", {}).get("limits", {})
    counts = {name: int(amount(str(quantity))) for name, quantity in limits.items() if "/" in name}
    return {name: count for name, count in counts.items() if count}


def accelerators(pods: Pods) -> int | None:
    """Their number, or None if the pod may have some that its spec does not count."""
    resources = extended_resources(pods)
    if counted := sum(count for name, count in resources.items() if is_device(name) or name.endswith("/tpu")):
        return counted
    return None if asks_for_devices(pods) or _may_see_the_nodes_devices(pods) else 0


def asks_for_devices(pods: Pods) -> bool:
    """Whether the spec asks for what may be an accelerator: by a limit, a claim or a variable."""
    resources = [name for name in extended_resources(pods) if not _NOT_FOR_COMPUTING.search(name)]
    selections = [
        variable
        for variable in pods.main.get("env", ())
        if variable.get("name", "").endswith("_VISIBLE_DEVICES")
        and ("valueFrom" in variable or variable.get("value", "") not in _NO_VISIBLE_DEVICES)
    ]
    return bool(resources or selections or pods.main.get("resources", {}).get("claims"))


def _may_see_the_nodes_devices(pods: Pods) -> bool:
    return bool(pods.spec.get("runtimeClassName") or pods.main.get("securityContext", {}).get("privileged"))


def cores(pods: Pods) -> int | None:
    """The whole cores within the CPU limit, and at least one. None if there is no limit."""
    for holder in (pods.main, pods.spec):
        if limit := holder.get("resources", {}).get("limits", {}).get("cpu"):
            return max(1, int(amount(str(limit))))
    return None


def gpus_of(container: Manifest) -> int:
    limits = container.get("resources", {}).get("limits", {})
    return sum(int(count) for name, count in limits.items() if name.endswith("/gpu") and str(count).isdigit())
