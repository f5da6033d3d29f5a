"""What rendering yields, and what it is aimed at."""

from dataclasses import dataclass
from typing import Any, Literal

Manifest = dict[str, Any]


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
    """Objects that stood beside a manifest. They keep their names and go with the last job that uses them."""
    release: bool = False
    """The root is a suspended batch Job, to be resumed once its children exist."""

    @property
    def manifests(self) -> tuple[Manifest, ...]:
        return (self.root, *self.shared, *self.children)
