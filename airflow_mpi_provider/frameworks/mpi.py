"""MPI: one launcher runs mpirun, and identical workers host the ranks."""

from dataclasses import replace
from typing import Annotated, Literal

from airflow_mpi_provider.frameworks.base import Framework, mpirun_plan
from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.job import MpirunSpec, Replicas
from airflow_mpi_provider.job.spec.pod_options import ProgramRole, Role
from airflow_mpi_provider.job.spec.values import Count, any_case


class MPISpec(MpirunSpec):
    kind: Literal["mpi"] = "mpi"
    workers: Replicas = 1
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
