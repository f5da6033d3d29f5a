"""The repository in examples/nightly: its own test, three nights on pods, and one on the local back end."""

import json
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime

import pytest

from airflow_mpi_provider.testing import check_dag
from sandbox.layout import CHECKOUT, LAYERS
from sandbox.recipes import CONDA_PREFIX
from tests.support.airflow import load_dag
from tests.support.kube import wait_for
from tests.support.session import leave_out
from tests.support.volumes import claim

REPOSITORY = CHECKOUT / "examples" / "nightly"
DAG_FILE = REPOSITORY / "dags" / "nightly.py"
TASKS = ("prepare", "train", "evaluate", "is_better", "promote")

# As a sitecustomize, this stops the first start of rank 0 in the middle of its third save.
HOLD = """
import os, sys, time

saves = []

def hold(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("model.pt"):
        saves.append(arguments)
        if len(saves) == 3 and os.environ["AIRFLOW_MPI_RESTART"] == "0":
            open("/gate/held", "w").close()
            while True:
                time.sleep(1)

sys.addaudithook(hold)
"""


def night(day):
    return datetime(2026, 3, day, tzinfo=UTC)


@pytest.fixture
def promotions(airflow_database):
    """Returns the ``extra`` of each event of the promoted model. The test begins with no such event."""

    def run(statement):
        with closing(sqlite3.connect(airflow_database)) as database, database:
            return database.execute(statement).fetchall()

    events = "asset_event WHERE source_dag_id = 'nightly'"
    run(f"DELETE FROM {events}")
    return lambda: [json.loads(extra) for (extra,) in run(f"SELECT extra FROM {events} ORDER BY id")]


def test_its_own_test_passes():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]

    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=False)

    assert done.returncode == 0 and "3 passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.matrix
@pytest.mark.timeout(1200)
def test_three_nights_with_an_eviction(dag_test, kube, promotions, tmp_path):
    signals = tmp_path / "signals"
    signals.mkdir()
    held = load_dag(DAG_FILE)
    train = held.get_task("train")
    train.files = {"/hold/sitecustomize.py": {"text": HOLD}}
    train.env_vars = {"PYTHONPATH": "/hold"}
    train.mounts = {**train.mounts, "/gate": {"host_path": str(signals)}}
    # The run must not see these params, or anything else that the check does.
    assert check_dag(held, params={"epochs": 99})["train"]

    def evict():
        wait_for((signals / "held").exists, "the third save", timeout=400)
        kube.evict(kube.names("pods", "airflow-mpi/role=worker")[0])

    with claim(kube, "models", tmp_path) as volume, ThreadPoolExecutor() as pool:
        first = dag_test(DAG_FILE, {"workers": 1}, logical_date=night(2))
        assert first.states == dict.fromkeys(TASKS, "success"), first
        eviction = pool.submit(evict)
        second = dag_test(held, logical_date=night(3))
        eviction.result()
        # With this rate the model stays exactly as the second night left it.
        third = dag_test(DAG_FILE, {"learning_rate": 0, "workers": 1}, logical_date=night(4))

    nights = (first, second, third)
    assert second.states == first.states, second
    assert third.states == first.states | {"promote": "skipped"}, third
    assert "starting from a new model" in first.log
    assert "starting from the previous model" in second.log
    assert "[rank 1] resuming after epoch 2" in second.log
    assert [each.xcom("train")["restarts"] for each in nights] == [0, 1, 0]
    assert [each.xcom("train", "metrics")["epoch"] for each in nights] == [5, 5, 5]
    losses = [each.xcom("evaluate", "result")["loss"] for each in nights]
    assert losses[0] > losses[1] == losses[2]
    folders = [each.xcom("train", "checkpoints") for each in nights]
    assert {path.parent for path in volume.rglob("model.pt")} == {
        volume / each["sub_path"] for each in folders
    }
    assert len({each["sub_path"] for each in folders}) == 3
    assert promotions() == [
        {"day": "2026-03-02", "loss": losses[0], "checkpoints": folders[0]},
        {"day": "2026-03-03", "loss": losses[1], "checkpoints": folders[1]},
    ]
    kube.wait_for_no_pods()


@pytest.fixture
def torch_variables(cluster):
    """The variables with which this Python finds the PyTorch of the sandbox's image. It has none itself."""
    python = f"python{sys.version_info.major}.{sys.version_info.minor}"
    packages = LAYERS / "torch" / f"root{CONDA_PREFIX}" / "lib" / python / "site-packages"
    if not packages.is_dir():
        leave_out(f"The sandbox has no PyTorch for {python}.")
    return {"PYTHONPATH": str(packages), "PIP_NO_INDEX": "1"}


def test_a_night_on_the_local_back_end(bare_dag_test, torch_variables, promotions, monkeypatch, tmp_path):
    monkeypatch.setenv("AIRFLOW__MPI__BACKEND", "local")
    monkeypatch.setenv("AIRFLOW__MPI__LOCAL_VOLUMES", str(tmp_path))
    dag = load_dag(DAG_FILE)
    for task_id in ("train", "evaluate"):
        dag.get_task(task_id).env_vars = torch_variables

    tested = bare_dag_test(dag, logical_date=night(1))

    assert tested.states == dict.fromkeys(TASKS, "success"), tested
    (promoted,) = promotions()
    assert promoted["loss"] == tested.xcom("evaluate", "result")["loss"] < 0.4
    assert (tmp_path / "models" / promoted["checkpoints"]["sub_path"] / "model.pt").is_file()
