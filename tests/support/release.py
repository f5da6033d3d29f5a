"""The code of the last release, from the checkout's history."""

import io
import subprocess
import tarfile

import pytest

from sandbox.layout import CHECKOUT

RELEASE = "f7b5c75"


def _unpack(folder):
    """Put its package into the folder, and return that."""
    archive = subprocess.check_output(["git", "archive", RELEASE, "airflow_mpi_provider"], cwd=CHECKOUT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    try:
        return _unpack(tmp_path_factory.mktemp("release"))
    except subprocess.CalledProcessError:
        pytest.skip(f"This checkout does not have the commit {RELEASE}.")
