"""What makes a job's pods. No other code asks which one it has: it reads the attributes of `Controller`."""

from collections.abc import Iterator

from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.spec.parsed_manifest import ParsedManifest
from airflow_mpi_provider.job.stored.status import JobRef
from airflow_mpi_provider.kubernetes.controllers.base import Controller, CustomController, ManifestReader
from airflow_mpi_provider.kubernetes.controllers.chainer_operator import ChainerJob
from airflow_mpi_provider.kubernetes.controllers.mpi_operator import MPIJobV2
from airflow_mpi_provider.kubernetes.controllers.native import Native
from airflow_mpi_provider.kubernetes.controllers.pytorch_job import PyTorchJob
from airflow_mpi_provider.kubernetes.controllers.trainer import TrainJob
from airflow_mpi_provider.kubernetes.controllers.training_operator import MPIJobV1, MXJob

NATIVE = Native()
CONTROLLERS: list[Controller] = [
    NATIVE,
    MPIJobV2(),
    MPIJobV1(),
    ChainerJob(),
    MXJob(),
    PyTorchJob(),
    TrainJob(),
]
"""Of those that run one framework, the best comes first."""


def custom_controllers(framework: str | None = None) -> Iterator[CustomController]:
    """Those with an API resource of their own; given a framework's name, those that run it."""
    for each in CONTROLLERS:
        if isinstance(each, CustomController) and framework in (None, each.framework):
            yield each


def manifest_readers() -> list[ManifestReader]:
    return [each for each in CONTROLLERS if isinstance(each, ManifestReader)]


def candidates(spec: JobSpec) -> list[CustomController]:
    """Those that could be asked to run this job, the best first."""
    return [each for each in custom_controllers(spec.kind) if each.takes(spec)]


def api_kinds(framework: str | None = None) -> list[str]:
    return list(dict.fromkeys(each.kind for each in custom_controllers(framework)))


def reader_of(manifest: ParsedManifest) -> ManifestReader:
    """The controller that a manifest was written for."""
    wanted = manifest.job["apiVersion"], manifest.job["kind"]
    return next(each for each in manifest_readers() if (each.api_version, each.kind) == wanted)


def controller_of(ref: JobRef) -> Controller:
    """Local processes report their state as the native back end's pods and Job do."""
    return next(
        (each for each in custom_controllers(ref.kind) if each.api_version == ref.api_version), NATIVE
    )
