"""Where a job can have ``min_workers``, and what a PyTorchJob's ``elasticPolicy`` says in its place."""

from dataclasses import dataclass

from airflow_mpi_provider.frameworks import rendezvous, torchrun
from airflow_mpi_provider.frameworks.pytorch import PyTorchSpec
from airflow_mpi_provider.job.launch_plan import Start
from airflow_mpi_provider.job.spec.groups import Entrypoint, Group
from airflow_mpi_provider.job.spec.job import JobSpec, MpirunSpec
from airflow_mpi_provider.job.spec.parsed_manifest import ParsedManifest
from airflow_mpi_provider.kubernetes.controllers import NATIVE
from airflow_mpi_provider.kubernetes.controllers.base import Controller
from airflow_mpi_provider.kubernetes.launch.mpirun import workers_dial
from airflow_mpi_provider.kubernetes.manifests import convert
from airflow_mpi_provider.kubernetes.render import scheduling

_ENDPOINT_VARIABLE = ("$PET_RDZV_ENDPOINT", "${PET_RDZV_ENDPOINT}")


@dataclass(frozen=True)
class Sized:
    spec: JobSpec
    notes: tuple[str, ...] = ()
    """For the log."""


def obstacle(spec: JobSpec, controller: Controller, default_queue: str | None) -> str | None:
    """Why the job cannot change its size here, and what to do about it."""
    if controller is not NATIVE:
        return 'min_workers needs pods that the agent can replace. Use backend="native".'
    if spec.manifest:
        if reason := _obstacle_in_manifest(spec, spec.manifest):
            return f"min_workers cannot apply, since {reason}."
        spec = convert.with_parameters(spec, NATIVE)
    if queue := scheduling.queue_labels(spec, default_queue).get(scheduling.QUEUE):
        return (
            f"min_workers cannot apply, since Kueue's queue {queue} admits all of a job's pods or none. "
            "Give alternatives with fewer workers instead."
        )
    if spec.scheduling and spec.scheduling.gang:
        return (
            f"min_workers cannot apply, since the gang scheduler {spec.scheduling.gang} places all of a "
            "job's pods or none. Give alternatives with fewer workers instead."
        )
    if isinstance(spec, MpirunSpec) and not workers_dial(spec, NATIVE.network):
        return (
            "min_workers cannot apply, since this job reaches its workers by SSH, which needs all of them. "
            'Give transport="agent".'
        )
    return None


def with_elastic_policy(spec: JobSpec, controller: Controller, default_queue: str | None) -> Sized:
    """The spec with a manifest's ``minReplicas`` as its ``min_workers``, if that can apply."""
    if not isinstance(spec, PyTorchSpec) or spec.manifest is None or controller is not NATIVE:
        return Sized(spec)
    fewest = spec.min_workers or spec.manifest.spec.get("elasticPolicy", {}).get("minReplicas")
    elastic = spec.model_copy(update={"min_workers": fewest and int(fewest)})
    if not elastic.optional_workers:
        return Sized(spec)
    if reason := obstacle(elastic, controller, default_queue):
        return Sized(spec, (f"The job waits for all its pods in spite of its elasticPolicy: {reason}",))
    return Sized(elastic)


def _obstacle_in_manifest(spec: JobSpec, manifest: ParsedManifest) -> str | None:
    if not isinstance(spec, PyTorchSpec) or "elasticPolicy" not in manifest.spec:
        return "of all manifests only a PyTorchJob with an elasticPolicy can change its size"
    if rendezvous.outlives_run(manifest):
        return "its rendezvous is kept outside the job, so its ranks cannot start again in place"
    groups = convert.groups(spec, NATIVE)
    for group in groups:
        if group.entrypoint is Entrypoint.UNTOUCHED or spec.start(group) is not Start.PER_POD:
            return (
                f"the command in {manifest.replica_set(group).path} does not show a launcher such as torchrun"
            )
        if option := _option_that_needs_all_pods(spec, manifest, group, groups[0]):
            return f"torchrun's option {option} does not allow fewer pods"
    return None


def _option_that_needs_all_pods(
    spec: PyTorchSpec, manifest: ParsedManifest, group: Group, lead: Group
) -> str | None:
    lead_host = f"{manifest.name}-{manifest.replica_set(lead).name}-0"
    fewest = spec.workers - spec.optional_workers
    for options in torchrun.calls_in_container(group.line):
        endpoint = options.get("rdzv-endpoint")
        if endpoint and not endpoint.startswith((lead_host, *_ENDPOINT_VARIABLE)):
            return f"--rdzv-endpoint={endpoint}"
        if options.get("rdzv-backend") == "static":
            return "--rdzv-backend=static"
        if option := next(torchrun.splitting({"nnodes": options.get("nnodes", "")}, fewest), None):
            return option
    return None
