"""The log of a deferred task, after the job has been made again."""

import re
from datetime import datetime

import pytest

from airflow_mpi_provider.triggers.log_copy import MAX_JOB_BYTES

pytestmark = pytest.mark.timeout(900)

WORDS = "of training " * 16
TIED_TO_ITS_NODE = {"node_name": "sandbox"}
"""Such a lead has no successor, so its loss makes the job again."""


@pytest.mark.parametrize("stage", ["native"], indirect=True)
def test_the_loss_of_the_lead_keeps_an_earlier_restart_in_the_log_with_its_levels_and_times(stage):
    task = stage.begin(deferrable=True, launcher=TIED_TO_ITS_NODE)
    stage.tell('if [ "$AIRFLOW_MPI_RESTART" = 2 ]; then exit 0; fi; echo "100%s in run $AIRFLOW_MPI_RESTART"')
    stage.tell("echo '::metric::not JSON'")
    task.wait_for_log("Ignoring a malformed report")
    stage.kube.evict(stage.kube.names("pods", "airflow-mpi/role=worker")[0])
    task.wait_for_log("100%s in run 1")
    before = of_the_job(task.records())
    assert any("restart 1 of 3 follows" in record["event"] for record in before)
    assert {record["level"] for record in before} == {"info", "warning"}

    stage.kube.evict(stage.kube.names("pods", "airflow-mpi/role=launcher")[0])
    task.wait("success")

    after = of_the_job(task.records())
    for original, replayed in zip(before, after[: len(before)], strict=True):
        assert (replayed["level"], replayed["event"]) == (original["level"], original["event"])
        assert seconds(replayed) == pytest.approx(seconds(original), abs=0.5)
    assert task.log().count("restart 1 of 3 follows") == 1
    assert "restart 2 of 3 follows" in task.log()


def of_the_job(records):
    """The records that we have written, without Airflow's own."""
    return [record for record in records if "airflow_mpi_provider" in record.get("logger", "")]


def seconds(record):
    return datetime.fromisoformat(record["timestamp"]).timestamp()


@pytest.mark.matrix
@pytest.mark.parametrize("stage", ["native"], indirect=True)
def test_the_first_and_last_lines_are_logged_again_and_the_others_are_counted(stage):
    task = stage.begin(deferrable=True, launcher=TIED_TO_ITS_NODE)
    stage.tell(
        'if [ "$AIRFLOW_MPI_RESTART" != 0 ]; then exit 0; fi; '
        f"for part in $(seq 30); do seq -f 'step %g {WORDS}' 2000; sleep 1; done; echo the last line"
    )
    task.wait_for_log("the last line")
    before = task.log().count("\n[rank 0] step")

    stage.kube.evict(stage.kube.names("pods", "airflow-mpi/role=launcher")[0])
    task.wait("success")

    first, omitted, last = re.split(r"airflow-mpi: ([\d,]+) lines from before the restart", task.log())
    assert "[rank 0] the program began" in first
    assert "[rank 0] the last line" in last
    kept = (first + last).count("\n[rank 0] step")
    assert kept * len(WORDS) < MAX_JOB_BYTES
    assert kept + int(omitted.replace(",", "")) == before
