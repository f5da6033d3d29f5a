"""Airflow's own components stop, stall and die while jobs run."""

import json
import signal
import time
from unittest.mock import patch

import pytest

from sandbox.airflow_api import poll
from tests.support.airflow import AIRFLOW, query

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(autouse=True)
def mended(cluster, airflow):
    yield
    airflow.signal("triggerer", signal.SIGCONT)
    airflow.kill("triggerer.2")
    airflow.start("scheduler", "triggerer")


def begin_all(*plays):
    tasks = [stage.submit(**parameters) for stage, parameters in plays]
    for task in tasks:
        task.wait_for_log("the program began")
    return tasks


def stall_triggerer(airflow):
    """Freeze it between two transactions: with a row locked, no other could take over."""

    def frozen_cleanly():
        airflow.signal("triggerer", signal.SIGCONT)
        time.sleep(0.3)
        airflow.signal("triggerer", signal.SIGSTOP)
        time.sleep(3)
        return not query(airflow, "SELECT 1 FROM pg_stat_activity WHERE xact_start < now() - interval '2 s'")

    poll(frozen_cleanly, "a moment to freeze the triggerer")


def test_jobs_outlive_airflow_being_down_a_triggerer_restart_and_a_handover(airflow, new_stage):
    blocking, deferred, lasting = new_stage(), new_stage(), new_stage()
    blocking_task, deferred_task, lasting_task = begin_all(
        (blocking, {"retries": 1}), (deferred, {"deferrable": True}), (lasting, {"deferrable": True})
    )
    lasting.tell("""echo '::metric::{"before": 1}'; echo '::result::"early"'; echo line 1""")
    lasting_task.wait_for_log("line 1")
    job, pods = lasting.job()["metadata"], lasting.live_pods()

    # Airflow is down when two launchers end: their workers stop all the same.
    airflow.kill("scheduler")
    airflow.stop("triggerer")
    lasting.tell("""echo '::metric::{"during": 2}'; echo line 2""")
    for stage in (blocking, deferred):
        stage.tell("""seq 40000; echo '::result::"unwatched"'; exit 0""")
    for stage in (blocking, deferred):
        stage.wait_until(lambda stage=stage: not stage.live_pods(), "the workers to stop")
    # To the next triggerer the job is far older than its start limit, as one is that has run for hours.
    record = lasting.annotation("record")
    record["limits"]["start"] = 1
    annotations = {"airflow-mpi/record": json.dumps(record)}
    lasting.kube.patch(lasting.plural, job["name"], {"metadata": {"annotations": annotations}})

    airflow.start("scheduler", "triggerer")
    deferred_task.wait("success")
    # The trigger logged all of this at once, and had nothing more to wait for.
    ending = deferred_task.log().partition("40000\n")[2]
    assert 'Result: "unwatched"' in ending
    assert ": Succeeded." in ending
    lasting_task.wait_for_log("line 2")
    assert lasting.live_pods() == pods
    started_at = lasting_task.xcom("mpi_status")["started_at"]

    # The triggerer stalls, loses the trigger to another, wakes up and calls on_kill.
    first = lasting_task.info()["triggerer_job"]["id"]
    stall_triggerer(airflow)
    airflow.start("triggerer.2")
    lasting.tell("""echo '::metric::{"after": 3}'; echo line 3""")
    lasting_task.wait_for_log("line 3")
    assert lasting_task.info()["triggerer_job"]["id"] != first
    airflow.signal("triggerer", signal.SIGCONT)
    # Once Airflow has given up on on_kill, what it logs goes to the triggerer's own log.
    kept = f"Job {job['name']} keeps running, since the task's state is deferred"
    if AIRFLOW >= (3, 4):
        kept = "dropping it without on_kill"
    lasting.wait_until(
        lambda: kept in lasting_task.log() + airflow.log_file("triggerer").read_text(), "on_kill"
    )
    assert (lasting.job()["metadata"]["uid"], lasting.live_pods()) == (job["uid"], pods)

    lasting.tell("exit 0")
    lasting_task.wait("success")
    assert lasting_task.xcom("result") == "early"
    assert lasting_task.xcom("metrics") == {"before": 1, "during": 2, "after": 3}
    assert lasting_task.xcom("mpi_status")["started_at"] == started_at

    # The job succeeded while Airflow was down: the retry takes that success.
    blocking_task.wait("success", try_number=2)
    assert blocking_task.xcom("result") == deferred_task.xcom("result") == "unwatched"
    for stage in (blocking, deferred, lasting):
        assert len(stage.starts()) == 1
        stage.kube.wait_for_no_pods()


