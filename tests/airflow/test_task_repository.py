"""A decorated function that imports from a repository with a ``src`` folder."""

import pytest
from airflow.sdk import task

from tests.airflow.test_task_mpi import locally  # noqa: F401
from tests.support.repository import write


@pytest.mark.matrix
@pytest.mark.parametrize("backend", ["local", "native"])
def test_a_function_finds_the_package_and_its_files(request, tmp_path, backend):
    project = write(tmp_path / "project", {"src/acme/rate.py": "RATE = open('a.txt').read()", "a.txt": "0.1"})

    @task.mpi(image="airflow-mpi-nonroot:dev", backend=backend, code={"path": str(project)})
    def train():
        from acme.rate import RATE

        return RATE

    assert request.getfixturevalue("locally" if backend == "local" else "dag_test")(train).value == "0.1"
