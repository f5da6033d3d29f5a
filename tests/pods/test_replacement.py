"""Pods that are evicted or deleted get successors at once, while the job's other pods stay."""

import time

import pytest

from tests.support.jobs import IMAGE
from tests.support.kube import wait_for
from tests.support.matrix import usually

# Each rank notes its run, and ends once the file "end" exists. Under MPI it checks that the hostfile is true.
PROGRAM = """
import os, signal, socket, time
run = os.environ["AIRFLOW_MPI_RESTART"]
rank = os.environ.get("RANK") or os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"]
if "AIRFLOW_MPI_HOSTFILE" in os.environ:
    hosts = [line.replace(":", " ").split()[0] for line in open("/etc/mpi/hostfile")]
    assert hosts[int(rank)].partition(".")[0] == socket.gethostname(), hosts
    [socket.gethostbyname(host) for host in hosts]
if os.environ.get("IGNORES_SIGTERM"):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
with open(f"/notes/{run}", "a") as file:
    print(rank, os.environ["AIRFLOW_MPI_POD"], file=file)
while not os.path.exists("/notes/end"):
    time.sleep(0.1)
raise SystemExit(int(open("/notes/end").read() or 0))
"""
JOBS = {
    "mpi": {"workers": 2},
    "pytorch": {"kind": "pytorch", "workers": 3},
    "ssh": {"workers": 2, "transport": "ssh"},
    "chainer": {"kind": "chainer", "worker_sets": {"a": {}, "b": {}}},
    "mpich": {"workers": 2, "image": "airflow-mpi-mpich:dev", "mpi_implementation": "MPICH"},
}


class Notes:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()

    def job(self, name="mpi", **params):
        self.ranks = 3 if name in ("pytorch", "chainer") else 2
        program = {"files": {"/train.py": {"text": PROGRAM}}, "command": ["python3", "/train.py"]}
        apart = {"independent_ranks": True} if name == "pytorch" else {}
        return program | {"mounts": {"/notes": {"host_path": str(self.folder)}}} | JOBS[name] | apart | params

    def pods(self, run):
        """Wait for all ranks of this run, and return their pods in the order of the ranks."""
        file = self.folder / str(run)
        wait_for(lambda: file.exists() and file.read_text().count("\n") == self.ranks, f"run {run}", 90)
        return [line.split()[1] for line in sorted(file.read_text().splitlines())]

    def end(self, code=0):
        (self.folder / "draft").write_text(str(code))
        (self.folder / "draft").rename(self.folder / "end")


@pytest.fixture
def notes(tmp_path):
    return Notes(tmp_path / "notes")


def lead_of(kube):
    pods = kube.pods("launcher", "Running") + kube.pods("master", "Running")
    return max(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])["metadata"]["name"]


def wait_until_idle(kube):
    """Wait until every Job has ended, so that none can make another pod."""

    def has_ended(job):
        return {"Complete", "Failed"} & {each["type"] for each in job["status"].get("conditions", ())}

    wait_for(lambda: all(map(has_ended, kube.list("jobs"))), "the Jobs to end")
    assert kube.pods(phase="Running") == kube.pods(phase="Pending") == []


@pytest.mark.parametrize("name", usually(["mpi"], JOBS))
def test_workers_and_leads_are_replaced_again_and_again_while_nothing_watches(runner, kube, notes, name):
    ref = runner.start(**notes.job(name, max_restarts=5))
    before = notes.pods(0)
    for run, (role, how) in enumerate(["we", "wd", "le", "we", "ld"], start=1):
        taken = before[-1] if role == "w" else lead_of(kube)

        kube.evict(taken) if how == "e" else kube.delete("pods", taken)

        after = notes.pods(run)
        assert [old == new for old, new in zip(before, after, strict=True)] == [
            pod != taken for pod in before
        ]
        before = after
    # A Job backs off only for an index that it repeats.
    assert all(
        job["status"]["failedIndexes"]
        for job in kube.list("jobs")
        if not job["metadata"]["name"].endswith("-a")
    )
    notes.end()
    wait_until_idle(kube)

    outcome = runner.supervise(ref).result()
    assert (outcome.state, outcome.restarts) == ("Succeeded", 5)
    assert [step.restart for step in outcome.timeline if step.state == "Disrupted"] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("name", usually(["pytorch"], JOBS))
