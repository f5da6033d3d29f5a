"""A local job restarts in place, and says where it hangs."""

from datetime import datetime, timedelta

import pytest

pytestmark = pytest.mark.parametrize("kind", ["mpi", "pytorch"])

RANK = "${RANK:-$OMPI_COMM_WORLD_RANK}"

# The limit also counts while mpirun and Python start, which takes seconds on a busy machine.
STALL = {"stall": 6}

# Rank 1 waits in another place than the others, until the job has restarted.
HANGS = """
import os, time

def load_batch():
    time.sleep(600)

def all_reduce():
    time.sleep(600)

if os.environ["AIRFLOW_MPI_RESTART"] == "0":
    rank = os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"]
    print("training")
    load_batch() if rank == "1" else all_reduce()
"""


def fails_until(restart):
    """Rank 1 exits with 42 in each run before this one."""
    return (
        f'echo "run $AIRFLOW_MPI_RESTART"; [ {RANK} != 1 ] || [ $AIRFLOW_MPI_RESTART = {restart} ] || exit 42'
    )


def test_a_listed_exit_code_restarts_the_ranks_in_place(run_job, kind):
    job = {"kind": kind, "workers": 2, "command": fails_until(2), "restart_on": [42], "setup": "echo set up"}
    finished = run_job(job, "local")

    assert (finished.code, finished.value["restarts"]) == (0, 2), finished
    assert "restart 2 of 3 follows, in place" in finished.log
    assert "[rank 0] run 2" in finished.log
    assert finished.log.count("Created job") == 1
    assert finished.log.count("set up\n") == 1
    assert "cluster-only settings: image." in finished.log


def test_restarts_end_at_max_restarts(run_job, kind):
    job = {"kind": kind, "workers": 2, "command": fails_until(2), "restart_on": [42], "max_restarts": 1}
    finished = run_job(job, "local")

    failure = finished.value["failure"]
    assert (finished.code, finished.value["restarts"]) == (1, 1), finished
    assert failure["rank"] == 1
    assert "exit code 42" in failure["summary"]
    assert finished.log.count("Created job") == 1


def test_another_exit_code_restarts_nothing(run_job, kind):
    finished = run_job({"kind": kind, "workers": 2, "command": fails_until(1), "restart_on": [7]}, "local")

    assert (finished.code, finished.value["restarts"]) == (1, 0), finished


def test_a_hardware_fault_restarts_nothing_since_there_is_no_other_machine(run_job, kind):
    command = "echo 'RuntimeError: CUDA error: uncorrectable ECC error encountered'; exit 1"
    finished = run_job({"kind": kind, "command": command}, "local")

    assert (finished.code, finished.value["restarts"]) == (1, 0), finished


def test_a_stall_is_reported_with_the_ranks_stacks(run_job, kind):
    job = {"kind": kind, "workers": 3, "command": ["python", "-c", HANGS], "time_limits": STALL}
    finished = run_job(job, "local")

    assert (finished.code, finished.value["failure"]["rank"]) == (1, 1), finished
    for part in ("time_limits.stall", "load_batch", "all_reduce"):
        assert part in finished.log


def test_a_stall_restarts_the_ranks_if_it_is_listed(run_job, kind):
    job = {"kind": kind, "workers": 2, "command": ["python", "-c", HANGS], "time_limits": STALL}
    finished = run_job(job | {"restart_on": ["stall"]}, "local")

    assert (finished.code, finished.value["restarts"]) == (0, 1), finished
    assert finished.log.count("Created job") == 1


def test_a_silent_setup_is_no_stall(run_job, kind):
    job = {"kind": kind, "workers": 2, "setup": "sleep 8", "command": "echo trained", "time_limits": STALL}
    finished = run_job(job, "local")

    assert (finished.code, finished.value["restarts"]) == (0, 0), finished
    assert "[rank 1] trained" in finished.log


def test_a_setup_that_hangs_ends_once_the_start_limit_has_passed(run_job, kind):
    job = {"kind": kind, "setup": "sleep 600", "command": "true", "time_limits": {"start": 4, "stall": 1}}
    finished = run_job(job, "local")

    assert finished.value["failure"]["cause"] == "stall-timeout", finished
    began, ended = (datetime.fromisoformat(finished.value[key]) for key in ("started_at", "finished_at"))
    assert ended - began >= timedelta(seconds=3)
