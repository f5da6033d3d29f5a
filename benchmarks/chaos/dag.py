"""The DAGs under test. Each run is one job, described by its ``conf``."""

from datetime import timedelta
from itertools import product
from typing import Any

from airflow.sdk import DAG, ExceptionRetryPolicy, RetryAction, RetryRule

from airflow_mpi_provider import MPIJobOperator, PyTorchJobOperator
from airflow_mpi_provider.exceptions import JobDisruptedError, JobFailedError, JobTimeoutError

# A verdict is final. Retries are for tasks that were killed or could not reach the cluster.
FINAL = RetryRule([JobFailedError, JobDisruptedError, JobTimeoutError], RetryAction.FAIL)

OPERATORS: tuple[type[MPIJobOperator | PyTorchJobOperator], ...] = (MPIJobOperator, PyTorchJobOperator)
POD = {"value_from": {"fieldRef": {"fieldPath": "metadata.name"}}}


def given(*names: str) -> dict[str, Any]:
    return {name: f"{{{{ dag_run.conf.{name} }}}}" for name in names}


for operator, mode in product(OPERATORS, ("blocking", "deferred")):
    with DAG(f"chaos_{operator.kind}_{mode}", render_template_as_native_obj=True):
        operator(
            task_id="train",
            name="{{ dag_run.run_id }}",
            labels={"chaos": "{{ dag_run.run_id }}", "alternative": "0"},
            image="airflow-mpi-demo:dev",
            command=["python", "-S", "-u", "/marks/program.py"],
            env_vars=given("CODE", "CRASH_CODE", "ON_SIGTERM", "SAVE_SECONDS", "CULPRIT")
            | {"POD": POD, "OMPI_LAUNCHER_POD": POD, "ALTERNATIVE": "0"},
            mounts={"/marks": {"host_path": "{{ dag_run.conf.folder }}"}},
            restart_on=["stall"],
            **given("workers", "slots_per_worker", "max_restarts", "backend", "time_limits", "worker"),
            **given("min_workers", "resources_per_worker", "alternatives"),
            **given("launcher") if operator is MPIJobOperator else {},
            deferrable=mode == "deferred",
            retries=10,
            retry_delay=timedelta(seconds=2),
            retry_policy=ExceptionRetryPolicy([FINAL]),
        )