REMOTE_LOGS = """
from pathlib import Path

LOGGING_CONFIG = {{"version": 1, "disable_existing_loggers": False,
    "handlers": {{"task": {{"class": "logging.NullHandler"}}}},
    "loggers": {{"airflow.task": {{"handlers": ["task"]}}}}}}
if {needs_masker}:
    masker = "airflow.sdk.execution_time.secrets_masker.SecretsMasker"
    LOGGING_CONFIG["filters"] = {{"mask": {{"()": masker}}}}
    LOGGING_CONFIG["loggers"]["airflow.task"]["filters"] = ["mask"]

class Remote:
    processors = ()

    def upload(self, path, ti):
        with open({uploads!r}, "ab") as uploads:
            uploads.write(Path({logs!r}, path).read_bytes())

REMOTE_TASK_LOG = Remote()
"""


@pytest.mark.matrix
def test_a_triggerer_with_remote_logs_repeats_the_output_and_puts_no_status_into_object_storage(
    airflow, new_stage, tmp_path, request
):
    uploads, objects = tmp_path / "uploads", tmp_path / "objects"
    module = REMOTE_LOGS.format(
        uploads=str(uploads), logs=str(airflow.api.logs), needs_masker=AIRFLOW < (3, 1)
    )
    (airflow.folder / "config/remote_logs.py").write_text(module)
    settings = {
        "AIRFLOW__LOGGING__REMOTE_LOGGING": "True",
        "AIRFLOW__LOGGING__LOGGING_CONFIG_CLASS": "remote_logs.LOGGING_CONFIG",
        "AIRFLOW__CORE__XCOM_BACKEND": "airflow.providers.common.io.xcom.backend.XComObjectStorageBackend",
        "AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_PATH": f"file://{objects}",
        "AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_THRESHOLD": "0",
    }
    request.addfinalizer(lambda: airflow.stop("triggerer"))
    stage = new_stage()
    with patch.dict(airflow.environment, settings):
        airflow.restart("triggerer")
        task = stage.begin(deferrable=True)
        stage.wait_until(lambda: (stage.annotation("progress") or {}).get("cursors"), "the log's position")
        stage.wait_until(lambda: task.xcom("mpi_status"), "the status")
        airflow.kill("triggerer")
        airflow.start("triggerer")
    stage.tell("echo the last line; exit 0")
    task.wait("success")

    stage.wait_until(lambda: uploads.exists() and "the last line" in uploads.read_text(), "the upload")
    assert "the program began" in uploads.read_text()
    assert not objects.exists()


@pytest.mark.matrix
def test_the_next_trigger_finds_why_a_job_without_nodes_was_given_up(airflow, new_stage):
    moving, timed_out = new_stage(), new_stage()
    moving.tell("exit 0")
    job = {"deferrable": True, "pod": {"node_selector": {"pool": "full"}}}
    moving_task = moving.submit(**job, time_limits={"capacity": 2}, alternatives=[{"pod": None}])
    timed_out_task = timed_out.submit(**job, time_limits={"start": 2})
    for stage, task in ((moving, moving_task), (timed_out, timed_out_task)):
        task.wait_for_log("Created job")
        stage.wait_until(lambda task=task: (task.xcom("mpi_status") or {}).get("cause"), "the outcome")

    airflow.restart("triggerer")

    moving_task.wait("success")
    timed_out_task.wait("failed")
    assert moving_task.xcom()["alternative"] == 1
    assert "JobTimeoutError" in timed_out_task.log()
    timed_out.wait_for_nothing_left()
