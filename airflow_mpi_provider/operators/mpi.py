"""The operator for MPI jobs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from airflow_mpi_provider.operators.base import BaseTrainingJobOperator, job_fields_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from airflow_mpi_provider.operators import parameters as types


class MPIJobOperator(BaseTrainingJobOperator):
    """Runs ``command`` on every rank of an MPI job: one launcher pod, and ``workers`` pods of ranks.

    See `BaseTrainingJobOperator` for what all kinds share.
    """

    kind = "mpi"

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

    job_fields = (*BaseTrainingJobOperator.job_fields, *job_fields_of(__init__))
    template_fields: Sequence[str] = job_fields
