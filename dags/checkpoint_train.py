"""Training that survives eviction: the job restarts by itself, and resumes from its last checkpoint.

It needs a PersistentVolumeClaim that all workers can mount, named by the parameter `claim`.
"""

from airflow.sdk import DAG

from airflow_mpi_provider import MPIJobOperator

with DAG("checkpoint_train", params={"claim": "checkpoints", "epochs": 30, "pause": 1.0}, tags=["mpi"]):
    MPIJobOperator(
        task_id="train",
        image="airflow-mpi-demo:dev",
        files={"/app/train.py": {"path": "programs/train.py"}},
        command=["python", "-m", "mpi4py", "/app/train.py", "--checkpoints", "/checkpoints"],
        args=["--epochs", "{{ params.epochs }}", "--pause", "{{ params.pause }}"],
        workers=2,
        mounts={"/checkpoints": {"pvc": "{{ params.claim }}"}},
        max_restarts=5,
        time_limits={"stall": "10m"},
        deferrable=True,
    )
