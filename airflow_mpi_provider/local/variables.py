"""The environment of a local job's processes."""

import os
import site

from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.stored.tracking import Attempt
from airflow_mpi_provider.local.installed_mpi import search_path
from airflow_mpi_provider.local.job_folder import JobFolder


class Variables:
    def __init__(self, spec: JobSpec, job_folder: JobFolder, attempt: Attempt) -> None:
        of_checkpoints = spec.checkpoints.variables if spec.checkpoints else {}
        self._job_folder = job_folder
        self._from_airflow = attempt.from_airflow
        self._defaults = {
            **_from_the_worker(),
            "PATH": f"{job_folder.bin}{os.pathsep}{search_path()}",
            "HOME": str(job_folder.home),
            "TMPDIR": str(job_folder.tmp),
            **attempt.context,
            "AIRFLOW_MPI_JOB_ID": attempt.job_id,
            "AIRFLOW_MPI_RESTART": str(attempt.restarts),
            "AIRFLOW_MPI_TRAINING_ID": spec.training_id(attempt),
            "AIRFLOW_MPI_LOCAL_ROOT": str(job_folder.root),
            **{name: job_folder.relocated(path) for name, path in of_checkpoints.items()},
        }

    def of(self, group: Group) -> dict[str, str]:
        return self._defaults | self.given_to(group)

    def given_to(self, group: Group) -> dict[str, str]:
        """The group's ``env_vars``, without those that only a cluster has."""
        given = {}
        for name, variable in group.env_vars.items():
            if variable.in_airflow:
                given[name] = self._from_airflow[variable.in_airflow]
            elif variable.value is not None:
                given[name] = self._job_folder.relocated(variable.value)
        return given


def _from_the_worker() -> dict[str, str]:
    """What the worker's Python needs to find its libraries."""
    found = {}
    if "LD_LIBRARY_PATH" in os.environ:
        found["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]
    if site.ENABLE_USER_SITE:
        found["PYTHONUSERBASE"] = site.getuserbase()
    return found
