"""``@task.mpi`` and its example DAGs under Airflow: as local processes, and on real pods."""

import json
import random
import re
import secrets
import sqlite3
from contextlib import closing
from datetime import date, timedelta

import psutil
import pytest
from airflow.sdk import task

from airflow_mpi_provider._airflow.compat.names import airflow_errors
from airflow_mpi_provider.decorators.function_run import FunctionTask
from airflow_mpi_provider.exceptions import InvalidJobError, JobFailedError, JobTimeoutError
from tests.support.airflow import EXAMPLES
from tests.support.jobs import IMAGE

TRICKY = "{{ ds }} $(id) 'é' ::metric::{}"


@pytest.fixture
def locally(bare_dag_test, monkeypatch, loopback_only):
    monkeypatch.setenv("AIRFLOW__MPI__BACKEND", "local")
    return bare_dag_test


def everything(tmp_path, **options):
    """Upstream values, the context, a helper module, a file, and a value of 2 MB amid other output."""
    (tmp_path / "helpers.py").write_text("def double(x): return 2 * x")

    def tasks():
        @task
        def text():
            return TRICKY

        @task
        def square(n):
            return n * n

        @task.mpi(workers=2, code={"path": str(tmp_path)}, files={"/etc/own": {"text": "mine"}}, **options)
        def train(text, squares, dag_id, run_id):
            import os
            import random
            import sys

            from helpers import double
            from mpi4py import MPI

            world = MPI.COMM_WORLD
            assert os.environ["AIRFLOW_CTX_DAG_ID"] == dag_id
            with open(os.environ.get("AIRFLOW_MPI_LOCAL_ROOT", "") + "/etc/own") as file:  # noqa: PTH123
                own = file.read()
            ranks = world.allgather(double(world.rank))
            if world.rank:
                for step in range(500):
                    print("step", step)
                return object()
            print('::metric::{"loss": 0.25}')
            print("saving", end="", file=sys.stderr)
            dice = random.Random(0)
            weights = [dice.random() for _ in range(100_000)]
            return {"seen": [text, squares, run_id, own, ranks], "weights": weights, 1: float("nan")}

        train(text(), square.expand(n=[2, 3]), dag_id="{{ dag.dag_id }}")

    return tasks


def check_everything(tested):
    assert tested.state == "success", tested
    dice = random.Random(0)
    expected = {"seen": [TRICKY, [4, 9], tested.run_id, "mine", [0, 2]], "1": "NaN"}
    expected["weights"] = [dice.random() for _ in range(100_000)]
    assert len(json.dumps(tested.xcom("train", "mpi_status"))) < 10_000
    assert not re.search(r"[A-Za-z0-9+/]{200}", tested.log)
    assert tested.xcom("train") == tested.xcom("train", "result") == expected
    assert tested.xcom("train", "metrics") == {"loss": 0.25}


def test_a_function_runs_on_local_ranks(locally, tmp_path):
    check_everything(locally(everything(tmp_path, deferrable=True)))


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"image": IMAGE, "backend": "native", "deferrable": True}, id="deferred"),
        pytest.param({"image": "airflow-mpi-nonroot:dev"}, id="not root", marks=pytest.mark.matrix),
        pytest.param(
            {"image": "airflow-mpi-mpich:dev", "mpi_implementation": "MPICH"},
            id="mpich",
            marks=pytest.mark.matrix,
        ),
    ],
)
def test_a_function_runs_on_pods(dag_test, tmp_path, options):
    check_everything(dag_test(everything(tmp_path, **options)))


def test_an_argument_named_as_a_parameter_arrives_unchanged(locally):
    @task.mpi
    def train(env_vars):
        return env_vars

    assert locally(lambda: train(env_vars=[{"name": "A", "value": "1"}])).value == [
        {"name": "A", "value": "1"}
    ]


def one_rank_raises(**options):
    @task.mpi(workers=2, **options)
    def train():
        import os

        # The other rank is left waiting in MPI_Init.
        if "1" in (os.environ.get("OMPI_COMM_WORLD_RANK"), os.environ.get("PMI_RANK")):
            raise KeyError("no such shard")
        from mpi4py import MPI

        MPI.COMM_WORLD.barrier()

    return train


