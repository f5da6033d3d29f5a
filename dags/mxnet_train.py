"""MXNet dist_sync with a scheduler, a parameter server and two workers, one of which has more memory."""

from airflow.sdk import DAG

from airflow_mpi_provider import MXNetJobOperator

with DAG("mxnet_train", tags=["mxnet"]):
    MXNetJobOperator(
        task_id="train",
        image="airflow-mpi-frameworks:dev",
        files={"/app/train.py": {"path": "programs/mxnet_regression.py"}},
        command=["python", "/app/train.py"],
        servers=1,
        workers=2,
        worker={"overrides": {1: {"resources": {"requests": {"memory": "256Mi"}}}}},
        deferrable=True,
    )
