"""The job and the cluster that a command's arguments name."""

import asyncio
import contextlib
import sys
from argparse import Namespace
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from airflow_mpi_provider.job.backend_values import CodeStore
from airflow_mpi_provider.job.spec.alternatives import ParsedTask
from airflow_mpi_provider.job.spec.code import CodeReader
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.runner.parsing.job_file import load_job_file
from airflow_mpi_provider.runner.parsing.parse import parse_task

if TYPE_CHECKING:
    from airflow_mpi_provider.kubernetes.backend.backend import KubernetesBackend
    from airflow_mpi_provider.kubernetes.client.credentials import ClusterConfig


def job(arguments: Namespace) -> ParsedTask:
    params = load_job_file(arguments.file)
    if arguments.backend:
        params["backend"] = arguments.backend
    if arguments.namespace:
        params["namespace"] = arguments.namespace
    if conn_id := getattr(arguments, "conn_id", None):
        params["kubernetes_conn_id"] = conn_id
    return parse_task(None, params, arguments.file.parent, code_reader=CodeReader(_default_code_store))


def _default_code_store() -> str | None:
    with _airflow_kept_off_stdout():
        from airflow_mpi_provider._airflow.compat.names import code_store

        return code_store()


def code_store(specs: Sequence[JobSpec]) -> CodeStore | None:
    """Only a job that needs one imports Airflow for it."""
    urls = {spec.stored_code for spec in specs if spec.stored_code}
    if not urls:
        return None
    with _airflow_kept_off_stdout():
        import structlog

        from airflow_mpi_provider._airflow.compat.connection import offer_stored_connection
        from airflow_mpi_provider._airflow.compat.object_storage import ObjectStorage

        # The storage's provider logs long after this block has ended.
        structlog.configure(logger_factory=structlog.WriteLoggerFactory(sys.stderr))
        for conn_id in filter(None, {urlsplit(url).username for url in urls}):
            offer_stored_connection(conn_id)
        return ObjectStorage()


def local_volumes(spec: JobSpec) -> Path | None:
    has_mounts = any(group.mounts for group in spec.groups())
    if not (spec.is_local and (has_mounts or spec.checkpoints)):
        return None
    with _airflow_kept_off_stdout():
        from airflow_mpi_provider._airflow.compat.names import local_volumes

        return local_volumes()


def _airflow_kept_off_stdout() -> contextlib.AbstractContextManager[object]:
    """Airflow logs to standard output, where --json must print nothing but JSON."""
    return contextlib.redirect_stdout(sys.stderr)


@contextlib.asynccontextmanager
async def cluster(conn_id: str | None) -> AsyncIterator["KubernetesBackend"]:
    from airflow_mpi_provider.kubernetes.backend.backend import KubernetesBackend

    async with KubernetesBackend.open(await cluster_config(conn_id)) as backend:
        yield backend


async def cluster_config(conn_id: str | None) -> "ClusterConfig":
    from airflow_mpi_provider.kubernetes.client.credentials import ClusterConfig

    return await asyncio.to_thread(_connection, conn_id) if conn_id else ClusterConfig()


def _connection(conn_id: str) -> "ClusterConfig":
    with _airflow_kept_off_stdout():
        from airflow_mpi_provider._airflow.compat.connection import stored_cluster_config

        return stored_cluster_config(conn_id)
