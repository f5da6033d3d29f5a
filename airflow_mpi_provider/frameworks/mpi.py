"""MPI: one launcher runs mpirun, and identical workers host the ranks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from airflow_mpi_provider.frameworks.mpirun import HOSTFILE, MpirunFramework
from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.job import MpirunSpec, Replicas
from airflow_mpi_provider.job.spec.pod_options import ProgramRole, Role
from airflow_mpi_provider.job.spec.values import Count, any_case
from airflow_mpi_provider.kubernetes.render import wrapper
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.pods import Pods, env_entries

_NO_GPUS = {"NVIDIA_VISIBLE_DEVICES": "", "NVIDIA_DRIVER_CAPABILITIES": ""}
"""CUDA images ask for all of the node's GPUs, and get them unless the pod has some of its own."""
_SSH_OPTIONS = {
    "OpenMPI": "OMPI_MCA_plm_rsh_args",
    "Intel": "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS",
    "MPICH": "HYDRA_LAUNCH_EXTRA_ARGS",
}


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
        no_gpus = {} if launcher.group.slots or has_gpus else _NO_GPUS
        launcher.default_env(no_gpus)
        spec = context.spec
        assert isinstance(spec, MPISpec)
        if spec.manifest is None:
            return
        if spec.manifest.uses_sshd:
            launcher.default_env({_SSH_OPTIONS[spec.implementation]: "-o ConnectionAttempts=10"})
            fixed = _v2beta1_variables(spec)
        else:
            # Version v1 does not know which MPI the image has, so it sets Intel's variables too.
            launcher.default_env({"I_MPI_HYDRA_BOOTSTRAP": "ssh", "I_MPI_HYDRA_BOOTSTRAP_EXEC": wrapper.SSH})
            fixed = {"OMPI_MCA_orte_default_hostfile": HOSTFILE}
        # The controllers replace a manifest's values for these. The task's own parameters still stand.
        replaced = {
            name: text for name, text in (fixed | no_gpus).items() if name not in launcher.group.env_vars
        }
        launcher.append_env(env_entries(replaced), sidecars=False)


def _v2beta1_variables(spec: MPISpec) -> dict[str, str]:
    """How mpi-operator tells the launcher of the workers and their slots."""
    slots = str(spec.slots_per_worker or 1)
    if spec.implementation == "Intel":
        return {"I_MPI_HYDRA_HOST_FILE": HOSTFILE, "I_MPI_PERHOST": slots}
    if spec.implementation == "MPICH":
        return {"HYDRA_HOST_FILE": HOSTFILE}
    return {
        "OMPI_MCA_orte_keep_fqdn_hostnames": "true",
        "OMPI_MCA_orte_default_hostfile": HOSTFILE,
        "OMPI_MCA_orte_set_default_slots": slots,
    }


def tell_roles(all_pods: Sequence[Pods]) -> None:
    """Set the variable that mpi-operator does, and that images' entry points read."""
    for pods in all_pods:
        pods.set_env({"K_MPI_JOB_ROLE": pods.group.role})
