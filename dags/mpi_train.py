"""Train a model across several pods, and use its result in the next task. `make demo` runs this."""

from airflow.sdk import dag, task

from airflow_mpi_provider import MPIJobOperator


@dag(params={"workers": 2, "epochs": 20}, tags=["mpi"])
def mpi_train():
    train = MPIJobOperator(
        task_id="train",
        image="airflow-mpi-demo:dev",
        files={"/app/train.py": {"path": "programs/train.py"}},
        # With `-m mpi4py`, an exception on one rank ends all ranks instead of leaving them waiting.
        command=["python", "-m", "mpi4py", "/app/train.py"],
        args=["--epochs", "{{ params.epochs }}", "--pause", "0.3"],
        workers="{{ params.workers }}",
        deferrable=True,
    )

    @task
    def report(result):
        hosts = ", ".join(result["hosts"])
        print(
            f"The loss fell from {result['first_loss']:.3f} to {result['loss']:.3f}, with ranks on {hosts}."
        )

    report(train.output["result"])


mpi_train()
