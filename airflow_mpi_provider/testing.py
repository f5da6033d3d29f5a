"""Testing a DAG with no cluster and no database. See docs/testing.md."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from airflow_mpi_provider._airflow.compat.definitions import DAG, operator_class
from airflow_mpi_provider._airflow.tasks.dry_run.check import DryRun
from airflow_mpi_provider._airflow.tasks.dry_run.report import (
    CheckedDag,
    CheckedJob,
    InvalidDagError,
    Unknown,
    refuse_mistakes,
    remarks,
)
from airflow_mpi_provider._airflow.tasks.dry_run.run_time_value import PLACEHOLDER
from airflow_mpi_provider.operators.base import BaseTrainingJobOperator

__all__ = ["PLACEHOLDER", "CheckedDag", "CheckedJob", "InvalidDagError", "Unknown", "check_dag"]


def check_dag(
    dag: DAG, params: Mapping[str, Any] | None = None, *, logical_date: datetime | None = None
) -> CheckedDag:
    """Check every training task of the DAG, and return each one's manifests by task id.

    It prints the jobs' warnings, and what it could not check because only a run knows it.

    :param params: values for the DAG's params, as one would give them when starting a run.
    :param logical_date: the date that templates see. By default it is the DAG's ``start_date``.
    :raises InvalidDagError: an `InvalidJobError` that lists all mistakes of all tasks.
    """
    if not isinstance(dag, DAG):
        raise TypeError(
            f"check_dag takes a DAG, not a {type(dag).__name__}. For a @dag function, give what it returns."
        )
    run = DryRun(dag, params, logical_date)
    training = [task for task in dag.tasks if issubclass(operator_class(task), BaseTrainingJobOperator)]
    jobs = {task.task_id: run.check(task) for task in training}
    refuse_mistakes(f"The DAG {dag.dag_id}", run.param_mistakes, jobs)
    for line in remarks(jobs):
        print(line)
    return CheckedDag(jobs)
