"""The user's options for a group as a pod template. Nothing here depends on the kind or the back end."""

import math
from copy import deepcopy
from typing import NamedTuple

from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.quantities import GPU
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.kubernetes.render import spot, storage
from airflow_mpi_provider.kubernetes.render.context import RenderContext, without_kueue_labels
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods, merged

_ISTIO = "sidecar.istio.io/inject"
_DO_NOT_EVICT = {
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}
"""Pods for spot nodes get neither.

Karpenter never evicts a pod with the first, so a spot warning would not become a SIGTERM. GKE Autopilot adds
no spot node for a pod with the second.
"""
_TOPOLOGY_GPU = "aliyun.com/gpu"


class MainContainer(NamedTuple):
    name: str
    any_name: bool
    """The user may call it something else."""


def add_defaults(context: RenderContext, pods: Pods) -> None:
    """What pods need in which our scripts run."""
    attempt = context.attempt
    if _ISTIO not in pods.labels | pods.annotations:
        pods.labels[_ISTIO] = pods.annotations[_ISTIO] = "false"
    if not spot.names_spot_nodes(pods.spec):
        for key, value in _DO_NOT_EVICT.items():
            pods.annotations.setdefault(key, value)
    if not any(pods.main.get("resources", {}).values()):
        pods.main.update(context.small_requests)
    if "serviceAccountName" not in pods.spec and "serviceAccount" not in pods.spec:
        pods.spec.setdefault("automountServiceAccountToken", False)
    pods.spec["restartPolicy"] = "OnFailure" if pods.group.restarts else "Never"
    _keep_cluster_dns(pods)
    pods.default_env(attempt.context)
    pods.set_env({"AIRFLOW_MPI_JOB_ID": attempt.job_id, "AIRFLOW_MPI_RESTART": str(attempt.restarts)})
    pods.set_env({"AIRFLOW_MPI_TRAINING_ID": context.training_id})
    storage.attach_ours(context, pods)


def pod_template(context: RenderContext, group: Group, main: MainContainer) -> Pods:
    """``pod.template`` with what tracking needs and what the parameters say, and no default of ours."""
    template = deepcopy(group.pod.template or {})
    own = template.get("metadata", {})
    template["metadata"] = own | {
        "labels": without_kueue_labels(own.get("labels", {}) | group.labels)
        | context.labels
        | context.attempt.readable_labels()
        | {tracking.ROLE: group.role},
        "annotations": own.get("annotations", {}) | group.annotations,
    }
    template.setdefault("spec", {})
    pods = Pods(group, template)
    pods.spec["containers"] = _main_first(pods, main)
    pods.annotations[tracking.MAIN_CONTAINER] = pods.main["name"]
    _pod_fields(pods)
    _container_fields(context, pods)
    _devices(context, pods)
    storage.attach_given(context, pods)
    return pods


def _main_first(pods: Pods, wanted: MainContainer) -> list[Manifest]:
    """The template's containers are sidecars, except one that is named as the main one or has the image."""
    containers: list[Manifest] = pods.spec.get("containers", [])
    names = (pods.annotations.get(tracking.MAIN_CONTAINER, "main"), wanted.name, "main", None)
    candidates = [each for name in names for each in containers if each.get("name") == name]
    if pods.group.image is None:
        candidates = [each for each in (*candidates, *containers) if each.get("image")]
    main = candidates[0] if candidates else {}
    name = (wanted.any_name and main.get("name")) or wanted.name
    return [{"name": name} | main | {"name": name}, *(each for each in containers if each is not main)]


def _given(**fields: object) -> Manifest:
    return {key: deepcopy(value) for key, value in fields.items() if value is not None}


def _pod_fields(pods: Pods) -> None:
    pod = pods.group.pod
    spec = pods.spec
    grace = pod.termination_grace_period
    spec |= _given(
        nodeName=pod.node_name,
        priorityClassName=pod.priority_class_name,
        serviceAccountName=pod.service_account_name,
        terminationGracePeriodSeconds=None if grace is None else math.ceil(grace),
        hostNetwork=pod.gpu_topology or pod.host_network,
    )
    mappings = _given(
        nodeSelector=pod.node_selector, affinity=pod.affinity, securityContext=pod.security_context
    )
    for key, mapping in mappings.items():
        spec[key] = spec.get(key, {}) | mapping
    if pod.tolerations:
        spec["tolerations"] = [*spec.get("tolerations", ()), *deepcopy(pod.tolerations)]
    if pod.image_pull_secrets:
        secrets = [{"name": name} for name in pod.image_pull_secrets]
        spec["imagePullSecrets"] = merged(spec.get("imagePullSecrets"), secrets)
    if pod.gpu_topology or pod.host_network:
        _keep_cluster_dns(pods)


def _keep_cluster_dns(pods: Pods) -> None:
    if pods.spec.get("hostNetwork") and pods.spec.get("dnsPolicy", "ClusterFirst") == "ClusterFirst":
        pods.spec["dnsPolicy"] = "ClusterFirstWithHostNet"


def _container_fields(context: RenderContext, pods: Pods) -> None:
    group = pods.group
    main = pods.main
    main |= _given(
        image=group.image, workingDir=context.spec.working_dir, imagePullPolicy=group.pod.image_pull_policy
    )
    if security := group.pod.container_security_context:
        main["securityContext"] = main.get("securityContext", {}) | deepcopy(security)
    if group.pod.env_from:
        main["envFrom"] = [*main.get("envFrom", ()), *deepcopy(group.pod.env_from)]
    if amounts := group.resources.limits | group.resources.requests:
        resources = main.setdefault("resources", {})
        for side, given in (("requests", group.resources.requests), ("limits", group.resources.limits)):
            # A request from the template could exceed the limit that is given here.
            kept = {name: amount for name, amount in resources.pop(side, {}).items() if name not in amounts}
            if kept or given:
                resources[side] = kept | given
    if group.env_vars:
        pods.set_env(
            {
                name: context.secrets.of_airflow(each.in_airflow)
                if each.in_airflow
                else each.source or each.value or ""
                for name, each in group.env_vars.items()
            }
        )


def _devices(context: RenderContext, pods: Pods) -> None:
    group = pods.group
    main = pods.main
    # A device would be wasted on a launcher that only starts ranks.
    if group.role == "launcher" and not group.slots:
        return
    if group.pod.rdma:
        for side in ("requests", "limits"):
            main.setdefault("resources", {}).setdefault(side, {})
        count = main["resources"]["limits"].setdefault(group.pod.rdma, "1")
        main["resources"]["requests"][group.pod.rdma] = count
        added = main.setdefault("securityContext", {}).setdefault("capabilities", {}).setdefault("add", [])
        if "IPC_LOCK" not in added:
            added.append("IPC_LOCK")
    if group.pod.gpu_topology:
        for side in ("requests", "limits"):
            if GPU in (amounts := main.get("resources", {}).get(side, {})):
                amounts[_TOPOLOGY_GPU] = amounts.pop(GPU)
        peers = sum(
            each.replicas
            for each in context.groups
            if each.role == group.role or (each.slots and each.pod.gpu_topology)
        )
        pods.labels.update({"gpu-topology": context.name, "gpu-topology-replica": str(peers)})
