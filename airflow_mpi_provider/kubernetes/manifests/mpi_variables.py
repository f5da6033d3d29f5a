"""The variables that an MPIJob's controller gives its pods, for a job that runs without it."""

from collections.abc import Sequence

from airflow_mpi_provider.frameworks.mpi import MPISpec
from airflow_mpi_provider.job.launch_plan import HOSTFILE
from airflow_mpi_provider.kubernetes.controllers.mpi_operator import tell_roles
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


def set_variables(context: RenderContext, all_pods: Sequence[Pods]) -> None:
    spec = context.spec
    assert isinstance(spec, MPISpec)
    tell_roles(all_pods)
    launcher = all_pods[0]
    has_gpus = any("gpu" in name for name in launcher.main.get("resources", {}).get("limits", {}))
    no_gpus = {} if launcher.group.slots or has_gpus else _NO_GPUS
    launcher.default_env(no_gpus)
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
    replaced = {name: text for name, text in (fixed | no_gpus).items() if name not in launcher.group.env_vars}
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