def check_raised(tested):
    assert isinstance(tested.error, JobFailedError), tested
    headline, *details = str(tested.error).splitlines()
    assert "Rank 1" in headline
    assert "KeyError: 'no such shard'" in headline
    assert any(line.endswith(", in train") for line in details)


def test_an_exception_ends_all_local_ranks(locally):
    check_raised(locally(one_rank_raises()))


@pytest.mark.parametrize(
    ("image", "implementation"),
    [(IMAGE, "OpenMPI"), pytest.param("airflow-mpi-mpich:dev", "MPICH", marks=pytest.mark.matrix)],
)
def test_an_exception_ends_all_pods(dag_test, image, implementation):
    check_raised(dag_test(one_rank_raises(image=image, mpi_implementation=implementation, backend="native")))


def test_a_pytorch_function_runs_on_pods(dag_test):
    @task.pytorch(image="airflow-mpi-torch:dev", workers=2, backend="native")
    def train(factor):
        import torch

        torch.distributed.init_process_group("gloo")
        total = torch.tensor(torch.distributed.get_rank() + 1)
        torch.distributed.all_reduce(total)
        return factor * int(total)

    assert dag_test(lambda: train(10)).value == 30


def test_a_traceback_names_the_users_file_and_line(locally):
    @task.pytorch(workers=2)
    def train():
        import os

        return 1 / (1 - int(os.environ["RANK"]))

    line = train.function.__code__.co_firstlineno + 4

    error = locally(train).error
    assert f'File "{__file__}", line {line}, in train' in str(error)
    assert error.failure["rank"] == 1


@pytest.mark.parametrize("backend", ["local", pytest.param("native", marks=pytest.mark.matrix)])
def test_a_traceback_quotes_code_and_neither_the_function_nor_files(request, tmp_path, backend):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/of_code.py").write_text("def fail(token):\n    return 1 / 0  # shown\n")
    of_files = "import of_code\ndef call(token):\n    of_code.fail(\n        'TOKEN of files'\n    )\n"

    @task.mpi(
        image=IMAGE,
        backend=backend,
        files={"/of_files.py": {"text": of_files}},
        code={"path": str(tmp_path / "project")},
    )
    def train():
        import of_files

        try:
            of_files.call("TOKEN of the function")
        except ZeroDivisionError as error:
            raise ExceptionGroup("several", [error]) from error

    error = str(request.getfixturevalue("locally" if backend == "local" else "dag_test")(train).error)

    assert 'of_files.py", line 3, in call' in error
    assert "return 1 / 0  # shown" in error
    assert "TOKEN" not in error


def test_execution_timeout_ends_local_ranks(locally):
    @task.mpi(execution_timeout=timedelta(seconds=3))
    def train():
        import time

        time.sleep(600)

    before = set(psutil.Process().children())
    tested = locally(train)

    # On a busy machine the time can be up before the job exists.
    assert isinstance(tested.error, JobTimeoutError | airflow_errors.AirflowTaskTimeout), tested
    assert set(psutil.Process().children()) <= before


def test_returning_none_is_a_success_and_exiting_is_not(locally):
    @task.mpi
    def train(leave):
        if leave:
            raise SystemExit

    tested = locally(lambda: train.expand(leave=[False, True]))

    assert tested.states == {"train[0]": "success", "train[1]": "failed"}
    assert "return value did not arrive" in str(tested.error)


def test_a_set_and_a_date_reach_the_next_task_and_too_much_fails_without_a_retry(locally):
    @task.mpi(retries=2, retry_delay=timedelta(0))
    def train(size):
        import datetime

        return {"x" * size, datetime.date(2026, 1, 2)}

    @task
    def check(value):
        assert value == {"x", date(2026, 1, 2)}

    tested = locally(lambda: (check(train(1)), train.override(task_id="large")(2**21)))

    assert tested.states == {"train": "success", "check": "success", "large": "failed"}
    assert tested.tries["large"] == 1
    assert isinstance(tested.error, JobFailedError)
    assert "the limit is 2,097,152" in str(tested.error)


