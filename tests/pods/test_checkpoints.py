"""The folders of `checkpoints` in real pods. tests/airflow/test_checkpoints.py has how they are chosen."""

import os
import secrets

import pytest
from airflow.sdk import DAG

from airflow_mpi_provider import MPIJobOperator, PyTorchJobOperator
from tests.support.jobs import IMAGE
from tests.support.volumes import claim

NOT_ROOT = "airflow-mpi-nonroot:dev"


def test_pods_that_are_not_root_write_a_folder_that_the_next_task_mounts(dag_test, kube, tmp_path):
    def tasks():
        train = MPIJobOperator(
            task_id="train",
            image=NOT_ROOT,
            command="[ -z $(ls /previous) ] && [ ! -w /previous ] && id -u >$AIRFLOW_MPI_CHECKPOINTS/model",
            checkpoints={"pvc": "models", "sub_path": "team a/$(x)", "previous": True},
            clean_pod_policy="None",
        )
        mounts = {"/model": train.output["checkpoints"]}
        PyTorchJobOperator(
            task_id="evaluate", image=NOT_ROOT, command="echo ::result::$(cat /model/*)", mounts=mounts
        )

    with claim(kube, "models", tmp_path) as volume:
        # Only this user may write there, and not in a folder that the kubelet would make.
        os.chown(volume, 1000, 1000)
        volume.chmod(0o755)
        tested = dag_test(tasks, default_args={"backend": "native"})

    assert tested.xcom("evaluate", "result") == 1000, tested
    mount = tested.xcom("train")["checkpoints"]
    assert mount["pvc"] == "models" and mount["sub_path"].startswith("team a/$(x)/")
    assert [path.name for path in (volume / mount["sub_path"]).iterdir()] == ["model"]
    (launcher,) = kube.pods("launcher")
    assert launcher["metadata"]["labels"]["airflow-mpi/job-id"] == tested.xcom("train")["job_id"]
    assert not any("persistentVolumeClaim" in each for each in launcher["spec"]["volumes"])


@pytest.mark.matrix
def test_a_volume_that_the_user_cannot_write_is_named_at_once(run_job, kube, tmp_path):
    with claim(kube, "models", tmp_path) as volume:
        volume.chmod(0o755)
        run = run_job(
            {"kind": "pytorch", "image": NOT_ROOT, "command": "true", "checkpoints": {"pvc": "models"}}
        )

    assert "user cannot write to the volume of `checkpoints`" in run.value["failure"]["summary"]
    assert "claim models" in run.log and "fsGroup" in run.log
    assert list(volume.iterdir()) == []


@pytest.mark.matrix
def test_a_host_path_that_lacks_the_previous_folder_is_not_taken_for_a_first_run(dag_test, tmp_path):
    with DAG(f"nightly_{secrets.token_hex(4)}") as dag:
        volume = {"host_path": str(tmp_path / "volume"), "previous": True}
        PyTorchJobOperator(task_id="train", image=IMAGE, command="true", checkpoints=volume, backend="native")
    assert dag_test(dag).state == "success"
    (tmp_path / "volume").rename(tmp_path / "on-another-node")

    assert "the last run's checkpoints are not on this node" in str(dag_test(dag).error)
