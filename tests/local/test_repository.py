"""A repository as it is checked out, on the local back end."""

import pytest

from tests.support.repository import editable_project, wheel, write

TRAIN = """
import os, sys, extra
print("sees", extra.VERSION, open(sys.argv[1]).read(), os.environ["WANDB_RUN_ID"], end=";\\n")
"""


@pytest.mark.parametrize("kind", ["pytorch", pytest.param("mpi", marks=pytest.mark.matrix)])
def test_pods_build_one_after_another_and_never_in_the_checkout(run_job, tmp_path, kind):
    files = {
        "src/acme/train.py": TRAIN,
        "configs/a.yaml": "rate",
        "requirements/train.txt": "--no-index\n-f ../wheels\n-c pins.txt\n-e .\n",
        "requirements/pins.txt": "extra<2\n",
    }
    checkout = write(tmp_path / "project", files | editable_project(dependencies=["extra"]))
    wheel(checkout / "wheels", "extra")
    wheel(checkout / "wheels", "extra", version="2.0")
    before = {path: path.stat().st_mtime_ns for path in (checkout, *checkout.rglob("*"))}
    job = {
        "kind": kind,
        "workers": 2,
        "code": {"path": "project"},
        "requirements": "requirements/train.txt",
        "command": "echo training $AIRFLOW_MPI_TRAINING_ID; python -m acme.train configs/a.yaml",
    }

    finished = run_job(job, "local")

    assert finished.code == 0, finished
    training_id = finished.log.partition("] training ")[2][:32]
    assert f"[rank 0] sees 1.0 rate {training_id};" in finished.log
    assert f"[rank 1] sees 1.0 rate {training_id}-rank1;" in finished.log
    assert "pip installed acme-2.0, extra-1.0 in " in finished.log
    assert "Collecting" not in finished.log
    assert {path: path.stat().st_mtime_ns for path in (checkout, *checkout.rglob("*"))} == before
