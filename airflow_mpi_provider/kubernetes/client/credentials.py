"""How to reach a cluster, and who we are there.

The official client reads the service account and, as `kubeconfig` describes, most of a kubeconfig. This
module adds what that client has no means for: a TLS context for aiohttp, the choice of a proxy,
impersonation, and the time at which a credential expires.
"""

import math
import os
import ssl
import tempfile
import threading
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.kubernetes.client import exec_plugin, kubeconfig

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


def log_in(config: ClusterConfig) -> Credentials:
    """Read the configuration afresh, running its exec plugin if it has one. This blocks."""
    # The official client is slow to import, so that is done here and not on the event loop. Its imports are
    # circular, so two threads that import it at once would see half of it.
    with _IMPORTING:
        import kubernetes.config  # noqa: F401

    try:
        return _credentials(config, _context(config))
    except ClusterError:
        raise
    except Exception as error:
        # The loader's and the parser's messages quote the configuration, tokens included.
        raise ClusterError(
            f"Cannot log in with {config.source}: it is not a usable Kubernetes configuration "
            f"({type(error).__name__}). Check that `kubectl` works with it."
        ) from None


def _context(config: ClusterConfig) -> kubeconfig.Context:
    if config.in_cluster:
        return _service_account(config)
    if config.kube_config:
        return kubeconfig.from_text(config.kube_config, config.cluster_context, config.source)
    in_pod = "KUBERNETES_SERVICE_HOST" in os.environ and _OWN_NAMESPACE.exists()
    if in_pod and not config.kube_config_path:
        return _service_account(config)
    return kubeconfig.from_files(config.kube_config_path, config.cluster_context, config.source)


def _service_account(config: ClusterConfig) -> kubeconfig.Context:
    from kubernetes.client import Configuration
    from kubernetes.config import load_incluster_config

    if "KUBERNETES_SERVICE_HOST" not in os.environ:
        raise ClusterError(f"Cannot log in with {config.source}: in_cluster is set, but this is no pod.")
    settings = Configuration()
    load_incluster_config(settings)
    return kubeconfig.Context(
        cluster=kubeconfig.Entry({"server": settings.host, "certificate-authority": settings.ssl_ca_cert}),
        user=kubeconfig.Entry({}),
        namespace=_OWN_NAMESPACE.read_text().strip(),
        authorization=kubeconfig.authorization_in(settings),
    )


def _credentials(config: ClusterConfig, context: kubeconfig.Context) -> Credentials:
    cluster = context.cluster
    user = context.user
    host = cluster.fields["server"].rstrip("/")
    proxy = _proxy(host, cluster.fields.get("proxy-url"), config.source)
    authorization = context.authorization
    certificate = user.read("client-certificate")
    key = user.read("client-key")
    expires_at = math.inf
    if user.fields.get("exec") and not authorization:
        issued = exec_plugin.run(user.fields["exec"], cluster.fields, user.folder, config.source)
        expires_at = issued.expires_at
        if issued.token:
            authorization = f"Bearer {issued.token}"
        if issued.certificate:
            certificate = issued.certificate.encode()
            key = issued.key.encode()
    headers = []
    if authorization:
        headers.append(("Authorization", authorization.strip()))
    headers.extend(_impersonation(user.fields))
    verify = not (config.disable_verify_ssl or cluster.fields.get("insecure-skip-tls-verify"))
    return Credentials(
        host=host,
        namespace=config.namespace or context.namespace or "default",
        tls=_tls(cluster.read("certificate-authority"), certificate, key, verify=verify),
        server_name=cluster.fields.get("tls-server-name") or None,
        proxy=proxy,
        headers=tuple(headers),
        has_certificate=bool(certificate),
        expires_at=expires_at,
    )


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
    """The proxy for this host. Each version of the official client reads other variables, so we choose."""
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
        tls.check_hostname = False
        tls.verify_mode = ssl.CERT_NONE
    if certificate:
        # ssl reads a key only from a file.
        with tempfile.NamedTemporaryFile(buffering=0) as chain:
            chain.write(certificate + b"\n" + (key or b""))
            tls.load_cert_chain(chain.name)
    return tls
