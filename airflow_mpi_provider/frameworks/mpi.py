"""MPI: one launcher runs mpirun, and identical workers host the ranks."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal

from airflow_mpi_provider.frameworks import min_workers
from airflow_mpi_provider.frameworks.base import Framework, mpirun_plan
from airflow_mpi_provider.job.spec.command_line import literal_ranks
from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.job import MpirunSpec, Replicas
from airflow_mpi_provider.job.spec.pod_options import ProgramRole, Role
from airflow_mpi_provider.job.spec.problems import Problem
from airflow_mpi_provider.job.spec.values import Count, any_case


class MPISpec(MpirunSpec):
    kind: Literal["mpi"] = "mpi"
    workers: Replicas = 1
    min_workers: Count | None = None
    slots_per_worker: Count | None = None
    mpi_implementation: Annotated[
        Literal["OpenMPI", "MPICH", "Intel"], any_case("OpenMPI", "MPICH", "Intel")
    ] = "OpenMPI"
    launcher: ProgramRole | None = None
    worker: Role | None = None

    roles = ("launcher", "worker")
    counts = ("workers", "slots_per_worker")
    optional_count = "workers"

    @property
    def implementation(self) -> str:
        return self.mpi_implementation

    @property
    def optional_workers(self) -> int:
        return min_workers.optional_workers(self.workers, self.min_workers)

    def problems(self) -> Iterator[Problem]:
        yield from super().problems()
        yield from min_workers.problems(self, self.workers, self.min_workers)
        line = self.launch_line or ("mpirun", *self.mpirun_args)
        if self.optional_workers and not self.manifest and (ranks := literal_ranks(line)):
            text = (
                f"the launcher's line asks for {ranks} ranks, however many workers there are. "
                "Remove -np so that every slot gets a rank, or give it $AIRFLOW_MPI_NP in a shell line"
            )
            yield Problem("min_workers", text, self.sizes)

    def groups(self) -> tuple[Group, ...]:
        launcher = self._group("launcher", computes=False, mounts=False).with_role(self.launcher)
        worker = self._group("worker", computes=True).with_role(self.worker).with_slots(self.slots_per_worker)
        launcher = replace(launcher, program=self.launch_line)
        worker = replace(worker, replicas=self.workers)
        launcher, *workers = self._on_templates((launcher, [self.launcher]), (worker, [self.worker]))
        if self.manifest and self.manifest.lead_computes(launcher):
            launcher = replace(launcher, slots=worker.slots)
        return (launcher, *workers)


MPI = Framework(
    name="mpi",
    spec=MPISpec,
    launch_plan=mpirun_plan,
    container="main",
    lead="launcher",
    peer_names="the hostfile that mpirun gets",
    can_retry_pods=True,
)
