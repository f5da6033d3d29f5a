"""The facts in which kinds of job differ. Code above this layer reads them instead of branching on a kind."""

from dataclasses import dataclass
from typing import Literal

KindName = Literal["mpi", "chainer", "mxnet"]
KUBEFLOW_GROUP = "kubeflow.org"


@dataclass(frozen=True)
class Kind:
    name: KindName
    api_kind: str
    plural: str
    versions: tuple[str, ...]
    """The versions that can be rendered, best first."""
    container: str
    """The main container's name."""
    lead: str
    """The role of the pod that starts the program. Natively, its Job is the root of all other objects."""
    deciding: tuple[str, ...]
    """Roles whose every pod must exit with 0 for the job to succeed. Their output is the job's log."""
    idle: tuple[str, ...]
    """Roles that only host ranks, and so never end of their own accord."""
    controller_label: str
    """The label in which the kind's controller puts the job's name on pods."""


_TRAINING_LABEL = "training.kubeflow.org/job-name"

KINDS: dict[KindName, Kind] = {
    "mpi": Kind(
        name="mpi",
        api_kind="MPIJob",
        plural="mpijobs",
        versions=("v2beta1", "v1"),
        container="main",
        lead="launcher",
        deciding=("launcher",),
        idle=("worker",),
        controller_label=_TRAINING_LABEL,
    ),
    "chainer": Kind(
        name="chainer",
        api_kind="ChainerJob",
        plural="chainerjobs",
        versions=("v1alpha1",),
        container="chainer",
        lead="master",
        deciding=("master",),
        idle=("worker",),
        controller_label="chainerjob.kubeflow.org/name",
    ),
    "mxnet": Kind(
        name="mxnet",
        api_kind="MXJob",
        plural="mxjobs",
        versions=("v1",),
        container="mxnet",
        lead="scheduler",
        deciding=("scheduler", "worker"),
        idle=(),
        controller_label=_TRAINING_LABEL,
    ),
}
