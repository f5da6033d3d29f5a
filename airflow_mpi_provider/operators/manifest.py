"""The operator for jobs that already have a manifest."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_mpi_provider.operators.base import BaseTrainingJobOperator
from airflow_mpi_provider.operators.chainer import ChainerJobOperator
from airflow_mpi_provider.operators.mpi import MPIJobOperator
from airflow_mpi_provider.operators.mxnet import MXNetJobOperator

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from airflow_mpi_provider.operators import parameters as types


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
        workers: "types.Workers" = None,
        slots_per_worker: "types.SlotsPerWorker" = None,
        mpi_implementation: "types.MpiImplementation" = None,
        mpirun_args: "types.MpirunArgs" = None,
        ssh: "types.Ssh" = None,
        transport: "types.Transport" = None,
        launcher: "types.Launcher" = None,
        worker: "types.Worker" = None,
        master: "types.Master" = None,
        worker_sets: "types.WorkerSets" = None,
        servers: "types.Servers" = None,
        scheduler: "types.Scheduler" = None,
        server: "types.Server" = None,
        **kwargs: "Unpack[types.Shared]",
    ) -> None:
        super().__init__(**kwargs)
        self.transport = transport
        self.workers, self.slots_per_worker = workers, slots_per_worker
        self.mpi_implementation, self.mpirun_args, self.ssh = mpi_implementation, mpirun_args, ssh
        self.launcher, self.worker = launcher, worker
        self.master, self.worker_sets = master, worker_sets
        self.servers, self.scheduler, self.server = servers, scheduler, server
        self.manifest = manifest
