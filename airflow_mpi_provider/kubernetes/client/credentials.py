"""How to reach a cluster, and who we are there."""

import base64
import math
import os
import ssl
import tempfile
import threading
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote, urlsplit

import yaml

from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.kubernetes.client import exec_plugin

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_IMPORTING = threading.Lock()


@dataclass(frozen=True)
class ClusterConfig:
    """The fields of an Airflow ``kubernetes`` connection. Equal configurations share one client."""

    in_cluster: bool = False
    kube_config_path: str | None = None
    kube_config: str | None = field(default=None, repr=False)
    cluster_context: str | None = None
    namespace: str | None = None
    disable_verify_ssl: bool = False
    disable_tcp_keepalive: bool = False
    source: str = "the default kubeconfig"
    """What to call this configuration in messages."""


@dataclass(frozen=True)
class Credentials:
    host: str
    namespace: str
    tls: ssl.SSLContext
    server_name: str | None
    proxy: str | None = field(repr=False)
    headers: tuple[tuple[str, str], ...] = field(repr=False)
    has_certificate: bool
    expires_at: float


@dataclass(frozen=True, repr=False)
class _Entry:
    """A cluster or a user of a kubeconfig, and the folder that its paths are relative to."""

    fields: dict[str, Any]
    folder: Path = Path()

    def read(self, key: str) -> bytes | None:
        """A certificate or a key, given inline or by its path."""
        if inline := self.fields.get(f"{key}-data"):
            return base64.b64decode(inline)
        return (self.folder / self.fields[key]).read_bytes() if self.fields.get(key) else None


@dataclass(frozen=True, repr=False)
class _Context:
    cluster: _Entry
    user: _Entry
    namespace: str | None
    authorization: str | None


def log_in(config: ClusterConfig) -> Credentials:
    """Read the configuration afresh, running its exec plugin if it has one. This blocks."""
    # Slow to import, so kept off the event loop; and circular, so two threads at once see half of it.
    with _IMPORTING:
        import kubernetes.config  # noqa: F401

    named = config.kube_config or config.kube_config_path
    in_pod = "KUBERNETES_SERVICE_HOST" in os.environ and _OWN_NAMESPACE.exists()
    try:
        context = _own_account(config) if config.in_cluster or (in_pod and not named) else _kubeconfig(config)
        return _credentials(config, context)
    except ClusterError:
        raise
    except Exception as error:
        # The loader's and the parser's messages quote the configuration, tokens included.
        raise ClusterError(
            f"Cannot log in with {config.source}: it is not a usable Kubernetes configuration "
            f"({type(error).__name__}). Check that `kubectl` works with it."
        ) from None


def _credentials(config: ClusterConfig, context: _Context) -> Credentials:
    cluster, user, authorization = context.cluster, context.user, context.authorization
    host = cluster.fields["server"].rstrip("/")
    proxy = _proxy(host, cluster.fields.get("proxy-url"), config.source)
    certificate, key, expires_at = user.read("client-certificate"), user.read("client-key"), math.inf
    if user.fields.get("exec") and not authorization:
        issued = exec_plugin.run(user.fields["exec"], cluster.fields, user.folder, config.source)
        authorization, expires_at = issued.token and f"Bearer {issued.token}", issued.expires_at
        if issued.certificate:
            certificate, key = issued.certificate.encode(), issued.key.encode()
    headers = [("Authorization", authorization.strip())] if authorization else []
    verify = not (config.disable_verify_ssl or cluster.fields.get("insecure-skip-tls-verify"))
    return Credentials(
        host=host,
        namespace=config.namespace or context.namespace or "default",
        tls=_tls(cluster.read("certificate-authority"), certificate, key, verify=verify),
        server_name=cluster.fields.get("tls-server-name") or None,
        proxy=proxy,
        headers=(*headers, *_impersonation(user.fields)),
        has_certificate=bool(certificate),
        expires_at=expires_at,
    )


def _own_account(config: ClusterConfig) -> _Context:
    from kubernetes.client import Configuration
    from kubernetes.config import load_incluster_config

    if "KUBERNETES_SERVICE_HOST" not in os.environ:
        raise ClusterError(f"Cannot log in with {config.source}: in_cluster is set, but this is no pod.")
    settings = Configuration()
    load_incluster_config(settings)
    cluster = _Entry({"server": settings.host, "certificate-authority": settings.ssl_ca_cert})
    return _Context(cluster, _Entry({}), _OWN_NAMESPACE.read_text().strip(), _authorization(settings))


