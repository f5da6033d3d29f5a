"""Each kind's example job trains for real, and each kind fails and cleans up as promised."""

import pytest

from sandbox.layout import CHECKOUT

EXAMPLES = CHECKOUT / "dags/jobs"


@pytest.mark.matrix
def test_the_mpi_example_trains_across_pods(run_job, backend):
    result = run_job(EXAMPLES / "mpi.yaml", backend).value["result"]

    assert result["loss"] < result["first_loss"]
    assert len(set(result["hosts"])) == 2


def test_chainermn_trains_across_the_master_and_differing_worker_sets(run_job):
    result = run_job(EXAMPLES / "chainer.yaml").value["result"]

    assert result["loss"] < result["first_loss"] / 2
    assert result["in_step"]
    roles = [host.split("-", 3)[3] for host in result["hosts"]]
    assert roles == ["master-0", "worker-small-0", "worker-large-0", "worker-large-0"]


def test_a_chainer_job_without_sets_runs_on_one_pod_and_needs_no_sshd(run_job, kube):
    job = {
        "kind": "chainer",
        "image": "airflow-mpi-nosshd:dev",
        "command": "echo rank $OMPI_COMM_WORLD_RANK of $AIRFLOW_MPI_NP",
        "master": {"slots": 2},
        "clean_pod_policy": "Running",
    }

    run = run_job(job)

    assert run.code == 0
    assert "rank 0 of 2" in run.log
    assert "rank 1 of 2" in run.log
    [master] = kube.pods()
    assert "master" in master["metadata"]["name"]


@pytest.mark.kind("mxnet")
def test_mxnet_trains_with_a_parameter_server(run_job, backend, kube):
    run = run_job(EXAMPLES / "mxnet.yaml", backend)

    assert run.value["result"]["weights"] == [2.0, -3.0, 0.5]
    assert "worker 1 of 2 has weights [2.0, -3.0, 0.5]" in run.log
    kube.wait_for_no_pods()


def test_mxnet_overrides_reach_their_index_alone(run_job):
    job = {
        "kind": "mxnet",
        "command": 'echo "$DMLC_ROLE ${DMLC_WORKER_ID-}/$DMLC_NUM_WORKER is $SIZE."',
        "env_vars": {"SIZE": "usual"},
        "workers": 3,
        "worker": {"overrides": {"0": {"env_vars": {"SIZE": "large"}}}},
    }

    run = run_job(job, "auto")

    assert (run.code, run.value["backend"]) == (0, "native")
    for line in (
        "scheduler /3 is usual",
        "worker 0/3 is large",
        "worker 1/3 is usual",
        "worker 2/3 is usual",
    ):
        assert line in run.log


@pytest.mark.kind("mxnet")
def test_a_failed_mxnet_server_fails_the_job(run_job, backend, kube):
    job = {"kind": "mxnet", "command": "sleep 600", "server": {"command": "echo out of luck; exit 5"}}

    run = run_job(job, backend)

    assert (run.code, run.value["state"]) == (1, "Failed")
    assert "server" in run.log.partition("out of luck")[0]
    assert "code 5" in run.log
    kube.wait_for_no_pods()


@pytest.mark.matrix
@pytest.mark.kind("mxnet")
def test_an_mxnet_worker_that_outlasts_the_scheduler_decides(run_job, backend):
    job = {"kind": "mxnet", "command": "true", "worker": {"command": "sleep 15; echo still here; exit 3"}}

    run = run_job(job, backend)

    assert run.code == 1
    assert "still here" in run.log


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("policy", "left"),
    [
        ("All", {}),
        ("Running", {"master": "Succeeded"}),
        ("None", {"master": "Succeeded", "worker": "Running"}),
    ],
)
def test_chainer_pods_remain_as_the_policy_says(run_job, kube, policy, left):
    job = {"kind": "chainer", "command": "true", "worker_sets": {"a": {}}, "clean_pod_policy": policy}

    assert run_job(job).code == 0

    kube.wait_for(lambda: phases(kube) == left, f"{left} to remain")


@pytest.mark.matrix
@pytest.mark.kind("mxnet")
@pytest.mark.parametrize("policy", ["All", "Running", "None"])
def test_mxnet_pods_remain_as_the_policy_says(run_job, backend, kube, policy):
    job = {"kind": "mxnet", "command": "true", "server": {"command": "sleep 600"}, "clean_pod_policy": policy}
    finished = {"scheduler": "Succeeded", "worker": "Succeeded"}
    left = {"All": {}, "Running": finished, "None": finished | {"server": "Running"}}[policy]

    assert run_job(job, backend).code == 0

    kube.wait_for(lambda: phases(kube) == left, f"{left} to remain")


def phases(kube):
    return {pod["metadata"]["labels"]["airflow-mpi/role"]: pod["status"]["phase"] for pod in kube.pods()}
