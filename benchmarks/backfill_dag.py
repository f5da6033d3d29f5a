"""The DAG of `benchmarks.backfill`: the smallest job there is, which reports its run's day."""

from datetime import UTC, datetime

from airflow.sdk import DAG

from airflow_mpi_provider import MPIJobOperator

# The end date lies in the past, so the scheduler adds no run of its own.
with DAG(
    "backfill",
    schedule="@daily",
    start_date=datetime(2025, 1, 1, tzinfo=UTC),
    end_date=datetime(2025, 12, 1, tzinfo=UTC),
):
    MPIJobOperator(
        task_id="train",
        image="airflow-mpi-demo:dev",
        command=["echo", '::result::"{{ ds }}"'],
        backend="native",
        deferrable=True,
        time_limits={"keep": 30},
    )
