"""Alternatives and pauses under the real Airflow. The first cluster is an API server without nodes."""

import signal
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from sandbox.apiserver import bare_api_server
from sandbox.proxy import Proxy
from tests.support.kube import Kube
from tests.support.matrix import usually
from tests.support.servers import fresh_namespace

pytestmark = [pytest.mark.timeout(900), pytest.mark.parametrize("stage", ["native"], indirect=True)]
matrix = pytest.mark.matrix

STEPS = {
    "recording the outcome": ("full", "PATCH", "/jobs/", 1),
    "deleting": ("full", "DELETE", "/jobs/", 0),
    "creating": ("spare", "POST", r"/jobs\?fieldValidation", 0),
    "completing": ("spare", "PATCH", "/jobs/", 0),
}
"""The cluster, and the method, path and number of the request, at which a move is held."""


class TwoClusters:
    def __init__(self, stage, full, proxies):
        self.stage, self.full, self.proxies = stage, full, proxies

    def submit(self, **parameters):
        stage = self.stage
        extra = {"kube_config_path": str(self.proxies["full"].kubeconfig), "namespace": self.full.namespace}
        stage.airflow.api.add_connection(f"{stage.name}-full", extra)
        return stage.submit(
            connection={"kube_config_path": str(self.proxies["spare"].kubeconfig)},
            kubernetes_conn_id=f"{stage.name}-full",
            alternatives=[{"kubernetes_conn_id": stage.name}],
            time_limits={"capacity": 2},
            **parameters,
        )

    def left_in_the_first(self):
        return self.full.names("jobs", "airflow-mpi/kind")


@contextmanager
def two_clusters(stage):
    with (
        bare_api_server(stage.folder / "server") as server,
        closing(Kube(server.kubeconfig)) as admin,
        fresh_namespace(admin, "full") as full,
        Proxy(full.write_kubeconfig(stage.folder / "full"), stage.folder / "to-full") as to_full,
        Proxy(stage.kubeconfig, stage.folder / "to-spare") as to_spare,
    ):
        yield TwoClusters(stage, full, {"full": to_full, "spare": to_spare})


def command(stage, *arguments):
    program = Path(sys.executable).with_name("airflow-mpi")
    subprocess.run([program, *arguments], env={"KUBECONFIG": str(stage.kubeconfig)}, check=True)


def shown(task, key):
    return (task.xcom("mpi_status") or {}).get(key)


@pytest.mark.parametrize("deferrable", usually([True], [True, False]))
def test_a_job_moves_to_another_cluster_and_is_paused_and_resumed_there(stage, deferrable):
    with two_clusters(stage) as clusters:
        task = clusters.submit(deferrable=deferrable, max_restarts=0)
        stage.wait_until(stage.starts, "the program")
        assert clusters.left_in_the_first() == []

        command(stage, "pause", stage.job()["metadata"]["name"])
        assert not stage.live_pods()
        stage.wait_until(lambda: shown(task, "state") == "Paused", "the page to show the pause")
        stage.tell("exit 0")
        command(stage, "resume", stage.job()["metadata"]["name"])

        task.wait("success")
    assert (task.xcom()["alternative"], task.xcom()["restarts"], len(stage.starts())) == (1, 1, 2)
    assert "Moving on to alternative 1" in task.log()
    assert "it waited for 0:00:02 (time_limits.capacity)" in shown(task, "moves")[0]
    states = [step["state"] for step in shown(task, "timeline")]
    assert states == [
        "Starting",
        "Disrupted",
        "Starting",
        "Running",
        "Paused",
        "Starting",
        "Running",
        "Succeeded",
    ]


@matrix
@pytest.mark.parametrize("deferrable", [False, True])
@pytest.mark.parametrize("step", STEPS)
def test_a_worker_that_is_killed_during_a_move_leaves_one_job(stage, step, deferrable):
    cluster, method, path, skip = STEPS[step]
    if deferrable and step == "recording the outcome":
        # The trigger makes that request. The resumed task looks whether the job that it deleted is gone.
        method, path, skip = "GET", r"/pods\?.*job-id", 1
    stage.tell("exit 0")
    with two_clusters(stage) as clusters:
        with clusters.proxies[cluster].hang(method=method, path=path, skip=skip, times=1) as rule:
            task = clusters.submit(deferrable=deferrable, retries=1)
            stage.wait_until(lambda: not rule.active, step)
            assert stage.airflow.signal_task(task, signal.SIGKILL)

        task.wait("success", try_number=2)
        assert clusters.left_in_the_first() == []
    assert (task.xcom()["alternative"], len(stage.starts())) == (1, 1)


