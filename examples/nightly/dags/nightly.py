"""Each night: prepare the day's data, fine-tune the last night's model, and promote it if it is better."""

from datetime import datetime

from airflow.sdk import DAG, Asset, Param, task

from airflow_mpi_provider import PyTorchJobOperator

CLAIM = "models"
"""A PersistentVolumeClaim that all pods can mount."""
DATA = {"pvc": CLAIM, "sub_path": "data/{{ ds }}"}
PROMOTED = Asset("nightly_model")
JOB_DEFAULTS = {
    "image": "airflow-mpi-torch:dev",
    # The jobs get the repository that this file is in. An edit to the DAG or the tests changes no job's code.
    "code": {"path": "..", "exclude": ["/dags", "/tests", "/README.md"]},
    "deferrable": True,
}

with DAG(
    "nightly",
    schedule="@daily",
    start_date=datetime(2026, 1, 1),
    # Each night builds on the one before, so a backfill runs them one at a time.
    max_active_runs=1,
    default_args={"job_defaults": JOB_DEFAULTS},
    params={
        "workers": Param(2, type="integer", minimum=1),
        "epochs": Param(5, type="integer", minimum=1),
        "learning_rate": Param(0.003, type="number", minimum=0),
    },
) as dag:
    prepare = PyTorchJobOperator(
        task_id="prepare",
        command="python -m trainer.prepare --day {{ ds }} --output /data",
        mounts={"/data": DATA},
    )
    train = PyTorchJobOperator(
        task_id="train",
        requirements="../requirements.txt",
        command="bash scripts/train.sh --data /data --from /previous --output /checkpoints",
        args=["--epochs", "{{ params.epochs }}", "--learning-rate", "{{ params.learning_rate }}"],
        workers="{{ params.workers }}",
        mounts={"/data": {**DATA, "read_only": True}},
        checkpoints={"pvc": CLAIM, "previous": True},
        metric_limits={"loss": {"max": 100}},
    )
    evaluate = PyTorchJobOperator(
        task_id="evaluate",
        requirements="../requirements.txt",
        command="python -m trainer.evaluate --data /data --model /model",
        mounts={"/data": {**DATA, "read_only": True}, "/model": train.output["checkpoints"]},
    )

    @task.short_circuit(inlets=[PROMOTED])
    def is_better(result, inlet_events):
        promoted = inlet_events[PROMOTED]
        return not promoted or result["loss"] < promoted[-1].extra["loss"]

    @task(outlets=[PROMOTED])
    def promote(checkpoints, result, ds, outlet_events):
        """The asset's last event names the model in use. A DAG scheduled on the asset can deploy it."""
        outlet_events[PROMOTED].extra = {"day": ds, "loss": result["loss"], "checkpoints": checkpoints}

    prepare >> train
    is_better(evaluate.output["result"]) >> promote(train.output["checkpoints"], evaluate.output["result"])
