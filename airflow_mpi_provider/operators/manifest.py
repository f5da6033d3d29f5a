"""The operator for jobs that already have a manifest."""

from collections.abc import Sequence
from typing import Any

from airflow_mpi_provider.operators.base import BaseTrainingJobOperator, Number, Settings


class TrainingJobOperator(BaseTrainingJobOperator):
    """Runs an MPIJob, ChainerJob or MXJob given as a file, YAML text, dict or SDK object.

    Parameters that are given override the manifest. See `BaseTrainingJobOperator` for what all kinds share.
    """

    job_fields = (
        *BaseTrainingJobOperator.job_fields,
        "manifest",
        "workers",
        "slots_per_worker",
        "mpi_implementation",
        "mpirun_args",
        "ssh",
        "launcher",
        "worker",
        "master",
        "worker_sets",
        "servers",
        "scheduler",
        "server",
    )
    template_fields: Sequence[str] = job_fields

    def __init__(
        self,
        *,
        manifest: Any,
        workers: Number = None,
        slots_per_worker: Number = None,
        mpi_implementation: str | None = None,
        mpirun_args: Sequence[Any] | str | None = None,
        ssh: Settings = None,
        launcher: Settings = None,
        worker: Settings = None,
        master: Settings = None,
        worker_sets: Settings = None,
        servers: Number = None,
        scheduler: Settings = None,
        server: Settings = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.manifest = manifest
        self.workers = workers
        self.slots_per_worker = slots_per_worker
        self.mpi_implementation = mpi_implementation
        self.mpirun_args = mpirun_args
        self.ssh = ssh
        self.launcher = launcher
        self.worker = worker
        self.master = master
        self.worker_sets = worker_sets
        self.servers = servers
        self.scheduler = scheduler
        self.server = server
