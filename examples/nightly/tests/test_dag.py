"""Checks the DAG with no cluster, no database and no PyTorch."""

import runpy
from pathlib import Path

import pytest

from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.testing import check_dag

DAG_FILE = Path(__file__).parents[1] / "dags" / "nightly.py"


@pytest.fixture
def dag(monkeypatch):
    # A local job has no manifests, so the tests do not follow that setting.
    monkeypatch.setenv("AIRFLOW__MPI__BACKEND", "native")
    return runpy.run_path(str(DAG_FILE))["dag"]


def test_every_job_is_valid(dag):
    manifests = check_dag(dag)

    assert list(manifests) == ["prepare", "train", "evaluate"]
    # Only a run knows which folder the training has written.
    assert [each.parameter for each in manifests.unknown["evaluate"]] == ["mounts./model"]


def test_the_training_has_as_many_pods_as_asked(dag):
    manifests = check_dag(dag, params={"workers": 8})["train"]

    jobs = [each["spec"] for each in manifests if each["kind"] == "Job"]
    assert sum(job.get("parallelism", 1) for job in jobs) == 8


def test_a_negative_learning_rate_is_refused(dag):
    with pytest.raises(InvalidJobError, match="learning_rate"):
        check_dag(dag, params={"learning_rate": -1})
