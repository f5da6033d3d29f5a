"""MXNet jobs: plain Jobs, or an MXJob."""

import json
from collections.abc import Sequence

from airflow_mpi_provider.render import kubeflow, native, wrapper
from airflow_mpi_provider.render.frame import Frame
from airflow_mpi_provider.render.plan import Manifest
from airflow_mpi_provider.render.pods import Pods, merged
from airflow_mpi_provider.spec.jobs import JobSpec, MXNetSpec

_PORT_NAME = "mxjob-port"
_DEFAULT_PORT = 9091
_INDEX = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
_MAX_PODS_IN_CONFIG = 1000
"""Linux refuses to start a program with a variable above 128 KiB."""


def obstacle(spec: JobSpec, version: str) -> str | None:
    assert isinstance(spec, MXNetSpec)
    for name, role in (("server", spec.server), ("worker", spec.worker)):
        if role and role.overrides:
            return f'it has one template for each role, so no {name}.overrides. Use backend="native".'
    return None


def objects(frame: Frame, all_pods: Sequence[Pods]) -> tuple[Manifest, list[Manifest]]:
    counts = frame.record().pods
    for pods in all_pods:
        pods.set_env({"AIRFLOW_MPI_NP": str(counts.get("worker", 0))})
        wrapper.wrap(pods, "lead", pods.group.program)
    scripts = wrapper.config_map(frame, all_pods, {}, {})
    if not frame.native:
        # The job succeeds with its scheduler, and any other policy would then kill workers that are saving.
        policy = kubeflow.run_policy(frame, "None")
        fields = {
            "jobMode": "MXTrain",
            "runPolicy": policy,
            "mxReplicaSpecs": kubeflow.replica_specs(all_pods),
        }
        return kubeflow.job(frame, fields), [scripts]

    scheduler = all_pods[0]
    scheduler.spec["hostname"] = f"{frame.root_name}-0"
    common = {
        "DMLC_PS_ROOT_URI": f"{scheduler.spec['hostname']}.{frame.domain}",
        "DMLC_PS_ROOT_PORT": str(_port(scheduler)),
        "DMLC_NUM_SERVER": str(counts.get("server", 0)),
        "DMLC_NUM_WORKER": str(counts.get("worker", 0)),
        "DMLC_USE_KUBERNETES": "1",
    }
    cluster = _cluster(frame, all_pods) if sum(counts.values()) <= _MAX_PODS_IN_CONFIG else None
    for pods in all_pods:
        pods.set_env(common | {"DMLC_ROLE": pods.group.role})
        _number(pods, cluster)
    root, jobs = native.objects(frame, all_pods)
    return root, [scripts, *jobs]


def _port(pods: Pods) -> int:
    ports = pods.main.get("ports", ())
    return next(
        (int(port["containerPort"]) for port in ports if port.get("name") == _PORT_NAME), _DEFAULT_PORT
    )


def _cluster(frame: Frame, all_pods: Sequence[Pods]) -> str | None:
    """The part of ``MX_CONFIG`` that all pods share. It is MXJob's, so a job with overrides has none."""
    if len({pods.group.role for pods in all_pods}) < len(all_pods):
        return None
    addresses = {
        pods.group.role: [
            {"url": f"{frame.name}-{pods.group.name}-{index}", "port": _port(pods)}
            for index in range(pods.group.replicas)
        ]
        for pods in all_pods
    }
    labels = {pods.group.role: pods.annotations.get("tuner-server-key", "") for pods in all_pods}
    return json.dumps({"cluster": addresses, "labels": labels}, separators=(",", ":"))


def _number(pods: Pods, cluster: str | None) -> None:
    """Tell each pod its index within its role."""
    group = pods.group
    name, index = f"DMLC_{group.role.upper()}_ID", "0"
    if group.role != "scheduler":
        pods.set_env({name: str(group.first_index) if group.replicas == 1 else _INDEX})
        index = f"$({name})"
        if group.first_index and group.replicas > 1:
            # A Job counts from 0, and Kubernetes cannot add.
            shift = f'export {name}="$$(({name} + {group.first_index}))"; exec "$@"'
            pods.main["command"] = ["sh", "-c", shift, "sh", *pods.main["command"]]
    if cluster:
        config = f'{cluster[:-1]},"task":{{"type":"{group.role}","index":{index}}}}}'
        pods.main["env"] = merged(pods.main["env"], [{"name": "MX_CONFIG", "value": config}])
