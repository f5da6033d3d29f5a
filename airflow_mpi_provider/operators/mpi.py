"""The operator for MPI jobs."""

from collections.abc import Sequence
from typing import Any

from airflow_mpi_provider.operators.base import BaseTrainingJobOperator, Number, Settings


class MPIJobOperator(BaseTrainingJobOperator):
    """Runs ``command`` on every rank of an MPI job: one launcher pod, and ``workers`` pods of ranks.

    See `BaseTrainingJobOperator` for what all kinds share.
    """

    kind = "mpi"
    job_fields = (
        *BaseTrainingJobOperator.job_fields,
        "workers",
        "slots_per_worker",
        "mpi_implementation",
        "mpirun_args",
        "ssh",
        "transport",
        "launcher",
        "worker",
    )
    template_fields: Sequence[str] = job_fields

    def __init__(
        self,
        *,
        workers: Number = None,
        slots_per_worker: Number = None,
        mpi_implementation: str | None = None,
        mpirun_args: Sequence[Any] | str | None = None,
        ssh: Settings = None,
        transport: str | None = None,
        launcher: Settings = None,
        worker: Settings = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.transport = transport
        self.workers, self.slots_per_worker = workers, slots_per_worker
        self.mpi_implementation, self.mpirun_args, self.ssh = mpi_implementation, mpirun_args, ssh
        self.launcher, self.worker = launcher, worker
