"""The operator for ChainerMN jobs."""

from collections.abc import Sequence
from typing import Any

from airflow_mpi_provider.operators.base import BaseTrainingJobOperator, Settings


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
        master: Settings = None,
        worker_sets: Settings = None,
        mpirun_args: Sequence[Any] | str | None = None,
        ssh: Settings = None,
        transport: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.transport = transport
        self.mpirun_args, self.ssh = mpirun_args, ssh
        self.master, self.worker_sets = master, worker_sets
