"""The agent supervises every job that has Python, and meets faults that come together."""

import time

import pytest

from tests.pods.test_healing import WAIT, faulty, names
from tests.support.gate import WAIT_IN_PYTHON
from tests.support.kube import wait_for
from tests.support.manifests import mpi_job, pytorch_job, role
from tests.support.matrix import usually

MASTER_AND_WORKER = {"Master": 1, "Worker": 1}
RANK = "${OMPI_COMM_WORLD_RANK:-$RANK}"


def test_a_job_by_ssh_restarts_in_place_and_reports_a_hang(runner):
    job = faulty("os._exit(42)", WAIT, transport="ssh", restart_on=[42], time_limits={"stall": 8})

    running = runner.run(**job)

    outcome = running.result()
    assert "exited with code 42; restart 1 of 3 follows, in place" in running.log
    assert (outcome.cause, outcome.restarts, outcome.report.rank) == ("stall-timeout", 1, 1)
    assert " hangs at " in outcome.report.headline


HANGS_IN_THE_SECOND_RUN = """
import os, sys, time
if os.environ["RANK"] == "1":
    sys.exit(42) if os.environ["AIRFLOW_MPI_RESTART"] == "0" else print("loading") or time.sleep(600)
time.sleep(600)
"""


def test_a_native_manifest_restarts_in_place_and_reports_a_hang(run_job):
    manifest = pytorch_job(["python", "-c", HANGS_IN_THE_SECOND_RUN], {"Master": 1, "Worker": 2})

    run = run_job({"manifest": manifest, "restart_on": [42], "time_limits": {"stall": 5}})

    failure = run.value["failure"]
    assert (failure["cause"], failure["rank"], run.value["restarts"]) == ("stall-timeout", 1, 1)
    assert "follows, in place" in run.log and "[worker-0] loading" in run.log


def test_pods_with_different_images_each_run_under_their_own_agent_or_none(run_job):
    job = {"kind": "mxnet", "command": 'echo "$DMLC_ROLE under $(cat /proc/1/comm)"; echo ::result::3'}

    run = run_job(job | {"scheduler": {"image": "airflow-mpi-nopython:dev"}})

    assert (run.code, run.value["result"]) == (0, 3)
    assert "scheduler under sh" in run.log and "worker under python" in run.log


@pytest.mark.matrix
@pytest.mark.parametrize("without_python", ["launcher", "worker"])
def test_either_end_of_ssh_may_lack_python(run_job, without_python):
    job = {"workers": 2, without_python: {"image": "airflow-mpi-nopython:dev"}}

    run = run_job(job | {"command": f"echo ::result::3; sleep 1; [ {RANK} = 0 ] || exit 4"})

    assert (run.value["result"], run.value["failure"]["rank"]) == (3, 1)
    assert "worker-1" in run.value["failure"]["pod"]
    assert run_job(job | {"command": "true"}).code == 0


def test_only_workers_that_idle_are_stopped_when_the_master_has_succeeded(run_job):
    def job(worker):
        manifest = pytorch_job(["echo", "done"], MASTER_AND_WORKER)
        specs = manifest["spec"]["pytorchReplicaSpecs"]
        specs["Worker"] = pytorch_job(worker, {"Worker": 1})["spec"]["pytorchReplicaSpecs"]["Worker"]
        return manifest

    assert run_job(job(["sleep", "infinity"])).code == 0
    assert run_job(job(["sh", "-c", "sleep 3; echo ::result::1"])).value["result"] == 1


@pytest.mark.parametrize("image", ["demo", pytest.param("nopython", marks=pytest.mark.matrix)])
def test_nothing_of_ours_needs_the_users_path(run_job, image):
    container = {"env": [{"name": "PATH", "value": "$PATH:/opt/bin"}], "image": f"airflow-mpi-{image}:dev"}
    line = ["/usr/bin/mpirun", "--allow-run-as-root", "/usr/bin/printenv", "PATH"]

    run = run_job(
        mpi_job(launcher=role(replicas=1, command=line, **container), worker=role(replicas=2, **container))
    )

    assert run.code == 0, run
    assert "$PATH:/opt/bin\n" in run.log


UPLOADS = f"""
import os, time
if "RANK" not in os.environ:
    from mpi4py import MPI
    MPI.Finalize()
if os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("RANK")) == "0":
    time.sleep(3)
    print("uploading")
    time.sleep(12)
    {WAIT_IN_PYTHON}
    print("::result::1")
"""


@pytest.mark.matrix
@pytest.mark.parametrize(
    "job",
    [
        {},
        {"kind": "pytorch", "workers": 3},
        {"max_restarts": 0},
        {"kind": "pytorch", "max_restarts": 0},
        {"transport": "ssh"},
    ],
)
def test_a_worker_whose_ranks_have_succeeded_may_be_evicted(runner, kube, gate, job):
    uploads = {"command": ["python", "-c", UPLOADS], "workers": 2, "mounts": gate.mounts}
    running = runner.run(**uploads | job).wait_for("uploading")

    kube.evict(names(kube)[-1])
    running.wait_for("the job goes on")
    gate.open()

    outcome = running.result()
    assert (outcome.state, outcome.restarts, outcome.result) == ("Succeeded", 0, 1)


