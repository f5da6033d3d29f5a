"""MPI: one launcher runs mpirun, and identical workers host the ranks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from airflow_mpi_provider.frameworks.mpirun import MpirunFramework
from airflow_mpi_provider.render.context import RenderContext
from airflow_mpi_provider.render.pods import Pods
from airflow_mpi_provider.spec.groups import Group
from airflow_mpi_provider.spec.job import MpirunSpec, Replicas
from airflow_mpi_provider.spec.pod_options import ProgramRole, Role
from airflow_mpi_provider.spec.values import Count, any_case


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
        launcher, worker = replace(launcher, program=self.launch_line), replace(worker, replicas=self.workers)
        launcher, *workers = self._on_templates((launcher, [self.launcher]), (worker, [self.worker]))
        if self.manifest and self.manifest.lead_computes(launcher):
            launcher = replace(launcher, slots=worker.slots)
        return (launcher, *workers)


class MPI(MpirunFramework):
    name = "mpi"
    spec = MPISpec
    container = "main"
    lead = "launcher"
    success_roles = ("launcher",)

    def configure_native(self, context: RenderContext, all_pods: Sequence[Pods]) -> None:
        tell_roles(all_pods)
        launcher = all_pods[0]
        has_gpus = any("gpu" in name for name in launcher.main.get("resources", {}).get("limits", {}))
        if not launcher.group.slots and not has_gpus:
            # CUDA images ask for all of the node's GPUs, and get them unless the pod has some of its own.
            launcher.default_env({"NVIDIA_VISIBLE_DEVICES": "", "NVIDIA_DRIVER_CAPABILITIES": ""})


def tell_roles(all_pods: Sequence[Pods]) -> None:
    """Set the variable that mpi-operator does, and that images' entry points read."""
    for pods in all_pods:
        pods.set_env({"K_MPI_JOB_ROLE": pods.group.role})
