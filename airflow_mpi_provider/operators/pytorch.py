"""The operator for PyTorch jobs."""

from collections.abc import Sequence
from typing import Any

from airflow_mpi_provider.operators.base import BaseTrainingJobOperator, Number, Settings


class PyTorchJobOperator(BaseTrainingJobOperator):
    """Runs ``command`` on every rank of ``workers`` pods, with the variables that torchrun would set.

    A ``command`` that is itself torchrun runs once in each pod. See `BaseTrainingJobOperator` for what all
    kinds share.
    """

    kind = "pytorch"
    job_fields = (*BaseTrainingJobOperator.job_fields, "workers", "slots_per_worker", "worker")
    template_fields: Sequence[str] = job_fields

    def __init__(
        self,
        *,
        workers: Number = None,
        slots_per_worker: Number = None,
        worker: Settings = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.workers, self.slots_per_worker, self.worker = workers, slots_per_worker, worker
