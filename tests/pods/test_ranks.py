"""What ranks see and how they are started, under each MPI."""

import re

import pytest

from airflow_mpi_provider.agent.output.reports import PART
from airflow_mpi_provider.runner.logs.return_value import read_return_value
from tests.pods.test_channel import ROTATED
from tests.support.kube import wait_for

AWKWARD = [
    "two  words",
    "",
    'it\'s "quoted" `id` \\ ; | & > *',
    "$HOME ${PATH} $(HOME) $$ $$(HOME)",
    "line one\nline two",
    "päivää 世界",
    "-np",
    ":",
]

# Rank 0 reports, for every rank, the value of the expression in REPORT.
REPORTER = """
import json, os, socket, sys
from mpi4py import MPI
world = MPI.COMM_WORLD
print("hello", "from", world.rank)
reports = world.gather(eval(os.environ["REPORT"]))
if world.rank == 0:
    print("::result::" + json.dumps(reports))
"""

LONG_REPORTS = """
import json, os
if os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK")) == "0":
    for _ in range(5):
        print("::metric::" + json.dumps({f"m{number}": "[1] " * 50 for number in range(90)}))
        print("::result::" + json.dumps("see [0] and [1] " * 1900))
else:
    for step in range(2000):
        print("another rank is at step:", step)
"""

IMPLEMENTATIONS = [
    pytest.param("OpenMPI", "demo", id="openmpi4"),
    pytest.param("MPICH", "mpich", id="mpich"),
    pytest.param("OpenMPI", "openmpi5", id="openmpi5", marks=pytest.mark.matrix),
    pytest.param("Intel", "intel", id="intel", marks=pytest.mark.matrix),
]
USUALLY_OPEN_MPI = [
    IMPLEMENTATIONS[0],
    *(pytest.param(*each.values, id=each.id, marks=pytest.mark.matrix) for each in IMPLEMENTATIONS[1:]),
]

RESTRICTED = {
    "security_context": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    "container_security_context": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
}


def reporting(expression, **params):
    return params | {
        "files": {"/app/report.py": {"text": REPORTER}},
        "command": ["python", "-m", "mpi4py", "/app/report.py"],
        "env_vars": params.get("env_vars", {}) | {"REPORT": expression},
    }


@pytest.fixture
def by_ssh(request, backend):
    if backend == "kubeflow" and request.getfixturevalue("need_controller")("mpi") == "v1":
        pytest.skip("MPIJob v1 has no SSH, and runs only Open MPI.")


@pytest.fixture
def mpi(request, implementation, image):
    if implementation != "OpenMPI" and "backend" in request.fixturenames:
        request.getfixturevalue("by_ssh")
    if image in ("openmpi5", "intel"):
        request.getfixturevalue("extra_images")
    return {"mpi_implementation": implementation, "image": f"airflow-mpi-{image}:dev"}


@pytest.mark.parametrize(("implementation", "image"), IMPLEMENTATIONS)
def test_every_rank_sees_exact_text_and_its_own_container(run_job, backend, mpi):
    variables = {f"TEXT_{number}": text for number, text in enumerate(AWKWARD)} | {"dotted.name": "kept"}
    job = reporting(
        "[socket.gethostname(), os.getcwd(), sys.argv[1:], dict(os.environ)]",
        args=AWKWARD,
        env_vars=variables,
        working_dir="/tmp",
        setup='export FROM_SETUP="$WHOSE set up"',
        workers=2,
        slots_per_worker=2,
        launcher={"env_vars": {"WHOSE": "launcher", "LAUNCHER_ONLY": "yes"}},
        worker={"env_vars": {"WHOSE": "worker"}},
    )

    run = run_job(job | mpi, backend)

    assert run.code == 0
    hosts = [host for host, *_ in run.value["result"]]
    assert [host[-8:] for host in hosts] == ["worker-0", "worker-0", "worker-1", "worker-1"]
    for rank, (_, folder, arguments, seen) in enumerate(run.value["result"]):
        assert (folder, arguments) == ("/tmp", AWKWARD)
        assert {name: seen.get(name) for name in variables} == variables
        assert (seen["WHOSE"], seen["FROM_SETUP"]) == ("worker", "worker set up")
        assert not {"LAUNCHER_ONLY", "NVIDIA_VISIBLE_DEVICES"} & set(seen)
        assert (seen["AIRFLOW_MPI_NP"], seen["AIRFLOW_MPI_RESTART"]) == ("4", "0")
        assert seen["AIRFLOW_MPI_JOB_ID"][:10] in run.value["name"]
        assert re.search(rf"\b{rank}\].*hello from {rank}$", run.log, re.MULTILINE)