SAVES = f"""
import os, signal, sys, time
def save(*_):
    time.sleep(12)
    {WAIT_IN_PYTHON}
    print("saved")
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
if os.environ["AIRFLOW_MPI_RESTART"] == "0":
    time.sleep(2)
    if os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("RANK")) == "1":
        print(sys.argv[1])
        sys.exit(42)
    time.sleep(600)
"""


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("mpi", "failed"),
        pytest.param("pytorch", "failed", marks=pytest.mark.matrix),
        pytest.param("mpi", "uncorrectable ECC error", marks=pytest.mark.matrix),
    ],
)
def test_a_rank_that_handles_sigterm_has_the_grace_period_before_a_restart(runner, gate, kind, words):
    gate.open()
    job = {
        "mounts": gate.mounts,
        "kind": kind,
        "workers": 2,
        "restart_on": [42, "hardware"],
        "pod": {"termination_grace_period": 120},
        "time_limits": {"start": 30},
    }

    running = runner.run(command=["python", "-c", SAVES, words], **job)

    assert running.result().state == "Succeeded"
    assert "[rank 0] saved" in running.log


def test_an_unattended_job_replaces_an_evicted_worker(runner, kube):
    runner.attempt = runner.attempt.model_copy(update={"supervised": False})
    ref = runner.start(**faulty(WAIT))
    sensing = runner.supervise(ref).wait_for("run 0 began")

    kube.evict(names(kube)[1])

    assert (sensing.result().state, sensing.result().restarts) == ("Succeeded", 1)


def test_a_restart_in_place_removes_only_what_the_ranks_left_in_shared_memory(runner):
    first_run = "mkdir /dev/shm/folder; touch /dev/shm/left /dev/shm/folder/left; exit 42"
    command = f'[ "$AIRFLOW_MPI_RESTART" != 0 ] || {{ {first_run}; }}; echo "holds:" $(ls /dev/shm)'

    running = runner.run(kind="pytorch", setup="touch /dev/shm/dataset", command=command, restart_on=[42])

    assert running.result().restarts == 1
    assert "[rank 0] holds: dataset" in running.lines


def test_the_log_says_that_a_background_process_was_stopped(run_job):
    run = run_job({"kind": "pytorch", "command": "sleep 600 & echo started"})

    assert run.code == 0
    assert "stopping what they left in the background" in run.log


# A tracer that never waits keeps a thread of the rank from being reaped, so that the rank cannot end.
TRACER = """
import ctypes, os, time
while not os.path.exists("/tmp/thread"):
    time.sleep(0.1)
assert ctypes.CDLL(None).ptrace(0x4206, int(open("/tmp/thread").read()), 0, 0) == 0
os.remove("/tmp/thread")
time.sleep(900)
"""
STUCK = """
import ctypes, os, threading, time
if os.environ["AIRFLOW_MPI_RESTART"] == "0":
    if os.environ["RANK"] == "1":
        ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)
        (thread := threading.Thread(target=time.sleep, args=[900])).start()
        open("/tmp/new", "w").write(str(thread.native_id))
        os.rename("/tmp/new", "/tmp/thread")
        time.sleep(900)
    time.sleep(3)
    os._exit(42)
"""


def test_a_pod_with_a_rank_that_sigkill_does_not_end_is_given_up(runner, kube, nodes):
    files = {"/tracer.py": {"text": TRACER}, "/stuck.py": {"text": STUCK}}
    job = {
        "kind": "pytorch",
        "workers": 2,
        "files": files,
        "setup": "python /tracer.py &",
        "restart_on": [42],
    }
    running = runner.run(
        command="python /stuck.py", pod=nodes.anywhere | {"termination_grace_period": 2}, **job
    )
    [stuck] = kube.wait_for_pods(role="worker")

    outcome = running.result()

    assert (outcome.state, outcome.restarts) == ("Succeeded", 1)
    assert f"Replacing pod {stuck['metadata']['name']}" in running.log
    assert outcome.avoid_nodes == (stuck["spec"]["nodeName"],)


@pytest.mark.parametrize("evicted", usually(["launcher"], ["worker", "launcher"]))
def test_a_failure_stands_when_a_pod_is_evicted_while_the_others_save(runner, kube, gate, evicted):
    running = runner.run(command=["python", "-c", SAVES, "failed"], workers=2, mounts=gate.mounts)
    running.wait_for("[rank 1] failed")
    time.sleep(5)

    kube.evict(names(kube, evicted)[-1])
    gate.open()

    outcome = running.result()
    assert (outcome.cause, outcome.report.rank, outcome.restarts) == ("program", 1, 0)
    assert "[rank 0] saved" in running.lines
    wait_for(lambda: not kube.pods(), "the pods to go")


@pytest.mark.matrix
@pytest.mark.parametrize(("restart_on", "state"), [([], "Failed"), ([42], "Disrupted")])
def test_a_failure_stands_when_the_lead_is_evicted_and_gone_before_anyone_looks(
    runner, kube, gate, restart_on, state
):
    # A lead that is tied to its node has no successor.
    launcher = {"node_name": "sandbox"} if restart_on else {}
    job = {"workers": 2, "restart_on": restart_on, "launcher": launcher, "mounts": gate.mounts}
    ref = runner.start(command=["python", "-c", SAVES, "failed"], **job)
    lead = kube.wait_for_pods(role="launcher")[0]["metadata"]["name"]
    wait_for(lambda: "failed" in kube.log(lead), "the rank to fail")
    time.sleep(5)

    kube.evict(lead)
    gate.open()
    wait_for(lambda: not kube.pods("launcher"), "the lead to go")

    outcome = runner.supervise(ref).result()
    assert (outcome.state, outcome.will_restart) == (state, bool(restart_on))
    assert ("exit code 42" in outcome.report.headline) == (state == "Failed")
