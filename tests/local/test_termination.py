"""However a local job ends, it says why and leaves no process behind."""

import signal

import psutil
import pytest

from tests.support.kube import wait_for
from tests.support.matrix import usually

ONE_RANK_FAILS = """
import os
from mpi4py import MPI
MPI.COMM_WORLD.barrier()
if MPI.COMM_WORLD.rank == 1:
    {}
MPI.COMM_WORLD.barrier()
"""

# Each rank ignores SIGTERM, and starts a daemon that does too.
IGNORES_SIGTERM = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if not os.fork():
    os.setsid()
    if os.fork():
        os._exit(0)
open(f"{sys.argv[1]}/{os.getpid()}.pid", "w").close()
time.sleep(600)
"""

# Each rank has a child. Both note SIGTERM, and go on.
NOTES_SIGTERM = """
import os, signal, sys, time
os.fork()
signal.signal(signal.SIGTERM, lambda *_: open(f"{sys.argv[1]}/{os.getpid()}.warned", "w").close())
open(f"{sys.argv[1]}/{os.getpid()}.pid", "w").close()
time.sleep(600)
"""

# Rank 0 ends at SIGTERM. Rank 1 saves for longer than the second that mpirun would give it.
SAVES_ON_SIGTERM = """
import os, signal, sys, time
def save(*_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(1.5)
    open(f"{sys.argv[1]}/saved", "w").close()
    sys.exit()
if os.environ["OMPI_COMM_WORLD_RANK"] == "1":
    signal.signal(signal.SIGTERM, save)
open(f"{sys.argv[1]}/{os.getpid()}.pid", "w").close()
time.sleep(600)
"""

STOPS_MPIRUN = """
import os, psutil, time
if os.environ["OMPI_COMM_WORLD_RANK"] == "1":
    parents = psutil.Process().parents()
    next(each for each in parents if each.name() in ("prterun", "prte", "mpirun", "orterun")).suspend()
    os._exit(3)
time.sleep(600)
"""


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        pytest.param(
            {"command": ["python", "-m", "mpi4py", "-c", ONE_RANK_FAILS.format("raise KeyError('shard')")]},
            ("Rank 1 in pod ", "KeyError: 'shard'"),
            id="exception",
        ),
        pytest.param(
            {"command": ["python", "-c", ONE_RANK_FAILS.format("os.kill(os.getpid(), 9)")]},
            ("Rank 1 in pod ", "signal 9", "memory"),
            id="killed",
        ),
        pytest.param({"command": ["no-such-program"]}, ("127", "no-such-program"), id="missing program"),
        pytest.param({"command": "true", "setup": "exit 0"}, ("setup ended",), id="setup leaves early"),
        pytest.param(
            {"kind": "mxnet", "command": "sleep 600", "worker": {"overrides": {"1": {"command": "exit 3"}}}},
            ("worker-1", "exit code 3"),
            id="mxnet worker",
        ),
        pytest.param(
            {"command": "sleep 600", "time_limits": {"stall": 1}}, ("time_limits.stall",), id="stall"
        ),
    ],
)
def test_a_failure_says_why_in_one_line(run_job, job, expected):
    finished = run_job({"workers": 2} | job, "local")

    assert finished.code == 1, finished
    assert any(all(part in line for part in expected) for line in finished.log.splitlines()), finished


def test_a_time_limit_sends_the_ranks_sigterm_before_sigkill(run_job, tmp_path):
    program = f"trap 'touch {tmp_path}/warned; exit' TERM; while :; do echo working; sleep 0.2; done"
    finished = run_job({"command": program, "time_limits": {"run": 5}}, "local")

    assert finished.code == 1, finished
    assert "time_limits.run" in finished.log
    assert (tmp_path / "warned").exists()


@pytest.mark.parametrize("kind", usually(["mpi"], ["mpi", "mxnet"]))
def test_what_is_left_in_the_background_does_not_hold_the_job(run_job, kind):
    command = "(trap '' TERM; exec sleep 600) & setsid sleep 600 2>/dev/null & echo trained"
    finished = run_job({"kind": kind, "command": command, "time_limits": {"run": 90}}, "local")

    assert finished.code == 0, finished
    assert "trained" in finished.log


@pytest.mark.parametrize("kind", ["mpi", "pytorch", "mxnet"])
def test_a_program_that_crashes_into_a_pipe_fails_the_job(run_job, kind):
    command = "python3 -c 'raise KeyError(1)' 2>&1 | tee /dev/null && echo uploaded"
    finished = run_job({"kind": kind, "command": command}, "local")

    assert "failed with exit code 1: KeyError: 1" in finished.value["failure"]["summary"]
    assert "uploaded" not in finished.log and "pipefail" not in finished.log


def test_a_program_whose_reader_has_left_does_not(run_job):
    finished = run_job({"command": "python3 -c 'while True: print(1)' | head -n 1"}, "local")

    assert finished.code == 0, finished


@pytest.mark.parametrize(
    ("script", "fails"),
    [
        ("python3 /crash.py 2>&1 | tee /dev/null", True),
        ("python3 /crash.py || true", False),
        ("python3 /crash.py | cat\npython3 -c pass", False),
        ("version=$(python3 -c 'import absent') || true", False),
    ],
)
def test_the_probe_sees_a_crash_that_a_scripts_last_pipe_hides(run_job, tmp_path, script, fails):
    crash = tmp_path / "crash.py"
    crash.write_text("raise KeyError(1)")
    files = {"/app/run.sh": {"text": script.replace("/crash.py", str(crash))}}
    finished = run_job({"kind": "pytorch", "command": ["sh", "/app/run.sh"], "files": files}, "local")

    failure = finished.value["failure"]
    assert ("KeyError: 1" in failure["summary"]) if fails else failure is None


def test_a_pipe_that_cannot_be_made_to_fail_gets_a_warning(run_job):
    command = "if python3 -c 'raise KeyError(1)' 2>&1 | tee /dev/null; then echo trained; fi; seq 30"
    finished = run_job(
        {"command": f'bash -c "$HOME/absent | tee /dev/null; {command}"', "inspect_ranks": False}, "local"
    )

    assert finished.code == 0, finished
    assert finished.log.index("set -o pipefail;") < finished.log.index("trained")
    assert "printed a traceback: KeyError: 1" in finished.log


def _alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def job_ignoring_sigterm(start_job, tmp_path):
    """A running job, its kubelet, and all of its processes."""
    running = start_job({"workers": 2, "command": ["python", "-c", IGNORES_SIGTERM, str(tmp_path)]}, "local")
    wait_for(lambda: len(list(tmp_path.glob("*.pid"))) == 4, "two ranks and their daemons")
    (kubelet,) = psutil.Process(running.process.pid).children()
    ranks = {psutil.Process(int(file.stem)) for file in tmp_path.glob("*.pid")}
    processes = {kubelet, *kubelet.children(recursive=True), *ranks}
    yield running, kubelet, processes
    for process in filter(_alive, processes):
        process.kill()


def test_ctrl_c_ends_every_process_before_the_command_returns(job_ignoring_sigterm):
    running, _, processes = job_ignoring_sigterm
    running.process.send_signal(signal.SIGINT)

    assert running.wait().code != 0
    assert not list(filter(_alive, processes))


def test_a_worker_killed_with_sigkill_leaves_nothing(job_ignoring_sigterm, temp_folder):
    running, _, processes = job_ignoring_sigterm
    running.process.kill()

    wait_for(lambda: not any(map(_alive, processes)), "the job's processes to end")
    assert not list(temp_folder.iterdir())


def test_a_job_whose_kubelet_is_killed_fails_and_is_ended(job_ignoring_sigterm):
    running, kubelet, processes = job_ignoring_sigterm
    kubelet.kill()
    finished = running.wait()

    assert finished.code == 1, finished
    assert "ended unexpectedly" in finished.log
    assert not list(filter(_alive, processes))


def test_an_mpirun_that_hangs_after_a_rank_has_failed_is_stopped(run_job):
    finished = run_job({"workers": 2, "command": ["python", "-c", STOPS_MPIRUN]}, "local")

    assert finished.code == 1, finished
    assert "Rank 1" in finished.log
    assert "exit code 3" in finished.log


@pytest.mark.parametrize("kind", usually(["mpi"], ["mpi", "pytorch"]))
def test_every_process_gets_sigterm_when_the_worker_is_killed(start_job, tmp_path, temp_folder, kind):
    command = ["python", "-c", NOTES_SIGTERM, str(tmp_path)]
    running = start_job({"kind": kind, "workers": 2, "command": command}, "local")
    wait_for(lambda: len(list(tmp_path.glob("*.pid"))) == 4, "two ranks and their children")
    running.process.kill()

    wait_for(lambda: not list(temp_folder.iterdir()), "the job's folder to go")
    assert len(list(tmp_path.glob("*.warned"))) == 4
    assert not any(psutil.pid_exists(int(file.stem)) for file in tmp_path.glob("*.pid"))


@pytest.mark.parametrize("killed", ["worker", "kubelet"])
def test_mpirun_lets_a_rank_save_when_what_runs_the_job_is_killed(start_job, tmp_path, killed):
    running = start_job({"workers": 2, "command": ["python", "-c", SAVES_ON_SIGTERM, str(tmp_path)]}, "local")
    wait_for(lambda: len(list(tmp_path.glob("*.pid"))) == 2, "two ranks")
    worker = psutil.Process(running.process.pid)
    (kubelet,) = worker.children()
    processes = [kubelet, *kubelet.children(recursive=True)]
    (worker if killed == "worker" else kubelet).kill()
    running.wait()

    wait_for(lambda: not any(map(_alive, processes)), "the job's processes to end")
    assert (tmp_path / "saved").exists()


@pytest.mark.parametrize("kind", ["mpi", "pytorch"])
def test_what_has_detached_itself_does_not_outlive_a_job_that_succeeds(run_job, tmp_path, kind):
    detach = f"setsid sleep 600 </dev/null >/dev/null 2>&1 & touch {tmp_path}/$!.pid"
    finished = run_job({"kind": kind, "workers": 2, "setup": detach, "command": detach}, "local")

    assert finished.code == 0, finished
    pids = [int(file.stem) for file in tmp_path.glob("*.pid")]
    assert len(pids) >= 3
    assert not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize("job", [{}, {"kind": "pytorch", "workers": 2}])
def test_a_setup_that_fails_says_why(run_job, job):
    finished = run_job({"command": "echo trained", "setup": "echo no licence; exit 4"} | job, "local")

    assert finished.code == 1, finished
    assert "setup ended with exit code 4" in finished.log
    assert "no licence" in finished.log
