"""This package, or Airflow, is upgraded while jobs run."""

import signal
from contextlib import contextmanager

import pytest

from sandbox.airflow_api import poll
from sandbox.system import run
from tests.install.jobs import Jobs, pages
from tests.support.airflow import running_airflow
from tests.support.installations import Installation

pytestmark = pytest.mark.timeout(1200)

COMPONENTS = ("api-server", "scheduler", "dag-processor", "triggerer")


@contextmanager
def airflow_down(jobs):
    """Airflow is stopped during the block. After it the tasks take their jobs over, and those end."""
    airflow, blocking = jobs.airflow, [jobs.tasks["blocking"], jobs.tasks["function"]]
    poll(lambda: "<polyline" in jobs.page("blocking"), "the curve on the blocking task's page")
    # What the pages then show of the finished job is what Airflow's database has.
    jobs.kube.delete("jobs", jobs.run.task("short").xcom()["name"])
    names = [task.xcom("mpi_status")["job"]["name"] for task in jobs.tasks.values()]
    uids = [jobs.uids()[name] for name in names]
    # Paused, so that no retry begins before the upgrade.
    airflow.api.request("PATCH", "dags/jobs", {"is_paused": True})
    for task in blocking:
        assert airflow.signal_task(task, signal.SIGKILL)
    for task in blocking:
        task.wait("up_for_retry")
    airflow.stop("triggerer")
    airflow.kill(*COMPONENTS)

    yield

    airflow.start(*COMPONENTS)
    airflow.api = airflow.login("admin")
    assert "Succeeded" in jobs.page("short")
    assert "<polyline" in jobs.page("blocking")
    with pages(airflow) as http:
        assert "jobs / short" in http.get("jobs").text
    airflow.api.request("PATCH", "dags/jobs", {"is_paused": False})
    jobs.say("after the upgrade")
    assert [task.info()["try_number"] for task in jobs.tasks.values()] == [2, 1, 2]
    jobs.finish()
    assert [task.xcom("mpi_status")["job"]["name"] for task in jobs.tasks.values()] == names
    assert [jobs.uids()[name] for name in names] == uids


def test_the_jobs_that_the_release_started_end_under_this_code(release, kube, kubeconfig, tmp_path):
    with running_airflow(tmp_path, variables={"PYTHONPATH": str(release)}) as airflow:
        where = "import airflow_mpi_provider as package; print(package.__file__)"
        python = airflow.program.with_name("python")
        assert str(release) in run(python, "-c", where, cwd=airflow.folder, env=airflow.environment)

        with airflow_down(Jobs(airflow, kube, kubeconfig)):
            del airflow.environment["PYTHONPATH"]


@pytest.mark.matrix
def test_jobs_outlive_an_upgrade_from_airflow_3_2_to_3_3(distributions, kube, kubeconfig, tmp_path):
    installation = Installation(tmp_path / "venv", "3.2.1").add(distributions["wheel"])
    with running_airflow(tmp_path, program=installation.airflow) as airflow:
        with airflow_down(Jobs(airflow, kube, kubeconfig)):
            installation.install_airflow("3.3.1")
            airflow.cli("db", "migrate")

        assert airflow.api.request("GET", "version")["version"] == "3.3.1"


@pytest.mark.matrix
def test_the_releases_jobs_outlive_an_upgrade_from_airflow_3_3_to_3_4(
    release, distributions, kube, kubeconfig, tmp_path
):
    installation = Installation(tmp_path / "venv", "3.3.1").add(distributions["wheel"])
    variables = {"PYTHONPATH": str(release)}
    with running_airflow(tmp_path, program=installation.airflow, variables=variables) as airflow:
        with airflow_down(Jobs(airflow, kube, kubeconfig)):
            del airflow.environment["PYTHONPATH"]
            installation.install_airflow("3.4.1")
            airflow.cli("db", "migrate")

        assert airflow.api.request("GET", "version")["version"] == "3.4.1"
