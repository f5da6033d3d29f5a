"""Ordinary mistakes in a DAG show in the editor, and ordinary DAGs show none."""

import re
import subprocess
import sys

import pytest
from airflow.sdk import DAG

from airflow_mpi_provider import PyTorchJobOperator, exceptions
from sandbox.layout import CHECKOUT
from tests.support import parameter_types

DAG_FILE = """
from datetime import timedelta
from kubernetes.client import V1EnvVar
from airflow_mpi_provider import MPIJobOperator, PyTorchJobOperator, Template, TrainingJobOperator
from airflow_mpi_provider.decorators.pytorch import pytorch_task

first = MPIJobOperator(task_id="a", workers="{{ params.n }}", resources_per_worker={"gpu": 4, "cpu": 1})
MPIJobOperator(task_id="a", args=["--n", 1, first.output], time_limits={"run": timedelta(1)}, retries=2)
MPIJobOperator(task_id="a", backend=Template("{{ params.backend }}"), env_vars=[V1EnvVar(name="A")])
PyTorchJobOperator(task_id="a", env_vars={"A": {"connection": "db", "field": "login"}, "B": 1})
TrainingJobOperator(task_id="a", manifest="job.yaml", mounts={"/data": {"pvc": "data"}}, restart_on=[3])
pytorch_task(workers=2, pod={"tolerations": ["all"]}, clean_pod_policy=None)
MPIJobOperator(task_id="a", wokers=2)  # wrong
MPIJobOperator(task_id="a", resources_per_worker={"gpus": 4})  # wrong
MPIJobOperator(task_id="a", mounts={"/data": {"pcv": "data"}})  # wrong
MPIJobOperator(task_id="a", time_limits={"stal": "1m"})  # wrong
MPIJobOperator(task_id="a", backend="natve")  # wrong
PyTorchJobOperator(task_id="a", mpirun_args="-x A")  # wrong
pytorch_task(wokers=2)  # wrong
"""


def test_the_types_are_those_of_the_specs():
    assert parameter_types.PATH.read_text() == parameter_types.text(), (
        "Run python -m tests.support.parameter_types"
    )


def test_mypy_finds_each_mistake_and_nothing_else(tmp_path):
    (path := tmp_path / "some_dag.py").write_text(DAG_FILE)

    found = subprocess.run(
        [sys.executable, "-m", "mypy", path], cwd=CHECKOUT, capture_output=True, text=True
    ).stdout

    wrong = {str(number) for number, line in enumerate(DAG_FILE.splitlines(), 1) if line.endswith("# wrong")}
    assert set(re.findall(r"some_dag.py:(\d+): error", found)) == wrong, found


def test_a_dry_run_checks_the_parameters_and_prints_the_manifests(capsys):
    with DAG("dry"):
        task = PyTorchJobOperator(task_id="train", image="torch", command="python train.py", workers=2)
    task.dry_run()
    assert capsys.readouterr().out.count("kind: Job\n") == 2

    task.workers = 0
    with pytest.raises(exceptions.InvalidJobError, match="workers"):
        task.dry_run()
