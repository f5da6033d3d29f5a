"""Reading a kubeconfig, as far as possible with the official client.

That client merges the files, chooses the context, and turns a token, a token file, a password or an auth
provider into a header. Its loader is not used for the rest, because it would:

- write each inline certificate and key to a file that the whole process shares, and keep it until the exit;
- go on as an anonymous user when an exec plugin fails;
- drop ``proxy-url`` and the impersonation fields.
"""

import base64
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import yaml

from airflow_mpi_provider.exceptions import ClusterError


@dataclass(frozen=True, repr=False)
class Entry:
    """A cluster or a user of a kubeconfig, and the folder that its paths are relative to."""

    fields: dict[str, Any]
    folder: Path = Path()

    def read(self, key: str) -> bytes | None:
        """A certificate or a key, given inline or by its path."""
        if inline := self.fields.get(f"{key}-data"):
            return base64.b64decode(inline)
        if path := self.fields.get(key):
            return (self.folder / str(path)).read_bytes()
        return None


@dataclass(frozen=True, repr=False)
class Context:
    cluster: Entry
    user: Entry
    namespace: str | None
    authorization: str | None
    """The value of the Authorization header, unless it has to come from an exec plugin."""


def from_text(text: str, context_name: str | None, source: str) -> Context:
    """:param source: what to call this configuration in messages."""
    from kubernetes.config.kube_config import ConfigNode

    document = ConfigNode("kubeconfig", yaml.safe_load(text))
    return _context(document, context_name, source, save=None)


def from_files(paths: str | None, context_name: str | None, source: str) -> Context:
    """:param paths: a list in the form of ``KUBECONFIG``. With None, the files are those of ``kubectl``."""
    from kubernetes.config.kube_config import KubeConfigMerger

    paths = paths or os.environ.get("KUBECONFIG") or "~/.kube/config"
    merger = KubeConfigMerger(paths)
    if merger.config is None:
        raise ClusterError(
            f"Cannot log in with {source}: there is no kubeconfig at {paths}. "
            "Set KUBECONFIG, or give the Airflow connection in_cluster, kube_config_path or kube_config."
        )
    return _context(merger.config, context_name, source, save=merger.save_changes)


def authorization_in(settings: Any) -> str | None:
    """The value of the Authorization header in a ``Configuration`` of the official client."""
    # The key is "authorization" up to version 35 of the client.
    return cast(str | None, settings.api_key.get("BearerToken") or settings.api_key.get("authorization"))


def _context(document: Any, name: str | None, source: str, save: Callable[[], None] | None) -> Context:
    """:param save: writes the document back, after an auth provider has renewed its token."""
    from kubernetes.config.kube_config import KubeConfigLoader

    names = [context["name"] for context in document["contexts"]]
    if name and name not in names:
        raise ClusterError(
            f"Cannot log in with {source}: it has no context {name!r}, only {', '.join(names)}."
        )
    context = KubeConfigLoader(document, name or None).current_context["context"]
    cluster = _entry(document, "cluster", context.get("cluster"))
    user = _entry(document, "user", context.get("user"))
    return Context(cluster, user, context.get("namespace"), _authorization(user, save))


def _entry(document: Any, kind: str, name: str | None) -> Entry:
    """The cluster or the user of that name. It is empty if there is none."""
    section = f"{kind}s"
    if not document.safe_get(section):
        return Entry({})
    node = document[section].get_with_name(name, safe=True)
    if not node:
        return Entry({})
    folder = Path(node.path).parent if node.path else Path()
    return Entry(node.value.get(kind) or {}, folder)


def _authorization(user: Entry, save: Callable[[], None] | None) -> str | None:
    from kubernetes.client import Configuration
    from kubernetes.config.kube_config import KubeConfigLoader

    # The loader reads no certificate for a cluster without a server, and is not shown the exec plugin.
    fields = {key: value for key, value in user.fields.items() if key != "exec"}
    document = {
        "contexts": [{"name": "only", "context": {"cluster": "only", "user": "only"}}],
        "clusters": [{"name": "only", "cluster": {}}],
        "users": [{"name": "only", "user": fields}],
    }
    settings = Configuration()
    loader = KubeConfigLoader(document, "only", config_base_path=str(user.folder), config_persister=save)
    loader.load_and_set(settings)
    return authorization_in(settings)
