"""Airflow finds the provider, and a DAG file that uses it stays cheap to parse."""

import json
import subprocess
import sys
from importlib import import_module

import pytest

from airflow_mpi_provider import __version__
from airflow_mpi_provider.provider_info import get_provider_info
from sandbox.airflow_home import PROGRAM
from tests.support.airflow import AIRFLOW, EXAMPLES, dagbag


def test_airflow_providers_list_shows_the_provider():
    output = subprocess.check_output([PROGRAM, "providers", "list", "--output", "json"], text=True)

    versions = {each["package_name"]: each["version"] for each in json.loads(output.splitlines()[-1])}
    assert versions["airflow-mpi-provider"] == __version__


def test_every_module_that_the_provider_declares_exists():
    info = get_provider_info()
    sections = ("operators", "sensors", "hooks", "triggers")
    names = [name for section in sections for entry in info[section] for name in entry["python-modules"]]

    assert len([import_module(name) for name in names]) >= len(sections)


def test_importing_the_operators_and_sensors_loads_no_kubernetes_client():
    program = """
import sys, airflow_mpi_provider as package
for name in package.__all__:
    if name.endswith(("Operator", "Sensor")):
        getattr(package, name)
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()

    assert "airflow_mpi_provider.operators.mpi" in loaded
    clients = ("kubernetes", "airflow.providers.cncf.kubernetes.hooks", "airflow_mpi_provider.kubernetes")
    assert [name for name in loaded if name.startswith(clients)] == []


@pytest.mark.skipif(AIRFLOW < (3, 1), reason="LazyDeserializedDAG has no from_dag")
def test_every_example_dag_parses_and_serializes_the_same_each_time():
    """A DAG whose serialized form changes between parses gets a new version every time."""
    from airflow.serialization.serialized_objects import LazyDeserializedDAG

    bags = [dagbag().DagBag(EXAMPLES) for _ in range(2)]

    assert bags[0].import_errors == {}
    assert {dag.fileloc for dag in bags[0].dags.values()} == set(map(str, EXAMPLES.glob("*.py")))
    first, second = (
        {name: LazyDeserializedDAG.from_dag(dag).hash for name, dag in bag.dags.items()} for bag in bags
    )
    assert first == second
