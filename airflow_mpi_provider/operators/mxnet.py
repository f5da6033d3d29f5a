"""The operator for MXNet jobs."""

from collections.abc import Sequence
from typing import Any

from airflow_mpi_provider.operators.base import BaseTrainingJobOperator, Number, Settings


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
        workers: Number = None,
        servers: Number = None,
        scheduler: Settings = None,
        server: Settings = None,
        worker: Settings = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.workers, self.servers = workers, servers
        self.scheduler, self.server, self.worker = scheduler, server, worker
