"""A manifest for another version's controller, or for none: an ordinary job on the manifest's templates."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from airflow_mpi_provider.render.frame import Frame
from airflow_mpi_provider.render.manifest import shared, starting
from airflow_mpi_provider.render.manifest.containers import prepared
from airflow_mpi_provider.render.manifest.frame import ManifestFrame
from airflow_mpi_provider.render.plan import Manifest, Plan, Target
from airflow_mpi_provider.render.pods import Pods
from airflow_mpi_provider.render.scheduling import QUEUE
from airflow_mpi_provider.render.template import pod_template
from airflow_mpi_provider.spec.groups import Group
from airflow_mpi_provider.spec.jobs import LaunchedSpec, Scheduling, Ssh
from airflow_mpi_provider.spec.manifest.origin import Origin
from airflow_mpi_provider.spec.manifest.specs import ManifestSpec
from airflow_mpi_provider.spec.tracking import Attempt

_ROLE_LABELS = (
    "training.kubeflow.org/job-role",
    "training.kubeflow.org/replica-type",
    "chainerjob.kubeflow.org/role",
)
_UNLIMITED = 2**31 - 1


def by_ssh(target: Target) -> bool:
    return target.backend == "native" or target.api_version == "v2beta1"


def start_of(spec: ManifestSpec, group: Group, target: Target) -> starting.Start:
    main = spec.replica_set(prepared(spec, group, "")).main
    return starting.choose(spec.manifest, group.role, main, by_ssh=by_ssh(target))


def as_parameters(spec: ManifestSpec, target: Target) -> ManifestSpec:
    """The spec with parameters that mean the same as the fields that only a controller reads."""
    changes: dict[str, Any] = {"scheduling": _scheduling(spec, target)}
    if spec.kind == "mxnet":
        changes["backoff_limit"] = 0  # It counts restarts in place, which only the controller makes.
    if isinstance(spec, LaunchedSpec) and by_ssh(target):
        found = {"home": spec.manifest.spec.get("sshAuthMountPath"), "port": _probed_port(spec, target)}
        changes["ssh"] = Ssh.model_construct(**found | (spec.ssh or Ssh()).model_dump(exclude_none=True))
    return spec.model_copy(update=changes)


def _probed_port(spec: ManifestSpec, target: Target) -> int | None:
    """Where our sshd stands in for the controller's, it listens where the manifest's probes look for that."""
    for group in spec.groups():
        if spec.manifest.version == "v2beta1" and start_of(spec, group, target) is starting.Start.OURS:
            return spec.replica_set(group).probed_port
    return None


def _scheduling(spec: ManifestSpec, target: Target) -> Scheduling:
    origin = spec.manifest
    found: Manifest = {"kueue": spec.labels.get(QUEUE, origin.job["metadata"].get("labels", {}).get(QUEUE))}
    given = (spec.scheduling or Scheduling()).model_dump(exclude_none=True)
    if target.backend == "native" and (policy := origin.run_policy.get("schedulingPolicy")):
        annotations = origin.job["metadata"].get("annotations", {})
        queue = policy.get("queue", annotations.get("scheduling.volcano.sh/queue-name"))
        named = " ".join(str(each.template["spec"].get("schedulerName")) for each in origin.replica_sets())
        gangs = (gang for gang in ("volcano", "scheduler-plugins") if gang in named)
        found |= {
            "gang": next(gangs, "volcano" if queue else None),
            "volcano_queue": queue,
            "priority_class": policy.get("priorityClass"),
            "min_available": policy.get("minAvailable"),
        }
    return Scheduling.model_construct(**found | given)


def plan(
    spec: ManifestSpec,
    attempt: Attempt,
    target: Target,
    name: str,
    assemble: Callable[[Frame, Sequence[Pods]], Plan],
) -> Plan:
    origin, recorded = spec.manifest, {"spec_hash": spec.digest()}
    frame = ManifestFrame(
        as_parameters(spec, target), attempt, target, name, spec.elastic, origin.job["metadata"], recorded
    )
    all_pods = [pod_template(frame, prepared(spec, group, frame.root_name)) for group in frame.groups]
    starts = [(pods, start_of(spec, pods.group, target), dict(pods.main)) for pods in all_pods]
    beside = shared.objects(origin, target.namespace, all_pods)
    _label_roles(origin, all_pods)
    for pods, start, _ in starts:
        starting.before(pods, start)
    assembled = assemble(frame, all_pods)
    for pods, start, written in starts:
        starting.after(pods, start, written)
    if frame.native:
        _carry_to_jobs(spec, frame, assembled)
    elif spec.kind != "chainer":
        _carry_to_controller(spec, assembled.root["spec"])
    return replace(assembled, shared=beside)


def _label_roles(origin: Origin, all_pods: Sequence[Pods]) -> None:
    """Selectors in the manifest may ask for the labels that its own controller would have set."""
    text = json.dumps([origin.spec, origin.beside], default=str)
    for label in filter(text.__contains__, _ROLE_LABELS):
        for pods in all_pods:
            in_set = origin.kind.name == "chainer" and pods.group.role == "worker"
            pods.labels.setdefault(label, "workerset" if in_set else pods.group.role)


def _restarts_workers(origin: Origin) -> bool:
    workers = (each for each in origin.replica_sets() if each.name == "worker")
    return any(each.restart not in (None, "Never") for each in workers)


def _carry_to_jobs(spec: ManifestSpec, frame: Frame, assembled: Plan) -> None:
    policy = spec.manifest.run_policy.get("schedulingPolicy", {})
    for child in assembled.children:
        fields = child.get("spec", {})
        if child["kind"] == "PodGroup":
            fields |= {
                key: policy[key] for key in ("minResources", "scheduleTimeoutSeconds") if key in policy
            }
        elif child["metadata"]["name"] == f"{frame.name}-worker" and _restarts_workers(spec.manifest):
            # A Job accepts neither of these for pods that restart in place.
            fields.pop("podFailurePolicy", None)
            fields.pop("backoffLimitPerIndex", None)
            fields["backoffLimit"] = _UNLIMITED
            fields["template"]["spec"]["restartPolicy"] = "OnFailure"


def _carry_to_controller(spec: ManifestSpec, fields: Manifest) -> None:
    written, policy = spec.manifest.run_policy, fields["runPolicy"]
    policy |= {"suspend": True} if written.get("suspend") else {}
    if "schedulingPolicy" in written:
        policy["schedulingPolicy"] = written["schedulingPolicy"] | policy.get("schedulingPolicy", {})
    if spec.kind == "mpi" and _restarts_workers(spec.manifest) and "Worker" in fields["mpiReplicaSpecs"]:
        fields["mpiReplicaSpecs"]["Worker"]["restartPolicy"] = "OnFailure"
