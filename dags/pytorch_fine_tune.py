"""An unchanged DDP script that survives evictions and hangs, by resuming from its last checkpoint.

It needs a PersistentVolumeClaim that all workers can mount, named by the parameter `claim`.
"""

from airflow.sdk import DAG

from airflow_mpi_provider import PyTorchJobOperator

with DAG("pytorch_fine_tune", params={"claim": "checkpoints", "epochs": 30, "pause": 1.0}, tags=["pytorch"]):
    PyTorchJobOperator(
        task_id="fine_tune",
        image="airflow-mpi-torch:dev",
        files={"/app/fine_tune.py": {"path": "programs/fine_tune.py"}},
        # The job's id stays the same through restarts and retries, and is new once the task is cleared.
        command="python /app/fine_tune.py --checkpoint /checkpoints/$AIRFLOW_MPI_JOB_ID.pt",
        args=["--epochs", "{{ params.epochs }}", "--pause", "{{ params.pause }}"],
        workers=2,
        mounts={"/checkpoints": {"pvc": "{{ params.claim }}"}},
        metric_patterns={"epoch": r"^epoch (\d+)", "loss": r"loss (\S+)"},
        time_limits={"stall": "10m"},
        restart_on=["hardware", "stall"],
        deferrable=True,
    )
