"""Local jobs go through the same fixtures as any other, with no cluster behind them."""

import tempfile

import pytest


@pytest.fixture
def route(tmp_path):
    return tmp_path / "no-kubeconfig"


@pytest.fixture(autouse=True)
def temp_folder(tmp_path_factory, monkeypatch, loopback_only):
    """Where jobs put their folders. Every test ends by checking that they took them away."""
    folder = tmp_path_factory.mktemp("temp_folder")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    assert not list(folder.glob("airflow-mpi-*"))
