"""The log of a deferred job that has printed much, after the job has been made again."""

import re

import pytest

from airflow_mpi_provider.triggers.output_copy import MAX_JOB_BYTES

pytestmark = [pytest.mark.timeout(900), pytest.mark.matrix]

WORDS = "of training " * 16


@pytest.mark.parametrize("stage", ["native"], indirect=True)
def test_the_first_and_last_lines_are_logged_again_and_the_others_are_counted(stage):
    task = stage.begin(deferrable=True)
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
