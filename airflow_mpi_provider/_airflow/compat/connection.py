"""From Airflow's ``kubernetes`` connection to the way to a cluster."""

import json
from collections.abc import Mapping
from typing import Any

from airflow_mpi_provider._airflow.compat import needed_for
from airflow_mpi_provider._airflow.compat.names import BaseHook, airflow_errors
from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.kubernetes.client.credentials import ClusterConfig

DEFAULT_CONNECTION = "kubernetes_default"
_WAYS_IN = ("in_cluster", "kube_config_path", "kube_config")
_FLAGS = ("in_cluster", "disable_verify_ssl", "disable_tcp_keepalive")


def cluster_config(conn_id: str | None) -> ClusterConfig:
    """:raises ClusterError: if the connection is missing or contradicts itself."""
    conn_id = conn_id or DEFAULT_CONNECTION
    try:
        return _config(conn_id, BaseHook.get_connection(conn_id).extra_dejson)
    except airflow_errors.AirflowNotFoundException:
        return _missing(conn_id)


def stored_cluster_config(conn_id: str) -> ClusterConfig:
    """For a terminal, where no task runs and the connection may be in Airflow's database."""
    with needed_for("reading a connection outside a task"):
        from airflow.models import Connection

        get_connection = Connection.get_connection_from_secrets
    try:
        return _config(conn_id, get_connection(conn_id).extra_dejson)
    except airflow_errors.AirflowNotFoundException:
        return _missing(conn_id)


def _missing(conn_id: str) -> ClusterConfig:
    if conn_id != DEFAULT_CONNECTION:
        raise ClusterError(
            f"There is no Airflow connection {conn_id!r}. "
            "Add one of type kubernetes, or change kubernetes_conn_id."
        ) from None
    return ClusterConfig()


def _config(conn_id: str, extras: Mapping[str, Any]) -> ClusterConfig:
    def field(name: str) -> Any:
        value = extras.get(name, extras.get(f"extra__kubernetes__{name}"))
        if name in _FLAGS:
            return str(value).strip().lower() in ("true", "1", "yes")
        return json.dumps(value) if isinstance(value, dict) else value or None

    fields = {name: field(name) for name in (*_WAYS_IN, *_FLAGS, "cluster_context", "namespace")}
    if len(ways := [name for name in _WAYS_IN if fields[name]]) > 1:
        raise ClusterError(f"Connection {conn_id!r} sets both {' and '.join(ways)}. Keep one of them.")
    return ClusterConfig(**fields, source=f"connection {conn_id!r}")
