"""Turns Airflow's ``kubernetes`` connection into a `ClusterConfig`."""

import json
import os
from collections.abc import Mapping
from typing import Any

from airflow_mpi_provider._airflow.compat import needed_for
from airflow_mpi_provider._airflow.compat.names import BaseHook, airflow_errors
from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.job.spec.alternatives import DEFAULT_CONNECTION
from airflow_mpi_provider.kubernetes.client.credentials import ClusterConfig

_EXCLUSIVE_FIELDS = ("in_cluster", "kube_config_path", "kube_config")
"""A connection may set only one of these."""


def cluster_config(conn_id: str | None) -> ClusterConfig:
    """:raises ClusterError: if the connection is missing or contradicts itself."""
    conn_id = conn_id or DEFAULT_CONNECTION
    try:
        return _config(conn_id, BaseHook.get_connection(conn_id).extra_dejson)
    except airflow_errors.AirflowNotFoundException:
        return _missing(conn_id)


def stored_cluster_config(conn_id: str) -> ClusterConfig:
    """For a terminal, where no task runs and the connection may be in Airflow's database."""
    connection = _stored(conn_id)
    return _config(conn_id, connection.extra_dejson) if connection else _missing(conn_id)


def offer_stored_connection(conn_id: str) -> None:
    """For a terminal only, since it sets a variable. Outside a task, hooks do not look in the database."""
    if connection := _stored(conn_id):
        os.environ[f"AIRFLOW_CONN_{conn_id.upper()}"] = connection.as_json()


def _stored(conn_id: str) -> Any:
    with needed_for("reading a connection outside a task"):
        from airflow.models import Connection

        get_connection = Connection.get_connection_from_secrets
    try:
        return get_connection(conn_id)
    except airflow_errors.AirflowNotFoundException:
        return None


def _missing(conn_id: str) -> ClusterConfig:
    if conn_id != DEFAULT_CONNECTION:
        raise ClusterError(
            f"There is no Airflow connection {conn_id!r}. "
            "Add one of type kubernetes, or change kubernetes_conn_id."
        ) from None
    return ClusterConfig()


def _config(conn_id: str, extras: Mapping[str, Any]) -> ClusterConfig:
    def given(name: str) -> Any:
        return extras.get(name, extras.get(f"extra__kubernetes__{name}"))

    def flag(name: str) -> bool:
        return str(given(name)).strip().lower() in ("true", "1", "yes")

    def text(name: str) -> str | None:
        value = given(name)
        if isinstance(value, dict):
            return json.dumps(value)
        return value or None

    config = ClusterConfig(
        in_cluster=flag("in_cluster"),
        kube_config_path=text("kube_config_path"),
        kube_config=text("kube_config"),
        cluster_context=text("cluster_context"),
        namespace=text("namespace"),
        disable_verify_ssl=flag("disable_verify_ssl"),
        disable_tcp_keepalive=flag("disable_tcp_keepalive"),
        source=f"connection {conn_id!r}",
    )
    chosen = [name for name in _EXCLUSIVE_FIELDS if getattr(config, name)]
    if len(chosen) > 1:
        raise ClusterError(f"Connection {conn_id!r} sets both {' and '.join(chosen)}. Keep one of them.")
    return config
