"""This package, or Airflow, is upgraded while jobs run."""

import signal
from contextlib import contextmanager

import pytest

from airflow_mpi_provider.job.stored import tracking
from sandbox.airflow_api import poll
from sandbox.system import run
from tests.install.jobs import Jobs, pages
from tests.support.airflow import running_airflow
from tests.support.installations import Installation
from tests.support.jobs import IMAGE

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


_SUCCEEDS_THEN_FAILS = """\
import datetime, pathlib, time
from airflow.sdk import DAG, task

def fail_once(context, result):
    if context["ti"].try_number == 1:
        print("the success is stored")
        while not pathlib.Path({paused!r}).exists():
            time.sleep(0.2)
        raise RuntimeError("after the job's success")

with DAG("stored", default_args={{"retries": 1, "retry_delay": datetime.timedelta(0)}}):
    for name, folder in {folders!r}.items():
        job = {{"image": {image!r}, "backend": "native", "code": {{"path": folder}}}}

        @task.mpi(task_id=name, post_execute=fail_once, **job)
        def train():
            return open("code/rate").read()

        train()
"""


@pytest.mark.matrix
def test_the_releases_success_is_taken_only_by_the_unchanged_task(release, kube, kubeconfig, tmp_path):
    folders = {name: tmp_path / name for name in ("unchanged", "edited")}
    for folder in folders.values():
        folder.mkdir()
        for name, text in {".gitignore": "*.log", "old.log": "", "rate": "0.1"}.items():
            (folder / name).write_text(text)
    paused = tmp_path / "paused"
    paths = {name: str(folder) for name, folder in folders.items()}
    with running_airflow(tmp_path, variables={"PYTHONPATH": str(release)}) as airflow:
        extra = {"kube_config_path": str(kubeconfig), "namespace": kube.namespace}
        airflow.api.add_connection("kubernetes_default", extra)
        draft = tmp_path / "stored.py"
        draft.write_text(_SUCCEEDS_THEN_FAILS.format(paused=str(paused), folders=paths, image=IMAGE))
        draft.rename(airflow.dags / draft.name)
        dag_run = airflow.api.trigger("stored")
        tasks = [dag_run.task(name) for name in folders]
        for task in tasks:
            task.wait("running")
            task.wait_for_log("the success is stored")
        airflow.api.request("PATCH", "dags/stored", {"is_paused": True})
        paused.touch()
        for task in tasks:
            task.wait("up_for_retry")
        airflow.kill(*COMPONENTS)
        # Only Airflow still knows of the successes.
        for name in kube.names("jobs", tracking.KIND):
            kube.delete("jobs", name)
        (folders["edited"] / "rate").write_text("0.2")

        del airflow.environment["PYTHONPATH"]
        airflow.start(*COMPONENTS)
        airflow.api = airflow.login("admin")
        airflow.api.request("PATCH", "dags/stored", {"is_paused": False})

        assert [(task.wait(), task.xcom()) for task in tasks] == [("success", "0.1"), ("success", "0.2")]
        assert [name.partition("-")[0] for name in kube.names("jobs", tracking.KIND)] == ["edited"]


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
