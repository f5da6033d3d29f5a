"""The example DAGs of the other kinds. Those for MPI run under the real Airflow, in test_scenarios.py."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.airflow import EXAMPLES
from tests.support.kube import wait_for
from tests.support.volumes import claim


@pytest.mark.matrix
def test_pytorch_fine_tune_resumes_after_an_eviction(dag_test, kube, tmp_path):
    def evict():
        wait_for(lambda: list(volume.glob("*.pt")), "a checkpoint", timeout=400)
        kube.evict(kube.names("pods", "airflow-mpi/role=worker")[0])

    with claim(kube, "checkpoints", tmp_path) as volume, ThreadPoolExecutor() as pool:
        eviction = pool.submit(evict)
        tested = dag_test(EXAMPLES / "pytorch_fine_tune.py", {"epochs": 12, "pause": 0.5})

    eviction.result()
    assert (tested.value["restarts"], tested.value["metrics"]["epoch"]) == (1, 12)
    assert "[rank 1] resuming after epoch" in tested.log
    assert tested.value["metrics"]["loss"] < 0.1
    kube.wait_for_no_pods()


@pytest.mark.matrix
def test_chainer_train(dag_test, kube):
    tested = dag_test(EXAMPLES / "chainer_train.py")

    assert tested.states == {"train": "success", "wait": "success"}
    result = tested.xcom("wait", "result")
    assert result["loss"] < result["first_loss"] / 2
    assert len(result["hosts"]) == 4
    kube.wait_for_no_pods()


@pytest.mark.matrix
def test_mxnet_train(dag_test, kube):
    tested = dag_test(EXAMPLES / "mxnet_train.py")

    assert tested.state == "success"
    assert (tested.value["kind"], tested.value["result"]["weights"]) == ("mxnet", [2.0, -3.0, 0.5])
    kube.wait_for_no_pods()
