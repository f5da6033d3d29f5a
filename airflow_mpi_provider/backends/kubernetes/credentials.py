"""How to reach a cluster, and who we are there."""

import contextlib
import os
import ssl
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from airflow_mpi_provider.exceptions import ClusterError

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_IMPORTING, _LOADING = threading.Lock(), threading.Lock()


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
    authorization: str | None = field(repr=False)


def log_in(config: ClusterConfig) -> Credentials:
    """Read the configuration afresh, running its exec plugin if it has one. This blocks."""
    # Slow to import, so kept off the event loop; and circular, so two threads at once see half of it.
    with _IMPORTING:
        from kubernetes.client import Configuration
        from kubernetes.client.rest import should_bypass_proxies

    settings = Configuration()
    # The loader writes inline keys to files, which are needed only until the TLS context has read them.
    with _one_at_a_time(), tempfile.TemporaryDirectory() as scratch:
        try:
            namespace = _load(config, settings, scratch)
            tls = _tls(settings, verify=settings.verify_ssl and not config.disable_verify_ssl)
        except ClusterError:
            raise
        except Exception as error:
            # The loader's and the parser's messages quote the configuration, tokens included.
            raise ClusterError(
                f"Cannot log in with {config.source}: it is not a usable Kubernetes configuration "
                f"({type(error).__name__}). Check that `kubectl` works with it."
            ) from None
    token = settings.api_key.get("BearerToken")
    return Credentials(
        host=settings.host,
        namespace=config.namespace or namespace or "default",
        tls=tls,
        server_name=settings.tls_server_name,
        proxy=None if should_bypass_proxies(settings.host, settings.no_proxy or "") else settings.proxy,
        authorization=token and token.strip(),
    )


@contextlib.contextmanager
def _one_at_a_time() -> Iterator[None]:
    """The loader shares its files between equal keys, so one login could delete another's.

    An exec plugin that hangs must not keep every other connection out, so the wait is bounded.
    """
    held = _LOADING.acquire(timeout=20)
    try:
        yield
    finally:
        if held:
            _LOADING.release()


def _load(config: ClusterConfig, settings: Any, scratch: str) -> str | None:
    """Fill in the settings, and return the namespace that the configuration names."""
    from kubernetes.config import kube_config, load_incluster_config

    named = config.kube_config or config.kube_config_path
    if config.in_cluster or (
        not named and "KUBERNETES_SERVICE_HOST" in os.environ and _OWN_NAMESPACE.exists()
    ):
        if "KUBERNETES_SERVICE_HOST" not in os.environ:
            raise ClusterError(f"Cannot log in with {config.source}: in_cluster is set, but this is no pod.")
        load_incluster_config(settings)
        return _OWN_NAMESPACE.read_text().strip()

    if config.kube_config:
        document, persist = yaml.safe_load(config.kube_config), None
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
    loader = kube_config.KubeConfigLoader(
        document,
        config.cluster_context,
        config_base_path=None,
        config_persister=persist,
        temp_file_path=scratch,
    )
    loader.load_and_set(settings)
    namespace: str | None = loader.current_context["context"].get("namespace")
    return namespace


def _tls(settings: Any, *, verify: bool) -> ssl.SSLContext:
    tls = ssl.create_default_context(cafile=settings.ssl_ca_cert)
    # Python 3.13 turned on checks that the certificates of many clusters fail, and that kubectl omits.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not verify:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    if settings.cert_file:
        tls.load_cert_chain(settings.cert_file, settings.key_file)
    return tls
