"""The MPI that is installed on this machine, and how to keep its ranks here."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.job.spec.command_line import with_hydra_tags

_LOOPBACK = "lo"


def search_path() -> str:
    """The worker's PATH, behind the programs of its Python: an environment need not have been activated."""
    folders = (str(Path(sys.executable).parent), sysconfig.get_path("scripts"), *os.get_exec_path())
    return os.pathsep.join(dict.fromkeys(filter(None, folders)))


@dataclass(frozen=True)
class Mpi:
    mpirun: str
    implementation: Literal["OpenMPI", "MPICH"]
    """Intel MPI is started like MPICH."""

    @classmethod
    def installed(cls) -> "Mpi":
        mpirun = shutil.which("mpirun", path=search_path())
        if mpirun is None:
            raise InvalidJobError(
                'backend="local" needs MPI on this machine, and there is no mpirun. '
                "Install it with: pip install 'airflow-mpi-provider[local]'"
            )
        # Distributions install several MPIs in one folder, and choose between them with links.
        program = Path(mpirun).resolve()
        open_mpi = "hydra" not in program.name and program.with_name("ompi_info").exists()
        return cls(mpirun, "OpenMPI" if open_mpi else "MPICH")

    def tagging(self, options: Sequence[str]) -> tuple[str, ...]:
        """These options of mpirun, and the one that puts the rank before each line."""
        return ("--tag-output", *options) if self.implementation == "OpenMPI" else with_hydra_tags(options)

    def hostfile(self, slots: int) -> str:
        return f"localhost slots={slots}\n" if self.implementation == "OpenMPI" else f"localhost:{slots}\n"

    def variables(self, hostfile: Path, tmp: Path) -> dict[str, str]:
        """These are variables, not options, so that they also reach an mpirun line that the user wrote."""
        if self.implementation == "MPICH":
            return {
                "HYDRA_HOST_FILE": str(hostfile),
                "HYDRA_LAUNCHER": "fork",
                "HYDRA_IFACE": _LOOPBACK,
                "UCX_TLS": "self,sm",
                "FI_TCP_IFACE": _LOOPBACK,
                "FI_SOCKETS_IFACE": _LOOPBACK,
            }
        return {
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_btl": "self,vader",
            # In /dev/shm, the segments of ranks that were killed would stay.
            "OMPI_MCA_btl_vader_backing_directory": str(tmp),
            # There may be more ranks than cores, and other jobs beside this one.
            "OMPI_MCA_mpi_yield_when_idle": "1",
            "OMPI_MCA_hwloc_base_binding_policy": "none",
            "OMPI_MCA_orte_default_hostfile": str(hostfile),
            "OMPI_MCA_oob_tcp_if_include": "127.0.0.0/8",
            "PRTE_MCA_hwloc_default_binding_policy": "none",
            "PRTE_MCA_prte_default_hostfile": str(hostfile),
        }
