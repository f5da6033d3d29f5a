"""The operator for ChainerMN jobs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from airflow_mpi_provider.operators.base import BaseTrainingJobOperator, job_fields_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from airflow_mpi_provider.operators import parameters as types


class ChainerJobOperator(BaseTrainingJobOperator):
    """Runs ``command`` on every rank of a master, which computes too, and any number of worker sets.

    See `BaseTrainingJobOperator` for what all kinds share.
    """

    kind = "chainer"

    def __init__(
        self,
        *,
        master: "types.Master" = None,
        worker_sets: "types.WorkerSets" = None,
        mpirun_args: "types.MpirunArgs" = None,
        ssh: "types.Ssh" = None,
        transport: "types.Transport" = None,
        **kwargs: "Unpack[types.Shared]",
    ) -> None:
        super().__init__(**kwargs)
        self.master = master
        self.worker_sets = worker_sets
        self.mpirun_args = mpirun_args
        self.ssh = ssh
        self.transport = transport

    job_fields = (*BaseTrainingJobOperator.job_fields, *job_fields_of(__init__))
    template_fields: Sequence[str] = job_fields
