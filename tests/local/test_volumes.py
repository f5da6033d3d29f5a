"""Claims as folders on this machine."""

from pathlib import Path

import pytest


@pytest.fixture(params=["volumes", pytest.param("my volumes", marks=pytest.mark.matrix)])
def volumes(request, tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW__MPI__LOCAL_VOLUMES", str(tmp_path / request.param))
    return tmp_path / request.param


def test_a_claim_is_a_folder_that_outlasts_the_job(run_job, volumes, tmp_path):
    (volumes / "data/2027").mkdir(parents=True)
    (volumes / "data/2027/rows").write_text("1 2")
    (tmp_path / "big").mkdir()
    (tmp_path / "big/weights").write_bytes(bytes(25 * 2**20))
    mounts = {
        "/data": {"pvc": "data", "sub_path": "2027"},
        "/data/cache": {"pvc": "cache"},
        "/keys": {"secret": "keys"},
        "/on-nodes": {"host_path": "/no/such/folder"},
    }
    program = """set -e
        cat /data/rows /data/config > /data/cache/both
        cat "$AIRFLOW_MPI_LOCAL_ROOT/data/rows" > /data/copy
        wc -c < /code/weights > "$AIRFLOW_MPI_CHECKPOINTS/size"
        ls -A /previous > /checkpoints/previous
    """
    job = {"kind": "pytorch", "command": program, "mounts": mounts, "files": {"/data/config": {"text": " 3"}}}

    run = run_job(
        job | {"code": {"path": "big"}, "checkpoints": {"pvc": "models", "previous": True}}, "local"
    )

    assert run.code == 0, run
    folder = Path("models", run.value["checkpoints"]["sub_path"])
    users = (path for path in volumes.rglob("*") if path.is_file() and ".airflow-mpi" not in path.parts)
    files = {path.relative_to(volumes): path.read_text() for path in users}
    assert files == {
        Path("data/2027/rows"): "1 2",
        Path("data/2027/copy"): "1 2",
        Path("cache/both"): "1 2 3",
        folder / "size": f"{25 * 2**20}\n",
        folder / "previous": "",
    }
    assert "settings: image, mounts./keys, mounts./on-nodes." in run.log


@pytest.mark.matrix
def test_the_working_folder_may_be_on_a_claim_in_the_users_cache_folder(run_job, tmp_path, monkeypatch):
    monkeypatch.delenv("AIRFLOW__MPI__LOCAL_VOLUMES")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    run = run_job(
        {"command": "echo a > b", "working_dir": "/out/new", "mounts": {"/out": {"pvc": "p"}}}, "local"
    )

    assert (tmp_path / "airflow-mpi/volumes/p/new/b").read_text() == "a\n", run
