"""What rendering yields, and what it is aimed at."""

from dataclasses import dataclass
from typing import Any, Literal

Manifest = dict[str, Any]

_CONFIGURATION = {
    "": ("ConfigMap", "Secret", "Service", "ServiceAccount"),
    "rbac.authorization.k8s.io": ("Role", "RoleBinding"),
}


def only_configures(api_version: str, kind: str) -> bool:
    """Whether an object beside a manifest may be updated, and go with its jobs. Any other may hold data."""
    return kind in _CONFIGURATION.get(api_version.rpartition("/")[0], ())


@dataclass(frozen=True)
class Target:
    backend: Literal["kubeflow", "native"]
    namespace: str
    api_version: str | None = None
    """For ``kubeflow``, a version such as ``v2beta1``; None is the kind's best."""


@dataclass(frozen=True)
class Plan:
    """The objects of one attempt, in the order of their creation."""

    root: Manifest
    children: tuple[Manifest, ...] = ()
    """Each is given an owner reference to the root, so that one delete removes everything."""
    shared: tuple[Manifest, ...] = ()
    """Objects that stood beside a manifest. They keep their names; see `only_configures`."""
    release: bool = False
    """The root is a suspended batch Job, to be resumed once its children exist."""

    @property
    def manifests(self) -> tuple[Manifest, ...]:
        return (self.root, *self.shared, *self.children)

    @property
    def kept(self) -> tuple[Manifest, ...]:
        """The shared objects that we create if they are absent, and never own, update or delete."""
        return tuple(each for each in self.shared if not only_configures(each["apiVersion"], each["kind"]))
