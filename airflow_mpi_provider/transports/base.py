"""What a transport provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from airflow_mpi_provider.render.context import RenderContext
from airflow_mpi_provider.render.plan import Manifest
from airflow_mpi_provider.render.pods import Pods
from airflow_mpi_provider.spec.job import Ssh


@dataclass(frozen=True)
class Setup:
    """What a transport adds to a job, beyond its changes to the pods."""

    settings: Mapping[str, str | int | bool] = field(default_factory=dict)
    """Variables of our scripts."""
    files: Mapping[str, str] = field(default_factory=dict)
    """Entries of the scripts' ConfigMap."""
    objects: Sequence[Manifest] = ()


class Transport(ABC):
    uses_sshd: ClassVar[bool]
    """Workers need an SSH server. Otherwise they only have to stay alive."""
    lead_variables: ClassVar[Mapping[str, str]] = {}
    """What Open MPI's mpirun must be told about this transport."""

    @abstractmethod
    def configure(self, context: RenderContext, all_pods: Sequence[Pods], options: Ssh) -> Setup:
        """Prepare the pods, whose commands have been wrapped. The lead's come first."""
