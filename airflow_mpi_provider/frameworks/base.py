"""What a framework provides: a spec for its parameters, and a launch plan."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from airflow_mpi_provider.job.launch_plan import LaunchPlan, Mpirun, RolePlan, Site, Start
from airflow_mpi_provider.job.spec.job import JobSpec, MpirunSpec


@dataclass(frozen=True)
class Framework:
    name: str
    """The ``kind`` of job files, labels and return values."""
    spec: type[JobSpec]
    launch_plan: Callable[[Any, Site], LaunchPlan]
    """Takes a value of ``spec``."""
    container: str
    """The main container's name."""
    lead: str
    """The role of the job's first pod."""
    peer_names: str
    """Where a program finds the names of the other pods, for messages."""
    lead_is_worker: bool = False
    """``workers`` counts the first pod too."""
    can_retry_pods: bool = False
    """Without its own controller, a job can go on after one of its pods has been started again."""


def mpirun_plan(spec: MpirunSpec, site: Site) -> LaunchPlan:
    """The plan of every framework whose ranks mpirun starts."""
    return LaunchPlan(
        roles={group.name: RolePlan(Start.BY_MPIRUN, ranks=group.slots) for group in spec.groups()},
        mpirun=Mpirun(spec.launch_line, spec.program),
        custom_launcher=not spec.program,
    )
