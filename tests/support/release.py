"""The code of the first release, from the checkout's history."""

import io
import subprocess
import tarfile

import pytest

from sandbox.layout import CHECKOUT

RELEASE = "c4185fe"


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A folder that holds its package."""
    archive = subprocess.run(
        ["git", "archive", RELEASE, "airflow_mpi_provider"], cwd=CHECKOUT, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"This checkout does not have the commit {RELEASE}.")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder
