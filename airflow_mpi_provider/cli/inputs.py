"""The job and the cluster that a command's arguments name."""

import asyncio
import contextlib
import sys
from argparse import Namespace
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from airflow_mpi_provider.job.spec.job import JobSpec, TaskOptions
from airflow_mpi_provider.runner.parsing.job_file import load_job_file
from airflow_mpi_provider.runner.parsing.parse import parse_task

if TYPE_CHECKING:
    from airflow_mpi_provider.kubernetes.backend.backend import KubernetesBackend
    from airflow_mpi_provider.kubernetes.client.credentials import ClusterConfig


def job(arguments: Namespace) -> tuple[JobSpec, TaskOptions]:
    params = load_job_file(arguments.file)
    if arguments.backend:
        params["backend"] = arguments.backend
    if arguments.namespace:
        params["namespace"] = arguments.namespace
    return parse_task(None, params, arguments.file.parent)


@contextlib.asynccontextmanager
async def cluster(conn_id: str | None) -> AsyncIterator["KubernetesBackend"]:
    from airflow_mpi_provider.kubernetes.backend.backend import KubernetesBackend
    from airflow_mpi_provider.kubernetes.client.credentials import ClusterConfig

    config = await asyncio.to_thread(_connection, conn_id) if conn_id else ClusterConfig()
    async with KubernetesBackend.open(config) as backend:
        yield backend


def _connection(conn_id: str) -> "ClusterConfig":
    # Airflow logs to standard output, where --json must print nothing but JSON.
    with contextlib.redirect_stdout(sys.stderr):
        from airflow_mpi_provider._airflow.compat.connection import stored_cluster_config

        return stored_cluster_config(conn_id)
