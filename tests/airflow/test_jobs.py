"""Real pods, run by ``dag.test()``: how a job ends, and what it leaves behind."""

import re
from datetime import timedelta
from itertools import product

import pytest

from airflow_mpi_provider import MPIJobOperator, PyTorchJobOperator
from airflow_mpi_provider.exceptions import JobFailedError
from tests.support.jobs import IMAGE
from tests.support.training import ACCELERATE, training

PROGRAM = """
rank=$OMPI_COMM_WORLD_RANK
echo "rank $rank is on $(uname -n)"
if [ "$rank" = 0 ]; then
    echo '::metric::{"loss": 0.25}'
    echo "::result::{\\"task\\": \\"$AIRFLOW_CTX_TASK_ID\\", \\"ranks\\": $AIRFLOW_MPI_NP}"
elif [ -n "$FAIL" ]; then
    sleep 1
    echo "the last words of rank 1" >&2
    exit 7
fi
"""


def endings():
    """`make test` has each mode with both endings, and each policy; the rest is the matrix."""
    usual = [(False, "All", False), (False, "Running", True), (True, "Running", False), (True, "None", True)]
    for deferrable, policy, fails in product((False, True), ("All", "Running", "None"), (False, True)):
        name = f"{'deferred' if deferrable else 'blocking'}-{policy}-{'failing rank' if fails else 'success'}"
        marks = () if (deferrable, policy, fails) in usual else pytest.mark.matrix
        yield pytest.param(deferrable, policy, fails, id=name, marks=marks)


@pytest.mark.parametrize(("deferrable", "policy", "fails"), list(endings()))
def test_the_task_ends_as_its_job_does(dag_test, kube, backend, deferrable, policy, fails):
    tested = dag_test(
        MPIJobOperator(
            task_id="train",
            image=IMAGE,
            command=PROGRAM,
            env_vars={"FAIL": "yes" if fails else ""},
            workers=2,
            clean_pod_policy=policy,
            backend=backend,
            deferrable=deferrable,
        )
    )

    (job,) = kube.list("mpijobs" if backend == "kubeflow" else "jobs", "airflow-mpi/kind")
    name = job["metadata"]["name"]
    stem = name.removesuffix("-launcher")
    assert ("Pausing task as DEFERRED" in tested.log) == deferrable
    assert tested.log.count(f"rank 0 is on {stem}-worker-0") == 1
    assert f"rank 1 is on {stem}-worker-1" in tested.log
    status = tested.xcom("train", "mpi_status")
    if fails:
        assert (tested.state, status["state"]) == ("failed", "Failed")
        assert type(tested.error) is JobFailedError
        headline, _, rest = str(tested.error).partition("\n")
        assert "rank 1" in headline.lower()
        assert "code 7" in headline
        assert "the last words of rank 1" in rest
        assert tested.error.job["name"] == name
        assert tested.value is None
    else:
        assert (tested.state, status["state"]) == ("success", "Succeeded")
        value = tested.value
        assert value.pop("started_at") <= value.pop("finished_at")
        assert value.pop("usage")["cpu_seconds"] > 0
        assert value == {
            "name": name,
            "namespace": kube.namespace,
            "kind": "mpi",
            "backend": backend,
            "state": "Succeeded",
            "restarts": 0,
            "workers": 2,
            "alternative": 0,
            "result": {"task": "train", "ranks": 2},
            "metrics": {"loss": 0.25},
            "gpu_seconds": 0,
            "goodput": 1,
            "job_id": job["metadata"]["labels"]["airflow-mpi/job-id"],
            "checkpoints": None,
            "stragglers": [],
            "failure": None,
        }
        assert tested.xcom("train", "result") == value["result"]
        assert tested.xcom("train", "metrics") == value["metrics"]

    def roles():
        pods = [pod for pod in kube.pods() if "deletionTimestamp" not in pod["metadata"]]
        return sorted(pod["metadata"]["labels"]["airflow-mpi/role"] for pod in pods)

    assert roles() == {"All": [], "Running": ["launcher"], "None": ["launcher", "worker", "worker"]}[policy]


def test_the_retry_of_a_deferred_failure_runs_a_new_job(dag_test):
    tested = dag_test(
        MPIJobOperator(
            task_id="train",
            image=IMAGE,
            command='[ "$AIRFLOW_CTX_TRY_NUMBER" = 2 ]',
            backend="native",
            deferrable=True,
            retries=1,
            retry_delay=timedelta(0),
        )
    )

    assert (tested.state, tested.tries) == ("success", {"train": 2}), tested
    assert tested.log.count("Created job") == 2


@pytest.mark.matrix
def test_an_operators_launcher_trains_together(dag_test, kube):
    job = training(
        ACCELERATE, "accelerate launch /train.py", slots_per_worker=1, launch="{{ 'per_' ~ 'pod' }}"
    )
    del job["kind"]

    tested = dag_test(PyTorchJobOperator(task_id="train", backend="native", **job))

    assert tested.state == "success"
    assert "2 ranks have joined one process group" in tested.log
    assert len(set(re.findall(r"trained rank=\d weights=(\S+)", tested.log))) == 1
