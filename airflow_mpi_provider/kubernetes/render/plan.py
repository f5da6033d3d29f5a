"""What rendering yields."""

import base64
from dataclasses import dataclass
from typing import Any

from airflow_mpi_provider.job.stored.tracking import Record

Manifest = dict[str, Any]

_HIDDEN = "hidden"
# The placeholder in ``data`` is base64, so that the manifest stays valid.
_PLACEHOLDERS = {"data": base64.b64encode(_HIDDEN.encode()).decode(), "stringData": _HIDDEN}
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_CONFIGURATION = {
    "": ("ConfigMap", "Secret", "Service", "ServiceAccount"),
    "rbac.authorization.k8s.io": ("Role", "RoleBinding"),
}


def only_configures(api_version: str, kind: str) -> bool:
    """Whether a manifest's extra object may be updated, and deleted with its jobs. Others may hold data."""
    return kind in _CONFIGURATION.get(api_version.rpartition("/")[0], ())


@dataclass(frozen=True)
class Plan:
    """The objects of one attempt, in the order of their creation."""

    root: Manifest
    record: Record
    children: tuple[Manifest, ...] = ()
    """Each is given an owner reference to the root, so that one delete removes everything."""
    shared: tuple[Manifest, ...] = ()
    """Objects that stood beside a manifest. They keep their names; see `only_configures`."""
    release: bool = False
    """The root is a suspended batch Job, to be resumed once its children exist."""
    avoids_default_queue: bool = False
    """Kueue would put each of the plan's Jobs into the namespace's default queue, apart from the others."""
    blockers: tuple[Manifest, ...] = ()
    """They keep the job off the nodes that have failed it, and are created before all else."""
    notes: tuple[str, ...] = ()
    """What the log is to say about it."""

    @property
    def manifests(self) -> tuple[Manifest, ...]:
        return (self.root, *self.shared, *self.children)

    def shown(self) -> list[Manifest]:
        """The manifests as they may be shown in a log, an XCom or a terminal."""
        return [
            _hidden(manifest) if manifest["kind"] == "Secret" else manifest for manifest in self.manifests
        ]

    @property
    def kept(self) -> tuple[Manifest, ...]:
        """The shared objects that we create if they are absent, and never own, update or delete."""
        return tuple(each for each in self.shared if not only_configures(each["apiVersion"], each["kind"]))


def _hidden(secret: Manifest) -> Manifest:
    """A copy of a Secret with placeholders for its values."""
    hidden = dict(secret)
    for key, placeholder in _PLACEHOLDERS.items():
        if secret.get(key):
            hidden[key] = dict.fromkeys(secret[key], placeholder)
    metadata = secret["metadata"]
    if _LAST_APPLIED in metadata.get("annotations", {}):
        annotations = metadata["annotations"] | {_LAST_APPLIED: _HIDDEN}
        hidden["metadata"] = metadata | {"annotations": annotations}
    return hidden
