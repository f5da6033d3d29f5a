"""Each day: prepare that day's data, train on it, and publish the model only if its loss improved."""

import random
from datetime import datetime

from airflow.sdk import Asset, dag, task

CANDIDATE = Asset("daily_model_candidate")
PUBLISHED = Asset("daily_model")


def measurements(seed, count):
    """Stands in for a query. Real data goes to shared storage, and only its path is passed on."""
    noise = random.Random(seed).gauss
    points = [(noise(0, 1), noise(0, 1)) for _ in range(count)]
    return [[a, b, 2 * a - b + noise(0, 0.1)] for a, b in points]


@dag(
    schedule="@daily", start_date=datetime(2026, 1, 1), max_active_runs=1, params={"epochs": 10}, tags=["mpi"]
)
def daily_model():
    @task(multiple_outputs=True)
    def prepare(dag_run):
        # A run that is triggered by hand may have no logical date.
        day = (dag_run.logical_date or dag_run.run_after).date().isoformat()
        # Every day's model is judged on the same rows, or the losses could not be compared.
        return {"day": day, "training": measurements(day, 200), "held_out": measurements("held out", 100)}

    @task.mpi(
        image="airflow-mpi-demo:dev",
        workers=2,
        code={"path": "programs"},
        outlets=[CANDIDATE],
        deferrable=True,
    )
    def train(day, training, held_out, params):
        import regression

        weights = regression.fit(training, rate=0.1, epochs=params["epochs"])
        return {"day": day, "loss": regression.loss(weights, held_out), "weights": weights}

    @task.short_circuit(inlets=[PUBLISHED])
    def improved(model, inlet_events):
        published = inlet_events[PUBLISHED]
        return not published or model["loss"] < published[-1].extra["loss"]

    @task(outlets=[PUBLISHED])
    def publish(model, outlet_events):
        outlet_events[PUBLISHED].extra = model

    data = prepare()
    model = train(data["day"], data["training"], data["held_out"])
    improved(model) >> publish(model)


daily_model()
