"""What an MXJob's controller gives its pods beyond the launch plan, for a job that runs without it."""

import json
from collections.abc import Sequence

from airflow_mpi_provider.frameworks.mxnet import PORT
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import COMPLETION_INDEX, Pods, env_entries

_MAX_PODS_IN_CONFIG = 1000
"""Linux refuses to start a program with a variable above 128 KiB."""


def set_variables(context: RenderContext, all_pods: Sequence[Pods]) -> None:
    cluster = _cluster(context, all_pods)
    for pods in all_pods:
        pods.append_env(env_entries({"DMLC_USE_KUBERNETES": "1"}), sidecars=True)
        if cluster:
            pods.append_env(_config(pods, cluster), sidecars=True)


def _config(pods: Pods, cluster: str) -> list[Manifest]:
    """``MX_CONFIG``, after the variable from which Kubernetes puts the pod's index into it."""
    group = pods.group
    entries = []
    index = str(group.first_index)
    if group.replicas > 1:
        entries = env_entries({"AIRFLOW_MPI_INDEX": COMPLETION_INDEX})
        index = "$(AIRFLOW_MPI_INDEX)"
    config = f'{cluster[:-1]},"task":{{"type":"{group.role}","index":{index}}}}}'
    return [*entries, {"name": "MX_CONFIG", "value": config}]


def _cluster(context: RenderContext, all_pods: Sequence[Pods]) -> str | None:
    """The part of ``MX_CONFIG`` that all pods share, if their host names are the ones that MXJob gives."""
    manifest = context.spec.manifest
    has_overrides = len({pods.group.role for pods in all_pods}) < len(all_pods)
    if (has_overrides and not manifest) or context.pod_counts.total() > _MAX_PODS_IN_CONFIG:
        return None
    # The controller also lists a role that has no replicas.
    roles = sorted(each.name for each in manifest.replica_sets) if manifest else sorted(context.pod_counts)
    addresses: dict[str, list[Manifest]] = {role: [] for role in roles}
    labels = dict.fromkeys(roles, "")
    for pods in all_pods:
        labels[pods.group.role] = pods.annotations.get("tuner-server-key", "")
        for index in pods.group.indexes:
            address = {"url": context.host_name(pods.group, index), "port": pods.port(*PORT)}
            addresses[pods.group.role].append(address)
    return json.dumps({"cluster": addresses, "labels": labels}, separators=(",", ":"))
