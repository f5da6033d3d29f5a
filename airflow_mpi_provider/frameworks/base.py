"""What a framework provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.job import JobSpec, MpirunSpec
from airflow_mpi_provider.job.stored.tracking import Record
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods
from airflow_mpi_provider.kubernetes.transports.base import Network as Network


class Machine(Protocol):
    """What the local back end can do for a framework."""

    def free_port(self) -> int: ...

    def run(
        self,
        group: Group,
        index: int,
        variables: Mapping[str, str],
        defaults: Mapping[str, str] = {},
        rank: int | None = None,
    ) -> None:
        """Run the group's program, in place of one of its pods or as one rank."""

    def mpirun(self, spec: MpirunSpec) -> None:
        """Run all ranks under the installed MPI, in place of the lead's pod."""


class Framework(ABC):
    name: ClassVar[str]
    """The ``kind`` of job files, labels and return values."""
    spec: ClassVar[type[JobSpec]]
    container: ClassVar[str]
    """The main container's name."""
    lead: ClassVar[str]
    """The role of the pod that starts the program. Natively, its Job is the root of all other objects."""
    success_roles: ClassVar[tuple[str, ...]]
    """Roles whose every pod must exit with 0 for the job to succeed. Their output is the job's log."""
    host_roles: ClassVar[tuple[str, ...]] = ()
    """Roles that only host ranks, and never end by themselves. The lead prints their ranks' output."""
    lead_hosts_ranks: ClassVar[bool] = False
    can_retry_pods: ClassVar[bool] = True
    """Without its own controller, a job can go on after one of its pods has been started again."""
    peer_names: ClassVar[str]
    """Where a program finds the names of the other pods, for messages."""

    def for_job(self, record: Record) -> "Framework":
        """The framework as that job's pods run it, where there is more than one way."""
        return self

    def uses_agent(self, spec: Any, network: Network) -> bool:
        """Whether the agent may supervise this job's ranks."""
        return False

    @abstractmethod
    def configure(self, context: RenderContext, all_pods: Sequence[Pods], network: Network) -> list[Manifest]:
        """Give the pods their commands and variables, and return the objects that those need."""

    def configure_native(self, context: RenderContext, all_pods: Sequence[Pods]) -> None:  # noqa: B027
        """Then, where there is no controller for this framework, do what that would do to the pods."""

    @abstractmethod
    def run_locally(self, spec: Any, machine: Machine) -> None:
        """Start a job of this framework's ``spec`` as processes."""
