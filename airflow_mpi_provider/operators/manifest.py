"""The operator for jobs that already have a manifest."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_mpi_provider.operators.base import BaseTrainingJobOperator, job_fields_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from airflow_mpi_provider.operators import parameters as types


class TrainingJobOperator(BaseTrainingJobOperator):
    """Runs an MPIJob, PyTorchJob, TrainJob, ChainerJob or MXJob: a file, YAML text, dict or SDK object.

    Parameters that are given override the manifest. See `BaseTrainingJobOperator` for what all kinds share.
    """

    def __init__(
        self,
        *,
        workers: "types.Workers" = None,
        min_workers: "types.MinWorkers" = None,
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
        launch: "types.Launch" = None,
        independent_ranks: "types.IndependentRanks" = None,
        manifest: Any,
        **kwargs: "Unpack[types.Shared]",
    ) -> None:
        super().__init__(**kwargs)
        self.workers = workers
        self.min_workers = min_workers
        self.slots_per_worker = slots_per_worker
        self.mpi_implementation = mpi_implementation
        self.mpirun_args = mpirun_args
        self.ssh = ssh
        self.transport = transport
        self.launcher = launcher
        self.worker = worker
        self.master = master
        self.worker_sets = worker_sets
        self.servers = servers
        self.scheduler = scheduler
        self.server = server
        self.launch = launch
        self.independent_ranks = independent_ranks
        self.manifest = manifest

    job_fields = (*BaseTrainingJobOperator.job_fields, *job_fields_of(__init__))
    template_fields: Sequence[str] = job_fields