@pytest.mark.parametrize("code", [7, pytest.param(121, marks=pytest.mark.matrix)])
def test_a_bug_after_a_lost_lead_and_worker_is_still_a_bug(runner, kube, notes, name, code):
    running = runner.run(**notes.job(name))
    first = notes.pods(0)

    kube.evict(lead_of(kube))
    notes.pods(1)
    kube.evict(first[-1])

    assert notes.pods(2)[-2] == first[-2]
    notes.end(code)
    outcome = running.result()
    assert (outcome.state, outcome.cause, outcome.restarts) == ("Failed", "program", 2)
    assert outcome.report.exit_code == code
    assert running.log.count("Created job") == running.log.count("restart 1 of 3 follows, in place") == 1
    assert "Starting" not in running.log.partition("Running")[2]
    assert kube.pods() == []


@pytest.mark.matrix
@pytest.mark.parametrize("seconds_apart", [0, 0.7])
def test_a_lead_that_is_lost_with_all_its_workers_makes_a_new_attempt(runner, kube, notes, seconds_apart):
    running = runner.run(**notes.job())
    workers = notes.pods(0)

    kube.evict(lead_of(kube))
    time.sleep(seconds_apart)
    for worker in workers:
        kube.evict(worker)

    notes.pods(1)
    notes.end()
    outcome = running.result()
    assert (outcome.state, outcome.restarts) == ("Succeeded", 1)


@pytest.mark.matrix
def test_the_run_limit_and_the_start_limit_outlast_a_lead(runner, kube, notes):
    ref = runner.start(**notes.job(time_limits={"run": 40, "start": 15}))
    notes.pods(0)
    time.sleep(20)  # The start limit passes.
    watching = runner.supervise(ref, get_logs=False)

    kube.evict(lead_of(kube))

    notes.pods(1)
    outcome = watching.result()
    assert (outcome.cause, outcome.restarts) == ("run-timeout", 1)
    assert outcome.run_seconds == pytest.approx(40, abs=6)


@pytest.mark.matrix
def test_a_deleted_worker_that_uses_its_whole_grace_period_gets_a_new_index(runner, kube, notes):
    job = notes.job(env_vars={"IGNORES_SIGTERM": "1"}, pod={"termination_grace_period": 4})
    runner.start(**job)

    kube.delete("pods", notes.pods(0)[-1])

    assert "-worker-2-" in notes.pods(1)[-1]


@pytest.mark.matrix
def test_a_waiting_task_has_the_successor_start_while_the_ranks_save(runner, kube, notes):
    running = runner.run(**notes.job(env_vars={"IGNORES_SIGTERM": "1"}, pod={"termination_grace_period": 15}))
    taken = notes.pods(0)[-1]

    kube.evict(taken)

    assert taken in [pod["metadata"]["name"] for pod in kube.wait_for_pods(3, "worker")]
    notes.pods(1)
    wait_for(
        lambda: [job["spec"]["parallelism"] for job in kube.list("jobs")] == [1, 2], "the usual parallelism"
    )
    notes.end()
    assert running.result().restarts == 1


FAILING_INIT = {
    "spec": {"initContainers": [{"name": "a", "image": IMAGE, "command": ["sh", "-c", "exit 128"]}]}
}
CRASHES = {
    f"setup {code}": {"setup": f"[ $AIRFLOW_MPI_GROUP != worker ] || exit {code}"}
    for code in (3, 121, 137, 143)
}
CRASHES["init"] = {"worker": {"template": FAILING_INIT}}


@pytest.mark.parametrize("crash", usually(["setup 121"], CRASHES))
def test_a_worker_that_crashes_is_not_made_again_while_nothing_watches(runner, kube, crash):
    ref = runner.start(**CRASHES[crash])

    def has_failed(job):
        return any(each["type"] == "Failed" for each in job["status"].get("conditions", ()))

    wait_for(lambda: any(map(has_failed, kube.list("jobs"))), "the workers' Job to fail")

    assert len(kube.pods("worker")) == 1
    outcome = runner.supervise(ref).result()
    assert (outcome.state, outcome.cause, outcome.will_restart) == ("Failed", "program", False)


@pytest.mark.matrix
def test_a_job_that_is_suspended_by_hand_frees_its_workers_and_goes_on_later(runner, kube, notes):
    running = runner.run(**notes.job())
    notes.pods(0)
    (root,) = kube.names("jobs", "airflow-mpi/kind")

    kube.patch("jobs", root, {"spec": {"suspend": True}})

    kube.wait_for_no_pods(phase="Running")
    notes.end()
    kube.patch("jobs", root, {"spec": {"suspend": False}})
    assert running.result().state == "Succeeded"
