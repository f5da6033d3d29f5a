"""How each MPI's mpirun is told, without arguments, of the hostfile and our ssh, and to tag ranks' output."""

from airflow_mpi_provider.render.wrapper import SSH

NO_WORKER_IS_LOCAL = {"OMPI_MCA_if_base_do_not_resolve": "1", "HYDRA_LAUNCHER_AUTOFORK": "0"}
"""On a node's network, mpirun would mistake a worker at its own address for itself, and run its ranks."""


def mpi_variables(implementation: str, hostfile: str, slots: int, *, by_ssh: bool) -> dict[str, str]:
    if implementation == "MPICH":
        return {
            "HYDRA_HOST_FILE": hostfile,
            "HYDRA_LAUNCHER": "ssh",
            "HYDRA_LAUNCHER_EXEC": SSH,
            # Hydra would lay the lead's whole environment over each rank's own.
            "HYDRA_ENV": "none",
        }
    if implementation == "Intel":
        return {
            "I_MPI_HYDRA_HOST_FILE": hostfile,
            "I_MPI_PERHOST": str(slots),
            "I_MPI_HYDRA_BOOTSTRAP": "ssh",
            "I_MPI_HYDRA_BOOTSTRAP_EXEC": SSH,
        }
    # Open MPI 4 reads OMPI_MCA_*, and 5 reads PRTE_MCA_*.
    variables = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_orte_default_hostfile": hostfile,
        "OMPI_MCA_orte_keep_fqdn_hostnames": "true",
        "OMPI_MCA_orte_set_default_slots": str(slots),
        "OMPI_MCA_orte_tag_output": "1",
        "OMPI_MCA_plm_rsh_agent": SSH,
        # Each pod takes the node's cores for its own, so pods on one node would all bind to the first.
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "PRTE_MCA_prte_default_hostfile": hostfile,
        "PRTE_MCA_prte_keep_fqdn_hostnames": "true",
        "PRTE_MCA_plm_ssh_agent": SSH,
        "PRTE_MCA_hwloc_default_binding_policy": "none",
    }
    # Only the lead has kubectl.
    alone = {"OMPI_MCA_plm_rsh_no_tree_spawn": "1", "PRTE_MCA_plm_ssh_no_tree_spawn": "1"}
    return variables if by_ssh else variables | alone