@pytest.mark.parametrize(("implementation", "image"), USUALLY_OPEN_MPI)
def test_long_reports_arrive_whole_while_another_rank_prints(run_job, mpi):
    files = {"/app/long.py": {"text": LONG_REPORTS}}

    run = run_job({"files": files, "command": ["python", "/app/long.py"], "slots_per_worker": 2} | mpi)

    assert run.value["result"] == "see [0] and [1] " * 1900
    assert run.value["metrics"] == {f"m{number}": "[1] " * 50 for number in range(90)}
    assert "malformed" not in run.log


@pytest.mark.matrix
@pytest.mark.parametrize("image", ["demo", "nopython"])
def test_a_return_value_in_parts_outlasts_log_rotation(runner, image):
    parts = f"for number in 0 1; do printf '{PART}%s %03000d\\n' $number $number; done"
    command = f"{parts}; echo '::result::{{\"parts\": 2}}'; {ROTATED}"
    ref = runner.start(command=command, image=f"airflow-mpi-{image}:dev")
    runner.supervise(ref, get_logs=False).result()

    packed = runner.call(lambda backend, _: read_return_value(backend, ref, 2)).result()

    assert packed == "0" * 5999 + "1"


# One child ends by itself, one ignores SIGTERM, and one has left the rank's session and standard error.
LEAVES_CHILDREN = (
    "(sleep 1; echo late) & (trap '' TERM; exec sleep 600) & setsid sleep 600 2>/dev/null & "
    "sleep 600 >/dev/null 2>&1 & printf trained"
)


@pytest.mark.parametrize(("implementation", "image"), USUALLY_OPEN_MPI)
def test_what_ranks_leave_in_the_background_does_not_hold_the_job(run_job, mpi):
    run = run_job({"command": LEAVES_CHILDREN, "workers": 2, "time_limits": {"run": 90}} | mpi)

    assert run.code == 0
    assert (run.log.count("trained"), run.log.count("late")) == (2, 2)


@pytest.mark.matrix
@pytest.mark.parametrize(
    "job",
    [
        {"launcher": {"command": ["mpirun", "-np", "1", "sh", "-c", LEAVES_CHILDREN]}},
        {"kind": "chainer", "command": LEAVES_CHILDREN},
        {"kind": "mxnet", "command": "sleep 600 & echo trained"},
    ],
    ids=["own line", "on the lead", "mxnet"],
)
def test_a_background_process_holds_no_other_kind_of_job(run_job, job):
    run = run_job(job | {"time_limits": {"run": 90}})

    assert run.code == 0
    assert "trained" in run.log


@pytest.mark.matrix
def test_a_background_process_lives_as_long_as_any_rank_in_its_pod(run_job):
    script = """
        if [ $OMPI_COMM_WORLD_RANK = 0 ]; then (sleep 9; touch /tmp/served) & exit; fi
        until [ -e /tmp/served ]; do sleep 1; done
    """

    assert run_job({"command": script, "slots_per_worker": 2, "time_limits": {"run": 60}}).code == 0


def test_ssh_leaves_the_launchers_output_blocking_so_that_mpirun_drops_none(run_job):
    script = """
        ssh "$(cut -d ' ' -f 1 "$AIRFLOW_MPI_HOSTFILE")" 'echo >&2; touch /tmp/here; sleep 60' &
        until ssh "$(cut -d ' ' -f 1 "$AIRFLOW_MPI_HOSTFILE")" test -e /tmp/here >/dev/null 2>&1; do :; done
        python -c 'import os; print(f"::result::{int(os.get_blocking(1) and os.get_blocking(2))}")'
        kill $!
    """

    assert run_job({"launcher": {"command": script}, "transport": "ssh"}).value["result"] == 1


