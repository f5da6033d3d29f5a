"""The DAGs under test. Each run is one job, described by its ``conf``."""

from datetime import timedelta

from airflow.sdk import DAG, ExceptionRetryPolicy, RetryAction, RetryRule

from airflow_mpi_provider import MPIJobOperator
from airflow_mpi_provider.exceptions import JobDisruptedError, JobFailedError, JobTimeoutError

# Rank 0 leaves marks in a folder of the host, and runs until it finds `go` there.
PROGRAM = """
[ "$OMPI_COMM_WORLD_RANK" = 0 ] || exit 0
read -r run </proc/sys/kernel/random/uuid
read -r host </proc/sys/kernel/hostname
mark() { echo "$1 $run $host" >>/marks/marks; }
trap 'exit $ON_SIGTERM' TERM
mark start
until [ -e /marks/go ]; do sleep 1; mark alive; done
echo "::result::\\"$run\\""
mark end
exit $CODE
"""

# A verdict is final. Retries are for tasks that were killed or could not reach the cluster.
FINAL = RetryRule([JobFailedError, JobDisruptedError, JobTimeoutError], RetryAction.FAIL)

for mode in ("blocking", "deferred"):
    with DAG(f"chaos_{mode}"):
        MPIJobOperator(
            task_id="train",
            name="{{ dag_run.run_id }}",
            labels={"chaos": "{{ dag_run.run_id }}"},
            image="airflow-mpi-demo:dev",
            command=PROGRAM,
            env_vars={"CODE": "{{ dag_run.conf.code }}", "ON_SIGTERM": "{{ dag_run.conf.on_sigterm }}"},
            mounts={"/marks": {"host_path": "{{ dag_run.conf.folder }}"}},
            workers="{{ dag_run.conf.workers }}",
            max_restarts="{{ dag_run.conf.max_restarts }}",
            backend="{{ dag_run.conf.backend }}",
            deferrable=mode == "deferred",
            retries=10,
            retry_delay=timedelta(seconds=2),
            retry_policy=ExceptionRetryPolicy([FINAL]),
        )
