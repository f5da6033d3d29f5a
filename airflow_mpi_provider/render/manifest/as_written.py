"""A manifest for its own controller. It gains only what tracking needs and what parameters say."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from functools import reduce
from operator import getitem

from airflow_mpi_provider.render import chainer, mxnet, scheduling, storage, tensorboard
from airflow_mpi_provider.render.frame import Frame
from airflow_mpi_provider.render.manifest import shared
from airflow_mpi_provider.render.manifest.containers import prepared
from airflow_mpi_provider.render.manifest.frame import ManifestFrame
from airflow_mpi_provider.render.network_policy import network_policy
from airflow_mpi_provider.render.plan import Manifest, Plan, Target
from airflow_mpi_provider.render.pods import Pods
from airflow_mpi_provider.render.template import with_options
from airflow_mpi_provider.spec.jobs import LaunchedSpec, MPISpec
from airflow_mpi_provider.spec.manifest.specs import ManifestSpec
from airflow_mpi_provider.spec.tracking import Attempt

_MPI_WORKER = ("mpiReplicaSpecs", "Worker")


def aimed(spec: ManifestSpec, target: Target) -> Target:
    """Where no version is asked for, the best one for a manifest is its own."""
    if target.backend == "native" or target.api_version:
        return target
    return replace(target, api_version=spec.manifest.version)


def suits(spec: ManifestSpec, target: Target) -> bool:
    """Whether the target reads the manifest's version, and no parameter needs our scripts in the pods."""
    origin = spec.manifest
    if target.backend != "kubeflow" or target.api_version != origin.version:
        return False
    if spec.setup or spec.code:
        return False
    has_fields = origin.version == "v2beta1"
    if isinstance(spec, LaunchedSpec) and spec.ssh and (spec.ssh.port or spec.ssh.command or not has_fields):
        return False
    if isinstance(spec, MPISpec) and not has_fields:
        retried_as_written = spec.backoff_limit in (0, origin.retries)
        return retried_as_written and spec.mpi_implementation == origin.implementation
    return True


def obstacle(spec: ManifestSpec, target: Target) -> str | None:
    """Only parameters can be in the way: the manifest's own fields are its controller's business."""
    version = spec.manifest.version
    of_kind = {"chainer": chainer.obstacle, "mxnet": mxnet.obstacle}.get(spec.kind)
    return (of_kind and of_kind(spec, version)) or scheduling.obstacle(spec, target, version)


def plan(spec: ManifestSpec, attempt: Attempt, target: Target, name: str) -> Plan:
    origin = spec.manifest
    # The controller's own default applies where the manifest sets no limit, and only it knows that.
    recorded = {"backoff_limit": None}
    frame = ManifestFrame(spec, attempt, target, name, spec.elastic, origin.job["metadata"], recorded)
    all_pods = [with_options(frame, prepared(spec, group, name)) for group in frame.groups]
    beside = shared.objects(origin, target.namespace, all_pods)
    scheduling.prioritise(spec, all_pods)
    for pods in all_pods if spec.tensorboard else ():
        pods.spec.setdefault("volumes", [])
        pods.main.setdefault("volumeMounts", [])
    guard = [network_policy(name, target.namespace, frame.labels)] if spec.network_policy else []
    children = (*storage.secrets(frame), *guard, *tensorboard.objects(frame, all_pods))
    fields = deepcopy(origin.spec)
    _put_pods(spec, fields, all_pods)
    _put_policy(spec, frame, fields)
    if isinstance(spec, MPISpec):
        _put(fields, "slotsPerWorker", spec.slots_per_worker, 1)
        if origin.version == "v2beta1":
            _put(fields, "mpiImplementation", spec.mpi_implementation, "OpenMPI")
            _put(fields, "sshAuthMountPath", spec.ssh and spec.ssh.home, None)
    metadata = frame.root_metadata(scheduling.queue_labels(spec), tensorboard.advice(frame))
    return Plan(origin.job | {"metadata": metadata, "spec": fields}, children, beside)


def _put(fields: Manifest, key: str, value: object, default: object) -> None:
    """Set a field, unless leaving it out already means that."""
    if value is not None and fields.get(key, default) != value:
        fields[key] = value


def _put_pods(spec: ManifestSpec, fields: Manifest, all_pods: Sequence[Pods]) -> None:
    running = {pods.group.name: pods for pods in all_pods}
    for source in spec.manifest.replica_sets():
        *way, key = source.keys
        parent = reduce(getitem, way, fields)
        if (pods := running.get(source.name)) is None:
            del parent[key]
            continue
        order = [container["name"] for container in source.template["spec"]["containers"]]
        pods.spec["containers"].sort(key=lambda container: order.index(container["name"]))
        parent[key]["template"] = pods.template
        _put(parent[key], "replicas", pods.group.replicas, 0 if source.keys == _MPI_WORKER else 1)
        if spec.kind == "chainer":
            config = parent[key].get("mpiConfig", {})
            _put(config, "slots", pods.group.slots, pods.group.resources.gpus or 1)
            parent[key] |= {"mpiConfig": config} if config else {}


def _put_policy(spec: ManifestSpec, frame: Frame, fields: Manifest) -> None:
    policy = fields["master"] if spec.kind == "chainer" else fields.setdefault("runPolicy", {})
    if spec.kind != "chainer":
        policy.pop("ttlSecondsAfterFinished", None)
        # An MXJob succeeds with its scheduler, and its controller would then kill workers that are saving.
        spared = spec.kind == "mxnet" or spec.clean_pod_policy == "None"
        policy["cleanPodPolicy"] = "None" if spared else "Running"
    if spec.limits.run != policy.get("activeDeadlineSeconds"):
        policy.pop("activeDeadlineSeconds", None)
        policy |= frame.deadline
    if "backoff_limit" in spec.model_fields_set and spec.backoff_limit != spec.manifest.retries:
        policy["backoffLimit"] = spec.backoff_limit
    for key, wanted in scheduling.policy(frame).items():
        policy[key] = policy.get(key, {}) | wanted
