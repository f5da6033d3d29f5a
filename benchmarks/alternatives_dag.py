"""The DAGs of `benchmarks.alternatives`. Each run's configuration holds the parameters of its job."""

from airflow.sdk import DAG

from airflow_mpi_provider import MPIJobOperator

for dag_id in ("blocking", "deferred"):
    with DAG(dag_id, schedule=None, render_template_as_native_obj=True):
        MPIJobOperator(
            task_id="train",
            image="{{ dag_run.conf.image }}",
            command="{{ dag_run.conf.command }}",
            namespace="{{ dag_run.conf.namespace }}",
            workers="{{ dag_run.conf.workers }}",
            pod="{{ dag_run.conf.pod }}",
            time_limits="{{ dag_run.conf.time_limits }}",
            alternatives="{{ dag_run.conf.alternatives }}",
            backend="native",
            deferrable=dag_id == "deferred",
        )
