"""The example DAGs of the other kinds. Those for MPI run under the real Airflow, in test_scenarios.py."""

from tests.support.airflow import EXAMPLES


def test_chainer_train(dag_test, kube):
    tested = dag_test(EXAMPLES / "chainer_train.py")

    assert tested.states == {"train": "success", "wait": "success"}
    result = tested.xcom("wait", "result")
    assert result["loss"] < result["first_loss"] / 2
    assert len(result["hosts"]) == 4
    kube.wait_for_no_pods()


def test_mxnet_train(dag_test, kube):
    tested = dag_test(EXAMPLES / "mxnet_train.py")

    assert tested.state == "success"
    assert (tested.value["kind"], tested.value["result"]["weights"]) == ("mxnet", [2.0, -3.0, 0.5])
    kube.wait_for_no_pods()
