"""ChainerMN on a master that computes and two worker sets of different sizes, awaited by a sensor."""

from airflow.sdk import DAG

from airflow_mpi_provider import ChainerJobOperator, ChainerJobSensor

with DAG("chainer_train", tags=["chainer"]):
    submit = ChainerJobOperator(
        task_id="train",
        image="airflow-mpi-frameworks:dev",
        files={"/app/train.py": {"path": "programs/chainer_classifier.py"}},
        command=["python", "-m", "mpi4py", "/app/train.py"],
        worker_sets={"small": {"replicas": 1}, "large": {"replicas": 1, "slots": 2}},
        wait=False,
    )
    ChainerJobSensor(task_id="wait", job=submit.output, deferrable=True)
