"""The operator for jobs that already have a manifest."""

from collections.abc import Sequence
from typing import Any

from airflow_mpi_provider.operators.base import BaseTrainingJobOperator, Number, Settings
from airflow_mpi_provider.operators.chainer import ChainerJobOperator
from airflow_mpi_provider.operators.mpi import MPIJobOperator
from airflow_mpi_provider.operators.mxnet import MXNetJobOperator


class TrainingJobOperator(BaseTrainingJobOperator):
    """Runs an MPIJob, PyTorchJob, TrainJob, ChainerJob or MXJob: a file, YAML text, dict or SDK object.

    Parameters that are given override the manifest. See `BaseTrainingJobOperator` for what all kinds share.
    """

    job_fields = (
        *dict.fromkeys(
            (*MPIJobOperator.job_fields, *ChainerJobOperator.job_fields, *MXNetJobOperator.job_fields)
        ),
        "manifest",
    )
    template_fields: Sequence[str] = job_fields

    def __init__(
        self,
        *,
        manifest: Any,
        workers: Number = None,
        slots_per_worker: Number = None,
        mpi_implementation: str | None = None,
        mpirun_args: Sequence[Any] | str | None = None,
        ssh: Settings = None,
        transport: str | None = None,
        launcher: Settings = None,
        worker: Settings = None,
        master: Settings = None,
        worker_sets: Settings = None,
        servers: Number = None,
        scheduler: Settings = None,
        server: Settings = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.transport = transport
        self.workers, self.slots_per_worker = workers, slots_per_worker
        self.mpi_implementation, self.mpirun_args, self.ssh = mpi_implementation, mpirun_args, ssh
        self.launcher, self.worker = launcher, worker
        self.master, self.worker_sets = master, worker_sets
        self.servers, self.scheduler, self.server = servers, scheduler, server
        self.manifest = manifest
