"""The demo DAG as the proof that an installation works."""

import pytest

from tests.install.jobs import pages


@pytest.fixture
def run_demo():
    """``run_demo(airflow)`` checks that a running Airflow trains, defers meanwhile, and shows the page."""

    def check(airflow):
        demo = airflow.api.trigger("mpi_train", {"epochs": 5})
        airflow.api.request("PATCH", "dags/mpi_train", {"is_paused": False})
        train = demo.task("train")
        assert demo.wait() == "success", train.log()
        result = train.xcom("result")
        assert result["loss"] < result["first_loss"]
        assert len(set(result["hosts"])) == 2
        assert list(airflow.api.logs.rglob("attempt=1.log.trigger.*")), "The task did not defer."

        with pages(airflow) as http:
            page = http.get("job", params={"dag_id": "mpi_train", "run_id": demo.run_id, "task_id": "train"})
            assert "Succeeded" in page.text
            assert "<polyline" in page.text
            assert "mpi_train / train" in http.get("jobs").text
            assert http.get("static/page.js").is_success

    return check
