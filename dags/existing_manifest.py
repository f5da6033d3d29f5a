"""Run an MPIJob that was written for kubectl, whether or not the cluster has its controller."""

from airflow.sdk import dag

from airflow_mpi_provider import TrainingJobOperator


@dag(params={"workers": 3}, tags=["mpi"])
def existing_manifest():
    TrainingJobOperator(
        task_id="train",
        manifest="manifests/mpijob.yaml",
        workers="{{ params.workers }}",
        env_vars={"RUN": "{{ run_id }}"},
        deferrable=True,
    )


existing_manifest()
