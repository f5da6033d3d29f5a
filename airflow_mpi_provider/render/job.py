"""From a spec to the objects of one attempt."""

from collections.abc import Sequence

from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.render import chainer, mpi, mxnet, scheduling, storage, tensorboard
from airflow_mpi_provider.render.frame import Frame
from airflow_mpi_provider.render.manifest import as_written, rebuilt
from airflow_mpi_provider.render.manifest.obstacles import obstacles
from airflow_mpi_provider.render.network_policy import network_policy
from airflow_mpi_provider.render.plan import Plan, Target
from airflow_mpi_provider.render.pods import Pods
from airflow_mpi_provider.render.template import pod_template
from airflow_mpi_provider.spec.jobs import JobSpec
from airflow_mpi_provider.spec.kinds import KINDS
from airflow_mpi_provider.spec.manifest.specs import ManifestSpec
from airflow_mpi_provider.spec.tracking import Attempt

_OBSTACLES = {"mpi": mpi.obstacle, "chainer": chainer.obstacle, "mxnet": mxnet.obstacle}
_OBJECTS = {"mpi": mpi.objects, "chainer": chainer.objects, "mxnet": mxnet.objects}


def inexpressible(spec: JobSpec, target: Target) -> str | None:
    """Why the target cannot run this job, and what to do about it; None if it can."""
    if not isinstance(spec, ManifestSpec):
        return _obstacle(spec, target)
    target = as_written.aimed(spec, target)
    if as_written.suits(spec, target):
        return as_written.obstacle(spec, target)
    spec = rebuilt.as_parameters(spec, target)
    return " ".join(filter(None, (_obstacle(spec, target), *obstacles(spec, target)))) or None


def _obstacle(spec: JobSpec, target: Target) -> str | None:
    versions = KINDS[spec.kind].versions
    version = target.api_version or versions[0]
    if target.backend == "native":
        return scheduling.obstacle(spec, target, version)
    if version not in versions:
        return f"there is no version {version}; use {' or '.join(versions)}."
    return _OBSTACLES[spec.kind](spec, version) or scheduling.obstacle(spec, target, version)


def render(spec: JobSpec, attempt: Attempt, target: Target) -> Plan:
    """:raises InvalidJobError: if the target cannot express the job."""
    if obstacle := inexpressible(spec, target):
        subject = "The native back end" if target.backend == "native" else KINDS[spec.kind].api_kind
        raise InvalidJobError(f"{subject} cannot express this job: {obstacle}")
    name = job_name(spec, attempt, target)
    if isinstance(spec, ManifestSpec):
        target = as_written.aimed(spec, target)
        if as_written.suits(spec, target):
            return as_written.plan(spec, attempt, target, name)
        return rebuilt.plan(spec, attempt, target, name, assemble)
    frame = Frame(spec, attempt, target, name)
    return assemble(frame, [pod_template(frame, group) for group in frame.groups])


def job_name(spec: JobSpec, attempt: Attempt, target: Target) -> str:
    name = attempt.name(spec.name)
    if spec.kind == "chainer" and target.backend == "kubeflow":
        prefix = name.rsplit("-", 2)[0]
        return attempt.name(prefix[: len(prefix) + chainer.longest_name(spec) - len(name)])
    return name


def assemble(frame: Frame, all_pods: Sequence[Pods]) -> Plan:
    """The plan that runs these pods, the lead's first."""
    scheduling.prioritise(frame.spec, all_pods)
    board = tensorboard.objects(frame, all_pods)
    root, children = _OBJECTS[frame.spec.kind](frame, all_pods)
    if frame.spec.network_policy:
        children.insert(0, network_policy(frame.root_name, frame.target.namespace, frame.labels))
    queue = scheduling.queue_labels(frame.spec)
    metadata = frame.root_metadata(queue, tensorboard.advice(frame))
    return Plan(
        {"apiVersion": root["apiVersion"], "kind": root["kind"], "metadata": metadata, "spec": root["spec"]},
        (*storage.secrets(frame), *children, *board),
        release=frame.native and not queue,
    )