def _kubeconfig(config: ClusterConfig) -> _Context:
    from kubernetes.config import kube_config

    if config.kube_config:
        document, persist = kube_config.ConfigNode("kubeconfig", yaml.safe_load(config.kube_config)), None
    else:
        paths = config.kube_config_path or os.environ.get("KUBECONFIG") or "~/.kube/config"
        merger = kube_config.KubeConfigMerger(paths)
        if merger.config is None:
            raise ClusterError(
                f"Cannot log in with {config.source}: there is no kubeconfig at {paths}. "
                "Set KUBECONFIG, or give the Airflow connection in_cluster, kube_config_path or kube_config."
            )
        document, persist = merger.config, merger.save_changes
    contexts = [context["name"] for context in document["contexts"]]
    if config.cluster_context and config.cluster_context not in contexts:
        raise ClusterError(
            f"Cannot log in with {config.source}: it has no context {config.cluster_context!r}, "
            f"only {', '.join(contexts)}."
        )
    chosen = config.cluster_context or document["current-context"]
    context = document["contexts"].get_with_name(chosen).value["context"]

    def entry(section: str) -> _Entry:
        entries = document[f"{section}s"] if document.safe_get(f"{section}s") else None
        node = entries and entries.get_with_name(context.get(section), safe=True)
        if not node:
            return _Entry({})
        return _Entry(node.value.get(section) or {}, Path(node.path).parent if node.path else Path())

    user = entry("user")
    return _Context(entry("cluster"), user, context.get("namespace"), _user_authorization(user, persist))


def _user_authorization(user: _Entry, persist: Callable[[], None] | None) -> str | None:
    """From a token, a token file, a password or an auth provider.

    The loader is shown nothing else. It would keep keys in files that the whole process shares, and go on
    as an anonymous user when an exec plugin fails.
    """
    from kubernetes.client import Configuration
    from kubernetes.config.kube_config import KubeConfigLoader

    document = {
        "contexts": [{"name": "only", "context": {"cluster": "only", "user": "only"}}],
        "clusters": [{"name": "only", "cluster": {}}],
        "users": [{"name": "only", "user": {k: v for k, v in user.fields.items() if k != "exec"}}],
    }
    settings = Configuration()
    loader = KubeConfigLoader(document, "only", config_base_path=str(user.folder), config_persister=persist)
    loader.load_and_set(settings)
    return _authorization(settings)


def _authorization(settings: Any) -> str | None:
    # The key is "authorization" up to version 35 of the client.
    return cast(str | None, settings.api_key.get("BearerToken") or settings.api_key.get("authorization"))


def _impersonation(user: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, header in (("as", "Impersonate-User"), ("as-uid", "Impersonate-Uid")):
        if user.get(key):
            yield header, str(user[key])
    for group in user.get("as-groups") or ():
        yield "Impersonate-Group", str(group)
    for key, values in (user.get("as-user-extra") or {}).items():
        for value in values:
            yield f"Impersonate-Extra-{quote(key, safe='')}", str(value)


def _proxy(host: str, configured: str | None, source: str) -> str | None:
    """Chosen here, since each version of the client reads other variables, and most ignore ``proxy-url``."""
    from kubernetes.client.rest import should_bypass_proxies

    variables = urllib.request.getproxies()
    proxy = configured or variables.get(urlsplit(host).scheme) or variables.get("all")
    if not proxy or should_bypass_proxies(host, variables.get("no", "")):
        return None
    address = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    if address.scheme not in ("http", "https"):
        raise ClusterError(
            f"Cannot log in with {source}: {'its proxy-url' if configured else 'the environment'} names a "
            f"{address.scheme} proxy, and only http and https proxies are supported. Use one of those, or "
            "put the cluster's host in NO_PROXY."
        )
    # A bad port raises here, where the message cannot quote the proxy's password.
    if not address.hostname or address.port == 0:
        raise ValueError("not a proxy's address")
    return address.geturl()


def _tls(
    authority: bytes | None, certificate: bytes | None, key: bytes | None, *, verify: bool
) -> ssl.SSLContext:
    tls = ssl.create_default_context(cadata=authority.decode("ascii", "ignore") if authority else None)
    # Python 3.13 turned on checks that the certificates of many clusters fail, and that kubectl omits.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not verify:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    if certificate:
        # ssl reads a key only from a file.
        with tempfile.NamedTemporaryFile(buffering=0) as chain:
            chain.write(certificate + b"\n" + (key or b""))
            tls.load_cert_chain(chain.name)
    return tls
