"""What a transport provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from airflow_mpi_provider.job.spec.job import Ssh
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods


@dataclass(frozen=True)
class Setup:
    """What a transport adds to a job, beyond its changes to the pods."""

    settings: Mapping[str, str | int | bool] = field(default_factory=dict)
    """Variables of our scripts."""
    files: Mapping[str, str] = field(default_factory=dict)
    """Entries of the scripts' ConfigMap."""
    objects: Sequence[Manifest] = ()


class Transport(ABC):
    name: ClassVar[str]
    uses_sshd: ClassVar[bool]
    """Workers need an SSH server. Otherwise they only have to stay alive."""
    lead_variables: ClassVar[Mapping[str, str]] = {}
    """What Open MPI's mpirun must be told about this transport."""

    @abstractmethod
    def configure(self, context: RenderContext, all_pods: Sequence[Pods], options: Ssh) -> Setup:
        """Prepare the pods, whose commands have been wrapped. The lead's come first."""


@dataclass(frozen=True)
class Network:
    """How a controller lets a job's pods find and reach each other."""

    transport: Transport
    """The one that needs no Python."""
    hostfile: str | None = None
    """Where the controller writes the hostfile. With None, we make one."""
    restarts_workers: bool = False
    """The controller replaces a worker that ends, so workers must not end with the lead."""
    lists_pods: bool = False
    """The job's Service has the ports of `render.dns`."""
    lead_host: str | None = None
    """The lead's name in DNS, from ``{name}``, ``{lead}`` and ``{domain}``. The agent's workers need one."""
    index_label: str = ""
    """The label by which a pod knows its index."""
    replaces_workers: bool = False
    """A lost worker can be given a successor while the other pods stay."""
    supplied_variables: tuple[str, ...] = ()
    """The controller itself sets the variables whose names start with one of these."""
