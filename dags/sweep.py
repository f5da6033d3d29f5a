"""Try several learning rates, each as a job of its own, and pick the best run."""

from airflow.sdk import dag, task


@dag(params={"rates": [0.001, 0.03, 0.3]}, tags=["mpi"])
def sweep():
    @task
    def rates(params):
        return params["rates"]

    @task.mpi(image="airflow-mpi-demo:dev", workers=2, code={"path": "programs"}, deferrable=True)
    def train(rate, epochs):
        import numpy as np
        import regression

        x = np.random.default_rng(0).normal(size=(400, 3))
        rows = np.column_stack([x, x @ [2, -1, 0.5]])
        weights = regression.fit(rows, rate, epochs)
        return {"rate": rate, "loss": regression.loss(weights, rows), "weights": weights}

    @task
    def best(runs):
        return min(runs, key=lambda run: run["loss"])

    best(train.partial(epochs=20).expand(rate=rates()))


sweep()
