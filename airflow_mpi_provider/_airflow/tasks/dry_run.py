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
    """The job's objects as YAML. They are native unless the task asks for Kubeflow or has a manifest."""
    dag = operator.get_dag()
    folder = Path(dag.fileloc).parent if dag else Path()
    spec, _ = parse_task(kind, parameters, folder, defaults())
    notes = "".join(f"# {line}\n" for line in (describe(spec), *spec.warnings))
    if spec.is_local:
        return f"{notes}# A local job has no manifests.\n"
    controller = None
    if spec.backend == "kubeflow" or spec.manifest:
        controller = next(iter(candidates(spec)), None)
    target, _ = choose_target(spec, spec.namespace or "default", controller)
    plan = render(spec, Attempt(job_id="0" * 32), target)
    return notes + xcom.manifest_text(plan)
