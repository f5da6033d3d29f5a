"""The operator for ChainerMN jobs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from airflow_mpi_provider.operators.base import BaseTrainingJobOperator

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from airflow_mpi_provider.operators import parameters as types


class ChainerJobOperator(BaseTrainingJobOperator):
    """Runs ``command`` on every rank of a master, which computes too, and any number of worker sets.

    See `BaseTrainingJobOperator` for what all kinds share.
    """

    kind = "chainer"
    job_fields = (
        *BaseTrainingJobOperator.job_fields,
        "master",
        "worker_sets",
        "mpirun_args",
        "ssh",
        "transport",
    )
    template_fields: Sequence[str] = job_fields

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
        self.transport = transport
        self.mpirun_args, self.ssh = mpirun_args, ssh
        self.master, self.worker_sets = master, worker_sets
