"""The operator for MXNet jobs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from airflow_mpi_provider.operators.base import BaseTrainingJobOperator, job_fields_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from airflow_mpi_provider.operators import parameters as types


class MXNetJobOperator(BaseTrainingJobOperator):
    """Runs ``command`` as a scheduler, ``servers`` parameter servers and ``workers`` workers.

    See `BaseTrainingJobOperator` for what all kinds share.
    """

    kind = "mxnet"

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
        self.workers = workers
        self.servers = servers
        self.scheduler = scheduler
        self.server = server
        self.worker = worker

    job_fields = (*BaseTrainingJobOperator.job_fields, *job_fields_of(__init__))
    template_fields: Sequence[str] = job_fields