@pytest.mark.parametrize(("implementation", "image"), IMPLEMENTATIONS[1:])
def test_a_rank_that_fails_before_mpi_starts_ends_the_job(run_job, mpi):
    script = '[ "${PMI_RANK:-$OMPI_COMM_WORLD_RANK}" != 1 ] || exit 7; python -c "from mpi4py import MPI"'

    run = run_job({"command": script, "workers": 2} | mpi)

    assert run.code == 1
    assert re.search(r"[Rr]ank 1\b.*worker-1.*\b7\b", run.log)


def test_a_non_root_image_runs_under_the_restricted_standard(run_job, backend, by_ssh, kube, tmp_path):
    enforce = {"pod-security.kubernetes.io/enforce": "restricted"}
    kube.patch("namespaces", kube.namespace, {"metadata": {"labels": enforce}})
    (tmp_path / "project").mkdir()
    (tmp_path / "project/note").write_text("unpacked")
    job = reporting(
        "[os.getuid(), open('code/note').read(), os.environ['SSH_CONNECTION'].split()[-1],"
        " len(open(os.environ['AIRFLOW_MPI_HOSTFILE']).readlines())]",
        image="airflow-mpi-nonroot:dev",
        pod=RESTRICTED,
        code={"path": "project"},
        working_dir="/home/mpiuser",
        ssh={"port": 2345, "home": "/home/mpiuser/.ssh"},
        workers=2,
        # Horovod's usual options, and a tree in which one worker starts the next, as in a large job.
        mpirun_args="-bind-to none -map-by slot -x PATH -mca pml ob1 -mca btl ^openib -mca routed_radix 1",
    )

    assert run_job(job, backend).value["result"] == [[1000, "unpacked", "2345", 2]] * 2


def test_a_hand_written_line_reaches_the_users_own_sshd(run_job, backend, by_ssh):
    sshd = (
        "ssh-keygen -q -t ed25519 -N '' -f /tmp/key && "
        "exec /usr/sbin/sshd -De -f /dev/null -h /tmp/key -p 2200 -o StrictModes=no"
    )
    line = (
        "read first rest </etc/mpi/hostfile; "
        'echo "by ssh: $(ssh "${first%%.*}" \'echo $WHOSE\')"; '
        "mpirun -np $AIRFLOW_MPI_NP sh -c 'echo by mpirun: $WHOSE'; "
        "echo discovered: $(/etc/mpi/discover_hosts.sh | wc -l)"
    )
    job = {
        "launcher": {"command": line},
        "worker": {"env_vars": {"WHOSE": "worker"}},
        "ssh": {"command": sshd, "port": 2200},
        "workers": 2,
    }

    run = run_job(job, backend)

    assert run.code == 0
    assert "by ssh: worker" in run.log
    assert run.log.count("by mpirun: worker") == 2
    # The controller's own list follows the pods with some delay.
    assert backend == "kubeflow" or "discovered: 2" in run.log


SAVER = """
import os, signal, sys, time
from mpi4py import MPI
rank = MPI.COMM_WORLD.rank

def save(*_):
    time.sleep(2 + 2 * rank)
    open(f"/saved/{rank}", "w").close()
    os._exit(0)

signal.signal(signal.SIGTERM, save)
MPI.COMM_WORLD.barrier()
print("training", rank)
time.sleep(600)
"""


@pytest.mark.parametrize(
    ("role", "implementation", "image"),
    [
        ("worker", "OpenMPI", "demo"),
        pytest.param("launcher", "OpenMPI", "demo", marks=pytest.mark.matrix),
        pytest.param("worker", "MPICH", "mpich", marks=pytest.mark.matrix),
    ],
)
def test_on_eviction_every_rank_gets_sigterm_and_time_to_save(start_job, backend, kube, tmp_path, role, mpi):
    saved = tmp_path / "saved"
    saved.mkdir()
    job = {
        "command": ["python", "-c", SAVER],
        "workers": 2,
        "mounts": {"/saved": {"host_path": str(saved)}},
        "pod": {"termination_grace_period": 60},
        "max_restarts": 0,
    }
    running = start_job(job | mpi, backend)
    running.wait_for_log("training 0")

    kube.evict(min(pod["metadata"]["name"] for pod in kube.pods(role)))

    run = running.wait()
    assert (run.code, run.value["state"]) == (1, "Disrupted")
    wait_for(lambda: sorted(file.name for file in saved.iterdir()) == ["0", "1"], "both ranks to save", 70)
