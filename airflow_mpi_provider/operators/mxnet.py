"""The operator for MXNet jobs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from airflow_mpi_provider.operators.base import BaseTrainingJobOperator

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from airflow_mpi_provider.operators import parameters as types


class MXNetJobOperator(BaseTrainingJobOperator):
    """Runs ``command`` as a scheduler, ``servers`` parameter servers and ``workers`` workers.

    See `BaseTrainingJobOperator` for what all kinds share.
    """

    kind = "mxnet"
    job_fields = (*BaseTrainingJobOperator.job_fields, "workers", "servers", "scheduler", "server", "worker")
    template_fields: Sequence[str] = job_fields

    def __init__(
        self,
        *,
        workers: "types.Workers" = None,
        servers: "types.Servers" = None,
        scheduler: "types.Scheduler" = None,
        server: "types.Server" = None,
        worker: "types.Worker" = None,
        **kwargs: "Unpack[types.Shared]",
    ) -> None:
        super().__init__(**kwargs)
        self.workers, self.servers = workers, servers
        self.scheduler, self.server, self.worker = scheduler, server, worker