@matrix
@pytest.mark.parametrize("deferrable", [False, True])
@pytest.mark.parametrize("action", ["fail", "clear"])
def test_a_kill_or_a_clear_reaches_a_job_that_has_moved(stage, action, deferrable):
    with two_clusters(stage) as clusters:
        task = clusters.submit(deferrable=deferrable)
        (first,) = stage.wait_until(stage.starts, "the program")
        task.wait("deferred" if deferrable else "running")

        task.mark("failed") if action == "fail" else task.clear()

        stage.wait_until(lambda: first not in stage.job_ids() | stage.running_job_ids(), "the job to go")
        if action == "clear":
            stage.tell("exit 0")
            task.wait("success", try_number=2)
            assert len(set(stage.starts())) == 2
        assert clusters.left_in_the_first() == []


@matrix
def test_a_clear_starts_nothing_while_the_old_job_may_run_out_of_reach(stage):
    with two_clusters(stage) as clusters:
        task = clusters.submit()
        stage.wait_until(stage.starts, "the program")
        assert stage.airflow.signal_task(task, signal.SIGKILL)
        task.wait("failed")
        task.run.wait()
        created = len(clusters.proxies["full"].seen("POST", "/jobs"))

        with clusters.proxies["spare"].outage():
            task.clear()
            task.wait("failed", try_number=2)

        assert "earlier job may still run" in task.log()
        assert len(clusters.proxies["full"].seen("POST", "/jobs")) == created


@matrix
def test_a_pause_outlasts_the_worker(stage):
    task = stage.begin(retries=1, max_restarts=0)
    name = stage.job()["metadata"]["name"]
    command(stage, "pause", name)

    assert stage.airflow.signal_task(task, signal.SIGKILL)

    task.wait_for_log("Paused", try_number=2)
    assert (stage.live_pods(), len(stage.starts())) == (set(), 1)
    stage.tell("exit 0")
    command(stage, "resume", name)
    task.wait("success", try_number=2)
    assert (task.xcom()["restarts"], len(stage.starts())) == (1, 2)


@matrix
@pytest.mark.parametrize("deferrable", [False, True])
def test_a_paused_job_goes_with_its_task(stage, deferrable):
    task = stage.begin(deferrable=deferrable)
    command(stage, "pause", stage.job()["metadata"]["name"])

    task.mark("failed")

    stage.wait_for_nothing_left()


@matrix
def test_each_volume_keeps_its_folder_through_moves_and_retries(stage):
    volumes = [stage.folder / name for name in ("first", "second")]
    for volume in volumes:
        volume.mkdir()
    stage.tell('echo try >> /checkpoints/tries; [ "$(wc -l < /checkpoints/tries)" = 2 ]; exit $?')
    elsewhere = {"pod": None, "checkpoints": {"host_path": str(volumes[1])}, "env_vars": {"BATCH": 8}}

    task = stage.submit(
        pod={"node_selector": {"pool": "full"}},
        checkpoints={"host_path": str(volumes[0])},
        time_limits={"capacity": 2},
        alternatives=[elsewhere],
        retries=1,
    )

    task.wait("success", try_number=2)
    assert task.xcom()["checkpoints"]["host_path"] == str(volumes[1])
    assert task.log().count("since the training is the same") == 2


@matrix
def test_a_clear_passes_over_a_cluster_in_which_the_job_is_known_to_have_ended(stage):
    stage.tell("exit 0")
    with Proxy(stage.kubeconfig, stage.folder / "proxy") as proxy:
        stage.connect(f"{stage.name}-direct")
        task = stage.submit(
            connection={"kube_config_path": str(proxy.kubeconfig)},
            alternatives=[{"kubernetes_conn_id": f"{stage.name}-direct"}],
        )
        task.run.wait()
        assert task.xcom()["alternative"] == 0

        with proxy.outage():
            task.clear()
            task.wait("success", try_number=2)

    assert task.xcom()["alternative"] == 1
