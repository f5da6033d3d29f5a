"""What a task gives those who run the platform: secrets kept out of objects, labels, metrics and `exec`."""

import json
import os
import pty
import secrets
import socket
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest

from airflow_mpi_provider import MPIJobOperator, PyTorchJobOperator
from airflow_mpi_provider.exceptions import InvalidJobError
from tests.support.jobs import IMAGE


@pytest.mark.parametrize("deferrable", [True, pytest.param(False, marks=pytest.mark.matrix)])
def test_airflows_secrets_reach_the_ranks_by_the_jobs_secret_alone(dag_test, kube, monkeypatch, deferrable):
    password, word, other = (f"it's-$(x)-{secrets.token_hex(8)}" for _ in range(3))
    for name, text in (("DB", password), ("OTHER", other)):
        monkeypatch.setenv(f"AIRFLOW_CONN_{name}", json.dumps({"conn_type": "http", "password": text}))
    monkeypatch.setenv("AIRFLOW_VAR_PLAIN", word)
    variables = {
        "A": {"connection": "db", "field": "password"},
        "B": {"variable": "plain"},
        "C": "{{ conn.other.password }}",
    }
    program = "import os, sys; print(*map(os.getenv, 'ABC'), sys.argv[1]); print(open('/f').read())"
    program += "; print('::result::', [len(each) for each in (*map(os.getenv, 'ABC'), sys.argv[1])], sep='')"
    task = MPIJobOperator(
        task_id="train",
        image=IMAGE,
        command=["python", "-c", program, "--key={{ conn.other.password }}"],
        files={"/f": {"text": "file {{ conn.other.password }}"}},
        env_vars=variables,
        backend="native",
        clean_pod_policy="None",
        deferrable=deferrable,
    )

    tested = dag_test(task)

    assert tested.value["result"] == [len(password)] * 3 + [len(password) + 6]
    objects = json.dumps([kube.list(plural) for plural in ("jobs", "pods", "configmaps")] + [tested.xcoms])
    assert [text for text in (password, word, other) if text[-16:] in objects] == []
    (pod, _) = kube.pods()
    labels = pod["metadata"]["labels"]
    assert (labels["airflow-mpi/dag-id"], labels["airflow-mpi/task-id"]) == (task.dag_id, "train")


def test_a_missing_field_is_refused_before_anything_is_made(dag_test, kube, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_DB", json.dumps({"conn_type": "http"}))
    variables = {"A": {"connection": "db", "field": "password"}}

    tested = dag_test(MPIJobOperator(task_id="train", image=IMAGE, command="true", env_vars=variables))

    assert isinstance(tested.error, InvalidJobError) and "db has no password" in str(tested.error)
    assert kube.names("jobs") == []


def test_a_dry_run_checks_the_job_and_prints_its_manifests(capsys):
    PyTorchJobOperator(task_id="train", image=IMAGE, command="true", workers=2).dry_run()

    assert "kind: Job" in capsys.readouterr().out
    with pytest.raises(InvalidJobError, match="workers"):
        PyTorchJobOperator(task_id="train", image=IMAGE, command="true", workers=0).dry_run()


SENDS_METRICS = """
from airflow_mpi_provider._airflow.compat.metrics import VERSION, Stats, send_metrics
from airflow_mpi_provider.agent.measures import Usage
from airflow_mpi_provider.job.stored.tracking import TaskKey
from tests.support.statuses import status
if VERSION == (3, 2):  # Its task runner does this.
    from airflow.sdk.observability.metrics.stats_utils import get_stats_factory
    Stats.initialize(factory=get_stats_factory(Stats))
if VERSION >= (3, 4):
    from airflow.sdk.observability import stats
    from airflow.sdk.observability.metrics.stats_utils import get_stats_factory
    stats.initialize(factory=get_stats_factory(), export_legacy_names=True)
outcome = status(state="Succeeded", goodput=0.75, usage=Usage(1, 5400, 9000, 4096, 100, 90, 8192))
send_metrics(TaskKey(dag_id="d", task_id="t", run_id="r"), outcome)
"""


def test_a_jobs_figures_reach_statsd():
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        server.settimeout(60)
        settings = {"ON": "True", "HOST": "127.0.0.1", "PORT": str(server.getsockname()[1])}
        variables = {f"AIRFLOW__METRICS__STATSD_{name}": value for name, value in settings.items()}
        subprocess.run([sys.executable, "-c", SENDS_METRICS], env=os.environ | variables, check=True)

        received = iter(lambda: server.recv(999).decode(), None)
        packets = {each.partition(".mpi.")[2] for each in islice((p for p in received if ".mpi." in p), 10)}

    assert packets == {
        "queue_time:600000.000000|ms",
        "run_time:5400000.000000|ms",
        "restarts:1|c",
        "gpu_seconds:43200|c",
        "goodput:0.75|g",
        "cpu_seconds:9000|c",
        "stragglers:0|g",
        "peak_memory_bytes:4096|g",
        "gpu_utilization:90.0|g",
        "peak_gpu_memory_bytes:8192|g",
    }


@pytest.mark.parametrize("kind", ["mpi", pytest.param("pytorch", marks=pytest.mark.matrix)])
def test_exec_has_a_ranks_environment_and_folder_after_setup(start_job, cli, route, kind):
    job = {"kind": kind, "workers": 2, "slots_per_worker": 2, "command": "echo up; exec sleep 600"}
    start_job(job | {"setup": 'export FROM_SETUP="it\'s"; cd /usr'}).wait_for_log("[rank 3] up")
    (listed,) = cli("ls", "--json").value
    assert (listed["pods"], listed["gpus"]) == (3 if kind == "mpi" else 2, 0)
    command = [Path(sys.executable).with_name("airflow-mpi"), "exec", listed["name"], "--rank"]
    options = {"env": os.environ | {"KUBECONFIG": str(route)}, "timeout": 120, "check": False}
    line = 'echo "$OMPI_COMM_WORLD_RANK$RANK $FROM_SETUP $PWD $(cat)"; exit 7'

    piped = subprocess.run(
        [*command, "3", "--", "sh", "-c", line], input=b"in", capture_output=True, **options
    )
    absent = subprocess.run([*command, "4"], input=b"", capture_output=True, **options)
    ours, theirs = pty.openpty()
    os.write(ours, b"test -t 0 && exit $((40 + $OMPI_COMM_WORLD_RANK$RANK))\n")
    with open(ours), open(theirs) as terminal:  # noqa: PTH123
        shell = subprocess.run([*command, "2"], stdin=terminal, stdout=terminal, **options)

    assert (piped.returncode, piped.stdout) == (7, b"3 it's /usr in\n"), piped.stderr
    assert absent.returncode == 2 and b"Rank 4 of job" in absent.stderr
    assert shell.returncode == 42
