"""The variables that training-operator gives a PyTorchJob's pods, for a manifest that runs without it."""

import re
from collections.abc import Sequence

from airflow_mpi_provider.frameworks import torchrun
from airflow_mpi_provider.frameworks.pytorch import PyTorchSpec
from airflow_mpi_provider.job.spec.parsed_manifest import ParsedManifest
from airflow_mpi_provider.kubernetes.controllers import rendezvous
from airflow_mpi_provider.kubernetes.render import devices
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods, env_entries

PORT_NAME = "pytorchjob-port"
DEFAULT_PORT = 23456

_OPTION = r"--nproc[-_]per[-_]node"
_UNCOUNTED_OPTION = re.compile(rf"""(?P<option>{_OPTION}[= ]+['"]?)(?P<value>auto|cpu)\b""")


def set_variables(context: RenderContext, all_pods: Sequence[Pods]) -> None:
    """``all_pods`` has an entry for each pod, in the order of their ranks."""
    assert isinstance(context.spec, PyTorchSpec)
    manifest = context.spec.manifest
    if manifest is None:
        return
    slots_per_worker = context.spec.slots_per_worker
    policy = rendezvous.policy_for_run(context, all_pods, slots_per_worker)
    rendezvous.set_run_id(context, all_pods)
    stated = str(slots_per_worker or manifest.spec.get("nprocPerNode", "auto"))
    processes = str((policy or {}).get("nProcPerNode", stated))
    # The controller counts "auto" as 1, which is right for a program that runs without torchrun.
    world_size = len(all_pods) * (int(stated) if stated.isdecimal() else 1)
    common = {"PYTHONUNBUFFERED": "1", "PET_NNODES": str(len(all_pods))}
    if policy is not None:
        common |= _elastic_variables(context, all_pods, policy)
    has_master = any(each.name == "master" for each in manifest.replica_sets)
    for rank, pods in enumerate(all_pods):
        position = _position_variables(context, all_pods[0], rank, world_size)
        variables = common | {"PET_NPROC_PER_NODE": _process_count(pods, processes)}
        if has_master:
            variables |= position
        else:
            # The controller sets none of these, so the manifest's own values stand.
            taken = _imported_names(manifest, pods.main)
            pods.default_env({name: text for name, text in position.items() if name not in taken})
        pods.append_env(env_entries(variables), sidecars=True)
        pods.declare_port(PORT_NAME, DEFAULT_PORT)
        _count_processes_in_command(pods)


def _host(context: RenderContext, pods: Pods) -> str:
    return context.host_name(pods.group, pods.group.first_index)


def _position_variables(context: RenderContext, first: Pods, rank: int, world_size: int) -> dict[str, str]:
    address = _host(context, first)
    port = str(first.port(PORT_NAME, DEFAULT_PORT))
    return {
        "MASTER_PORT": port,
        "PET_MASTER_PORT": port,
        "MASTER_ADDR": address,
        "PET_MASTER_ADDR": address,
        "WORLD_SIZE": str(world_size),
        "RANK": str(rank),
        "PET_NODE_RANK": str(rank),
    }


def _imported_names(manifest: ParsedManifest, container: Manifest) -> set[str]:
    """The variables that ``envFrom`` takes from the manifest's objects, and that ``env`` would hide."""
    names: set[str] = set()
    for source in container.get("envFrom", ()):
        for item in manifest.extra_objects:
            reference = {"ConfigMap": "configMapRef", "Secret": "secretRef"}.get(item["kind"])
            if source.get(reference, {}).get("name") == item["metadata"]["name"]:
                keys = (*item.get("data", ()), *item.get("stringData", ()))
                names.update(f"{source.get('prefix', '')}{key}" for key in keys)
    return names


def _elastic_variables(context: RenderContext, all_pods: Sequence[Pods], policy: Manifest) -> dict[str, str]:
    workers = [pods for pods in all_pods if context.replica_type(pods.group) == "worker"]
    store = (workers or all_pods)[0]
    host = policy.get("rdzvHost", _host(context, store))
    port = policy.get("rdzvPort", store.port(PORT_NAME, DEFAULT_PORT))
    fewest = policy.get("minReplicas") or policy.get("maxReplicas") or len(workers)
    most = policy.get("maxReplicas") or fewest
    settings = ",".join(f"{each['key']}={each['value']}" for each in policy.get("rdzvConf", ()))
    variables = {
        "PET_RDZV_ENDPOINT": f"{host}:{port}",
        "PET_RDZV_BACKEND": policy.get("rdzvBackend", "c10d"),
        # Nothing resizes a native job, so a range that excludes its size would leave pods waiting for ever.
        "PET_NNODES": f"{fewest}:{most}" if fewest <= len(all_pods) <= most else None,
        "PET_MAX_RESTARTS": policy.get("maxRestarts"),
        "PET_RDZV_ID": policy.get("rdzvId"),
        "PET_RDZV_CONF": settings or None,
        "PET_STANDALONE": "" if policy.get("standalone") else None,
    }
    return {name: str(value) for name, value in variables.items() if value is not None}


def _process_count(pods: Pods, stated: str) -> str:
    """A number in place of ``auto`` or ``cpu``, for which torchrun would count all the node's cores."""
    if stated == "cpu":
        return str(devices.cores(pods) or stated)
    if stated == "auto" and (accelerators := devices.accelerators(pods)) is not None:
        return str(accelerators or devices.cores(pods) or stated)
    return stated


def _count_processes_in_command(pods: Pods) -> None:
    """torchrun's command line takes precedence over its variables."""
    if not torchrun.calls_in_container(pods.group.line):
        return
    words = pods.main.get("args", [])
    for index, word in enumerate(words):
        if index and re.fullmatch(_OPTION, words[index - 1]):
            words[index] = _process_count(pods, word)
        else:
            words[index] = _UNCOUNTED_OPTION.sub(
                lambda found: found["option"] + _process_count(pods, found["value"]), word
            )
