"""What is shipped, and that plain pip adds it to a working Airflow without changing that."""

import json
import shutil
import tomllib
import zipfile

import pytest

from sandbox.airflow import Airflow
from sandbox.layout import CHECKOUT
from sandbox.system import run
from tests.install.jobs import Jobs
from tests.support.airflow import running_airflow
from tests.support.installations import PYTHONS, Installation
from tests.support.jobs import IMAGE

pytestmark = pytest.mark.timeout(1200)

PACKAGE = CHECKOUT / "airflow_mpi_provider"
OLDEST, *_, NEWEST = PYTHONS


def test_the_wheel_has_the_whole_package_and_nothing_else(distributions):
    with zipfile.ZipFile(distributions["wheel"]) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    files = (path for path in PACKAGE.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    assert shipped == {str(path.relative_to(CHECKOUT)) for path in files}
    assets = ("py.typed", "ui/static/page.css", "ui/templates/job.html", "agent/scripts/start.sh")
    assert shipped >= {f"{PACKAGE.name}/{name}" for name in assets}


@pytest.mark.matrix
@pytest.mark.parametrize("extras", ["cncf.kubernetes", ""])
@pytest.mark.parametrize("version", PYTHONS)
def test_pip_changes_no_installed_package(version, extras, distributions, tmp_path):
    installation, wheel = Installation(tmp_path / "venv", version, extras), distributions["wheel"]

    # With a Kubernetes client already there, not even a `pip install` without constraints does.
    if extras:
        plan = json.loads(installation.pip("install", "--dry-run", "--quiet", "--report=-", wheel))
        assert [each["metadata"]["name"] for each in plan["install"]] == ["airflow-mpi-provider", "regex"]
    installation.add(wheel)


@pytest.mark.matrix
def test_the_oldest_airflow_runs_blocking_and_deferred_jobs(distributions, kube, kubeconfig, tmp_path):
    """With each dependency at its lower bound, and without the ``cncf.kubernetes`` provider."""
    needs = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
    lowest = [need.replace(">=", "==") for need in needs]
    installation = Installation(tmp_path / "venv", OLDEST, extras="", pins=lowest).add(distributions["wheel"])

    with running_airflow(tmp_path, program=installation.airflow) as airflow:
        Jobs(airflow, kube, kubeconfig).finish()

    command = installation.airflow.with_name("airflow-mpi")
    assert "Succeeded" in run(command, "ls", env={"KUBECONFIG": str(kubeconfig)})


_LOOP = """\
from airflow.sdk import DAG, task, task_group
from airflow_mpi_provider import MPIJobOperator, MPIJobSensor

with DAG("loop"):

    @task_group
    def passes():
        train = MPIJobOperator(task_id="train", image={image!r}, command="true", deferrable=True)
        watch = MPIJobSensor(task_id="watch", job={{"task_id": "passes.train"}}, poke_interval=1)

        @task
        def compare(trained, watched):
            assert trained["name"] == watched["name"]

        train >> watch
        compare(train.output, watch.output)

    passes.loop(max_iterations=2)
"""


def test_the_newest_airflow_runs_a_job_for_each_pass_of_a_loop(distributions, kube, kubeconfig, tmp_path):
    """`make test-all` runs all of tests/airflow on it."""
    installation = Installation(tmp_path / "venv", NEWEST, extras="").add(distributions["wheel"])
    connections = {"kubernetes_default": {"kube_config_path": str(kubeconfig), "namespace": kube.namespace}}
    airflow = Airflow(
        tmp_path,
        program=installation.airflow,
        connections=connections,
        settings={"mpi.min_deferral": 0, "mpi.backend": "native"},
        database_url=f"sqlite:///{tmp_path}/airflow.db",
    )
    (airflow.dags / "loop.py").write_text(_LOOP.format(image=IMAGE))

    airflow.cli("dags", "test", "loop")

    assert len(kube.names("jobs", "airflow-mpi/kind")) == 2


@pytest.mark.matrix
@pytest.mark.parametrize("source", ["sdist", "git"])
def test_the_sdist_and_the_git_url_run_the_demo(source, distributions, kube, kubeconfig, run_demo, tmp_path):
    """The git URL installs the last commit, not the working tree."""
    target = distributions.get(source, f"git+{CHECKOUT.as_uri()}")
    installation = Installation(tmp_path / "venv", NEWEST, extras="").add(target)
    shutil.copytree(CHECKOUT / "dags/programs", tmp_path / "dags/programs")
    for name in (".airflowignore", "mpi_train.py"):
        shutil.copy(CHECKOUT / "dags" / name, tmp_path / "dags")
    connections = {"kubernetes_default": {"kube_config_path": str(kubeconfig), "namespace": kube.namespace}}

    with running_airflow(tmp_path, program=installation.airflow, connections=connections) as airflow:
        run_demo(airflow)
