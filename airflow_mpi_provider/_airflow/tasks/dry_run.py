"""An operator's job, checked and rendered without a cluster."""

from pathlib import Path
from typing import Any

from airflow.sdk import BaseOperator

from airflow_mpi_provider._airflow.compat import xcom
from airflow_mpi_provider._airflow.compat.names import defaults
from airflow_mpi_provider.job.spec.summary import describe
from airflow_mpi_provider.job.stored.tracking import Attempt
from airflow_mpi_provider.kubernetes.controllers import candidates
from airflow_mpi_provider.kubernetes.renderer import choose_target, render
from airflow_mpi_provider.runner.parsing.parse import parse_task


def manifests(operator: BaseOperator, kind: str | None, parameters: dict[str, Any]) -> str:
    """As on a cluster without Kubeflow, unless the task asks for that or has a manifest."""
    folder = Path(dag.fileloc).parent if (dag := operator.get_dag()) else Path()
    spec, _ = parse_task(kind, parameters, folder, defaults())
    notes = "".join(f"# {line}\n" for line in (describe(spec), *spec.warnings))
    if spec.is_local:
        return f"{notes}# A local job has no manifests.\n"
    controller = next(iter(candidates(spec)), None) if spec.backend == "kubeflow" or spec.manifest else None
    target, _ = choose_target(spec, spec.namespace or "default", controller)
    return notes + xcom.manifest_text(render(spec, Attempt(job_id="0" * 32), target))
