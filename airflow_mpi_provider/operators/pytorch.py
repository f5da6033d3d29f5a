"""The operator for PyTorch jobs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from airflow_mpi_provider.operators.base import BaseTrainingJobOperator, job_fields_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from airflow_mpi_provider.operators import parameters as types


class PyTorchJobOperator(BaseTrainingJobOperator):
    """Runs ``command`` on every rank of ``workers`` pods, with the variables that torchrun would set.

    A ``command`` that starts a launcher, such as torchrun, runs once in each pod. See
    `BaseTrainingJobOperator` for what all kinds share.
    """

    kind = "pytorch"

    def __init__(
        self,
        *,
        workers: "types.Workers" = None,
        min_workers: "types.MinWorkers" = None,
        slots_per_worker: "types.SlotsPerWorker" = None,
        worker: "types.Worker" = None,
        launch: "types.Launch" = None,
        independent_ranks: "types.IndependentRanks" = None,
        **kwargs: "Unpack[types.Shared]",
    ) -> None:
        super().__init__(**kwargs)
        self.workers = workers
        self.min_workers = min_workers
        self.slots_per_worker = slots_per_worker
        self.worker = worker
        self.launch = launch
        self.independent_ranks = independent_ranks

    job_fields = (*BaseTrainingJobOperator.job_fields, *job_fields_of(__init__))
    template_fields: Sequence[str] = job_fields
