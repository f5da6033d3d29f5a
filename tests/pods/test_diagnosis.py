"""The first line of the error, for real failures of real ranks."""

import re

import pytest

from tests.support.matrix import usually

MPICH = {"image": "airflow-mpi-mpich:dev", "mpi_implementation": "MPICH"}
IMPLEMENTATIONS = pytest.mark.parametrize("mpi", usually([{}], [{}, MPICH]), ids=["OpenMPI", "MPICH"])
ON_WORKER_1 = r"in pod \S+-worker-1\S* on node sandbox"

RANK_1_IS_KILLED = 'echo "epoch 3"; [ "${OMPI_COMM_WORLD_RANK:-$PMI_RANK}" = 0 ] || kill -9 $$; sleep 600'
RANK_1_RAISES = """
from mpi4py import MPI
if MPI.COMM_WORLD.rank == 1:
    raise ValueError("shard 7 is " + "empty")
MPI.COMM_WORLD.barrier()
"""
# A rank that waits in MPI spins, so this one sleeps instead. The stall clock also runs while MPI starts.
RANK_1_RAISES_AND_RANK_0_WAITS = RANK_1_RAISES.replace(
    "MPI.COMM_WORLD.barrier()", "import time; time.sleep(600)"
)


def report(finished):
    """The headline, and what follows it."""
    assert finished.code == 1, finished
    headline = finished.value["failure"]["summary"]
    return headline, finished.log.rpartition(headline)[2]


@IMPLEMENTATIONS
def test_a_rank_is_killed_and_why_says_so_after_the_pods_are_gone(run_job, cli, kube, mpi):
    job = {"command": RANK_1_IS_KILLED, "workers": 2, "resources_per_worker": {"memory": "96Mi"}}
    finished = run_job(job | mpi)
    headline, rest = report(finished)
    assert re.fullmatch(rf"Rank 1 {ON_WORKER_1} was killed by signal 9 .*lack of memory.* 96Mi", headline)
    assert "Last output of rank 1:\n  epoch 3" in rest
    assert "What to try:" in rest

    kube.wait_for_no_pods()
    why = cli("why", finished.value["name"]).out
    assert headline in why
    assert "epoch 3" in why


@IMPLEMENTATIONS
def test_a_rank_raises_and_the_others_abort(run_job, mpi):
    job = {"command": ["python", "-m", "mpi4py", "-c", RANK_1_RAISES], "workers": 2}
    headline, rest = report(run_job(job | mpi))
    assert re.fullmatch(
        rf"Rank 1 {ON_WORKER_1} failed with exit code 1: ValueError: shard 7 is empty", headline
    )
    assert "Traceback (most recent call last):" in rest


@pytest.mark.matrix
def test_a_hang_after_an_exception_is_ended_and_traced_to_it(run_job, kube):
    job = {
        "command": ["python", "-c", RANK_1_RAISES_AND_RANK_0_WAITS],
        "workers": 2,
        "time_limits": {"stall": 30},
    }
    headline, rest = report(run_job(job))
    assert re.match(
        rf"Rank 1 {ON_WORKER_1} raised ValueError: shard 7 is empty, .*time_limits.stall", headline
    )
    assert "python -m mpi4py" in rest
    kube.wait_for_no_pods()


def test_the_image_has_no_sshd(run_job):
    headline, rest = report(
        run_job({"image": "airflow-mpi-nosshd:dev", "command": ["true"], "transport": "ssh"})
    )
    assert re.match(r"The worker in pod \S+ on node sandbox failed .*: the image has no sshd", headline)
    assert "openssh-server" in rest
