"""The distributions, built once, and the demo DAG as the proof that an installation works."""

import sys
from pathlib import Path

import httpx
import pytest

from sandbox.layout import CHECKOUT
from sandbox.system import run


@pytest.fixture(scope="session")
def distributions(run_folder, once):
    """``wheel`` and ``sdist`` → file. The wheel is built from the sdist."""
    folder = run_folder / "dist"
    uv = Path(sys.executable).with_name("uv")
    once("distributions", lambda: run(uv, "build", "--python", sys.executable, "--out-dir", folder, CHECKOUT))
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz"))}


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

        headers = {"Authorization": f"Bearer {airflow.api.token}"}
        with httpx.Client(
            base_url=f"{airflow.url}/mpi", headers=headers, timeout=120, trust_env=False
        ) as http:
            page = http.get("job", params={"dag_id": "mpi_train", "run_id": demo.run_id, "task_id": "train"})
            assert "Succeeded" in page.text
            assert "<polyline" in page.text
            assert "mpi_train / train" in http.get("jobs").text
            assert http.get("static/page.js").is_success

    return check
