"""What is shipped, and that plain pip makes a working installation of it outside the checkout."""

import json
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from sandbox import airflow_home
from sandbox.airflow import Airflow
from sandbox.layout import CHECKOUT
from sandbox.system import run
from tests.support.programs import from_conda

PACKAGE = CHECKOUT / "airflow_mpi_provider"
OLDEST = ("apache-airflow==3.3.0", "apache-airflow-providers-cncf-kubernetes==12.0.0")


def install(python, folder, *arguments):
    """Return the ``bin`` folder of a new environment, in which ``pip install`` has run."""
    run(python, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--no-compile", *arguments, cwd=folder)
    where = "import airflow_mpi_provider as package; print(package.__file__)"
    assert Path(run(folder / "bin/python", "-c", where, cwd=folder).strip()).is_relative_to(folder)
    return folder / "bin"


def copy_demo(dags):
    shutil.copytree(CHECKOUT / "dags/programs", dags / "programs")
    for name in (".airflowignore", "mpi_train.py"):
        shutil.copy(CHECKOUT / "dags" / name, dags)


@pytest.mark.xdist_group("distributions")
def test_the_wheel_has_the_whole_package_and_nothing_else(distributions):
    with zipfile.ZipFile(distributions["wheel"]) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    files = (path for path in PACKAGE.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    assert shipped == {str(path.relative_to(CHECKOUT)) for path in files}
    assets = ("py.typed", "ui/static/page.css", "ui/templates/job.html", "render/scripts/lead.sh")
    assert shipped >= {f"{PACKAGE.name}/{name}" for name in assets}


@pytest.mark.xdist_group("distributions")
def test_the_installed_wheel_runs_the_demo(distributions, kube, kubeconfig, tmp_path):
    """The quick form: only the wheel is installed, and its dependencies are borrowed."""
    programs = install(sys.executable, tmp_path / "venv", "--no-deps", distributions["wheel"])
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    # Python does not read the .pth files of a folder added this way, so the checkout stays out.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    copy_demo(tmp_path / "dags")
    database = airflow_home.copy_database(tmp_path / "airflow.db")
    settings = {"database.sql_alchemy_conn": database, "core.load_examples": False, "mpi.backend": "native"}
    connection = {"conn_type": "kubernetes", "extra": {"namespace": kube.namespace}}
    environment = airflow_home.environment(tmp_path, settings) | {
        "KUBECONFIG": str(kubeconfig),
        "AIRFLOW_CONN_KUBERNETES_DEFAULT": json.dumps(connection),
    }

    demo = ("dags", "test", "mpi_train", "--conf", '{"epochs": 2}')
    assert "The loss fell" in run(programs / "python", "-m", "airflow", *demo, cwd=tmp_path, env=environment)
    assert "Succeeded" in run(programs / "airflow-mpi", "ls", cwd=tmp_path, env=environment)


@pytest.mark.matrix
@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    ("source", "python", "pins"),
    [("wheel", "3.11", OLDEST), ("sdist", "3.13", ()), ("git", "3.14", ())],
    ids=["wheel-oldest", "sdist-3.13", "git-newest"],
)
def test_a_new_environment_runs_the_demo(
    source, python, pins, distributions, kube, kubeconfig, run_demo, tmp_path, monkeypatch
):
    """The git URL installs the last commit, not the working tree."""
    # Compiling only what is imported takes a fraction of the time.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    target = distributions.get(source, f"git+{CHECKOUT.as_uri()}")
    programs = install(from_conda(f"python={python}") / "python", tmp_path / "venv", target, *pins)
    run(programs / "pip", "check")
    print(*(line for line in run(programs / "pip", "freeze").splitlines() if "airflow" in line), sep="\n")

    monkeypatch.setattr(airflow_home, "PROGRAM", programs / "airflow")
    copy_demo(tmp_path / "dags")
    connections = {"kubernetes_default": {"kube_config_path": str(kubeconfig), "namespace": kube.namespace}}
    database = f"sqlite:///{tmp_path}/airflow.db?timeout=60"
    with Airflow(tmp_path, connections=connections, database_url=database) as airflow:
        run_demo(airflow)
        assert "Succeeded" in run(programs / "airflow-mpi", "ls", env={"KUBECONFIG": str(kubeconfig)})
    shutil.rmtree(tmp_path / "venv")
