"""A set of identical pods, with every level of parameters merged."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import TypeVar

from airflow_mpi_provider.job.spec.pod_options import Mount, PodOptions, Role, Variable
from airflow_mpi_provider.job.spec.quantities import Resources

T = TypeVar("T")


class Entrypoint(Enum):
    """How a manifest's main container starts without its own controller."""

    WRAPPED = auto()
    """Its command runs under our script; a worker's is its sshd."""
    UNTOUCHED = auto()
    """Only its image knows what it runs."""
    OURS = auto()
    """A worker for which the controller would have chosen the command."""
    BESIDE = auto()
    """A worker that idles until its controller's ``kubectl exec``: our sshd runs beside its command."""
    POST_START = auto()
    """The same, where only the image knows the command: a postStart hook starts our sshd."""


@dataclass(frozen=True)
class Group:
    name: str = ""
    """Distinct within the job, and starting with the role: ``launcher``, ``worker-gpu``, ``server-9``."""
    role: str = ""
    replicas: int = 1
    first_index: int = 0
    """Where a role is split into groups, the index of this group's first pod."""
    separate_jobs: bool = False
    """Natively each pod gets a Job of its own, since one template for all cannot describe them."""
    slots: int = 0
    """Ranks per pod; 0 for a pod that hosts none."""
    image: str | None = None
    """None leaves it to ``pod.template``."""
    program: tuple[str, ...] = ()
    """The role's own command line: a hand-written mpirun line, or what an MXNet role runs."""
    line: tuple[str, ...] = ()
    """The command line of a manifest's container, with what parameters replace in it."""
    entrypoint: Entrypoint | None = None
    restarts: bool = False
    """The kubelet restarts its containers when they fail."""
    env_vars: dict[str, Variable] = field(default_factory=dict)
    resources: Resources = field(default_factory=Resources)
    mounts: dict[str, Mount] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    pod: PodOptions = field(default_factory=PodOptions)

    @property
    def indexes(self) -> range:
        """Of its pods, within their role."""
        return range(self.first_index, self.first_index + self.replicas)

    @property
    def hosts_ranks(self) -> bool:
        """Otherwise its pod only starts them."""
        return self.slots > 0 or self.role != "launcher"

    def with_role(self, role: Role | None) -> "Group":
        """This group with a role's settings on top."""
        if role is None:
            return self
        given = role.model_fields_set
        pod = {key: getattr(role, key) for key in PodOptions.model_fields if key in given}
        return replace(
            self,
            image=role.image or self.image,
            env_vars=by_key(self.env_vars, role.env_vars, "env_vars" in given),
            resources=(role.resources or Resources()) if "resources" in given else self.resources,
            mounts=by_key(self.mounts, role.mounts, "mounts" in given),
            labels=by_key(self.labels, role.labels, "labels" in given),
            annotations=by_key(self.annotations, role.annotations, "annotations" in given),
            pod=self.pod.model_copy(update=pod),
        )

    def with_slots(self, slots: int | None) -> "Group":
        return replace(self, slots=slots or self.resources.devices or 1)


def by_key(under: dict[str, T], over: dict[str, T | None] | None, given: bool = True) -> dict[str, T]:
    if over is None:
        return {} if given else under
    return {key: value for key, value in {**under, **over}.items() if value is not None}
