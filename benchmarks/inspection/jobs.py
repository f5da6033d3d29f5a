"""Running the programs in this folder as PyTorch jobs."""

import asyncio
import re
from pathlib import Path
from typing import Any

import sandbox
from airflow_mpi_provider.job.stored.status import Outcome
from airflow_mpi_provider.kubernetes.backend.backend import KubernetesBackend
from airflow_mpi_provider.kubernetes.client.credentials import ClusterConfig
from airflow_mpi_provider.runner.finalize import stop_all
from airflow_mpi_provider.runner.parsing.parse import parse_job
from airflow_mpi_provider.runner.reporter import Reporter
from airflow_mpi_provider.runner.run import run
from benchmarks import fleet
from benchmarks.plain_jobs import TORCH_IMAGE
from benchmarks.testbed import Settings

_FOLDER = Path(__file__).parent
_SILENT = Reporter()
SHAPES = ((2, 1), (1, 2), (3, 1), (2, 2), (5, 1), (2, 3), (1, 7), (2, 4))
"""Pods, and ranks in each."""


async def run_program(
    settings: Settings, namespace: str, program: str, reporter: Reporter = _SILENT, **params: Any
) -> Outcome:
    """Cancelling it stops the job."""
    files = {f"/{program}": {"path": str(_FOLDER / program)}}
    job = {
        "kind": "pytorch",
        "image": TORCH_IMAGE,
        "files": files,
        "namespace": namespace,
        "backend": "native",
    }
    spec = parse_job(None, job | params, settings.folder)
    async with KubernetesBackend.open(ClusterConfig(kube_config_path=str(sandbox.KUBECONFIG))) as backend:
        attempt = fleet.new_attempt()
        try:
            return await run(backend, spec, attempt, reporter)
        except asyncio.CancelledError:
            await stop_all(backend, attempt.job_id, namespace)
            await backend.wait_until_stopped(attempt.job_id, namespace, reporter.info)
            raise


def lines_of_places(program: str) -> dict[str, int]:
    """The numbers of the lines that the program's comments mark."""
    numbered = enumerate((_FOLDER / program).read_text().split("\n"), 1)
    return {found[1]: number for number, line in numbered if (found := re.search(r"# place: (.*)", line))}