@pytest.mark.parametrize(
    ("dies_in", "deferrable"), [("_collect", False), pytest.param("finish", True, marks=pytest.mark.matrix)]
)
def test_a_retry_gets_a_large_value_without_training_again(dag_test, monkeypatch, dies_in, deferrable):
    """The first try dies before it has read the value, or after it has deleted the pod with the log."""
    original = getattr(FunctionTask, dies_in)

    def first_try_dies(self, *args, **kwargs):
        if self.ti.try_number == 1:
            raise RuntimeError("the worker is gone")
        return original(self, *args, **kwargs)

    monkeypatch.setattr(FunctionTask, dies_in, first_try_dies)

    @task.mpi(image=IMAGE, backend="native", deferrable=deferrable, retries=1, retry_delay=timedelta(0))
    def train():
        return [n / 7 for n in range(20_000)]

    tested = dag_test(train)

    assert (tested.state, tested.tries) == ("success", {"train": 2}), tested
    assert tested.value == [n / 7 for n in range(20_000)]
    assert tested.xcom("train", "mpi_status")["job"]["name"].endswith("-0-launcher")
    assert ("adopting it" in tested.log) == (dies_in == "_collect")


@pytest.mark.parametrize(
    ("options", "argument", "complaint"),
    [
        ({}, {1, 2}, "argument value is of type set"),
        ({"backend": "native", "image": IMAGE, "wait": False}, 1, "cannot have wait=False"),
        ({"files": "nonsense"}, 1, "files: "),
    ],
)
def test_a_call_that_cannot_work_fails_without_a_retry(locally, options, argument, complaint):
    @task.mpi(retries=2, **options)
    def train(value):
        return value

    tested = locally(lambda: train(argument))

    assert isinstance(tested.error, InvalidJobError), tested
    assert complaint in str(tested.error)
    assert tested.tries == {"train": 1}


def test_a_command_is_refused_when_the_dag_is_parsed():
    @task.mpi(command="python train.py")
    def train():
        pass

    with pytest.raises(TypeError, match="takes no command"):
        train()


@pytest.mark.matrix
def test_the_sweep_picks_the_best_rate(locally):
    tested = locally(EXAMPLES / "sweep.py")

    assert tested.state == "success", tested
    best = tested.xcom("best")
    assert best == tested.xcom("train[2]")
    assert (best["rate"], best["weights"]) == (0.3, pytest.approx([2, -1, 0.5], abs=1e-3))


def test_the_daily_model_is_published_only_when_it_is_better(locally, airflow_database):
    runs = [locally(EXAMPLES / "daily_model.py", {"epochs": epochs}) for epochs in (5, 2, 30)]

    assert [run.states["publish"] for run in runs] == ["success", "skipped", "success"], runs
    with closing(sqlite3.connect(airflow_database)) as database:
        query = (
            "SELECT extra FROM asset_event WHERE source_dag_id = 'daily_model' AND source_task_id = 'train'"
        )
        events = [json.loads(extra) for (extra,) in database.execute(f"{query} ORDER BY id")]
    assert [event["result"] for event in events] == [run.xcom("train") for run in runs]


@pytest.mark.matrix
def test_a_mapped_function_defers_under_a_real_airflow(cluster, airflow, kube, kubeconfig):
    airflow.api.add_connection(
        kube.namespace, {"kube_config_path": str(kubeconfig), "namespace": kube.namespace}
    )
    dag_id = f"function_{secrets.token_hex(3)}"
    (airflow.dags / f"{dag_id}.py").write_text(
        f"""
from airflow.sdk import DAG, task

with DAG({dag_id!r}):
    @task.mpi(image={IMAGE!r}, kubernetes_conn_id={kube.namespace!r}, deferrable=True, backend="native")
    def train(rate):
        return {{"rate": rate, "loss": float("nan"), "steps": list(range(200_000))}}

    train.expand(rate=[0.5])
"""
    )
    run = airflow.api.trigger(dag_id)
    run.wait()
    mapped = run.task("train", 0)

    assert mapped.state() == "success", mapped.log()
    assert mapped.xcom("return_value") == {"rate": 0.5, "loss": "NaN", "steps": list(range(200_000))}
