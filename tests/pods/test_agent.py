"""Jobs under the agent in images that could run no sshd, and the agent's port as strangers find it."""

import base64
import re

import pytest

from airflow_mpi_provider.job.agent_files import new_key
from tests.pods.test_ranks import reporting
from tests.support import rbac
from tests.support.repository import editable_project, wheel, write

NO_SSH = "airflow-mpi-nossh:dev"
RANDOM_USER = {
    "security_context": {
        "runAsNonRoot": True,
        "runAsUser": 54321,
        "seccompProfile": {"type": "RuntimeDefault"},
    },
    "container_security_context": {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": True,
    },
}


@pytest.mark.parametrize(
    ("kind", "implementation", "image"),
    [
        ("mpi", "OpenMPI", "nossh"),
        pytest.param("chainer", "OpenMPI", "nossh", marks=pytest.mark.matrix),
        pytest.param("mpi", "MPICH", "mpich-nossh", marks=pytest.mark.matrix),
        pytest.param("mpi", "OpenMPI", "openmpi5-nossh", marks=pytest.mark.matrix),
        pytest.param("mpi", "Intel", "intel-nossh", marks=pytest.mark.matrix),
    ],
)
def test_ranks_start_across_nodes_with_no_ssh_user_capability_or_writable_root(
    request, run_job, backend, kube, nodes, kind, implementation, image
):
    if backend == "kubeflow" and (kind == "chainer" or kube.serves("mpijobs") == "v1"):
        pytest.skip("This controller reaches workers with kubectl.")
    if image != "nossh":
        request.getfixturevalue("extra_images")
    rbac.restrict(kube)
    here, there = map(nodes.on, nodes.names)
    shape = {"workers": 2, "mpi_implementation": implementation, "launcher": here, "worker": there}
    if kind == "chainer":
        shape = {"master": here, "worker_sets": {"a": there}}
    job = reporting(
        "[os.getuid(), dict(os.environ)]", kind=kind, image=f"airflow-mpi-{image}:dev", pod=RANDOM_USER
    )

    run = run_job(job | shape, backend)

    assert [user for user, _ in run.value["result"]] == [54321] * 2, run
    assert "Transport: agent." in run.log
    assert "BEGIN" not in run.out + run.log


def test_an_own_line_reaches_workers_as_launchers_do_by_ssh(run_job):
    line = """
        host=$(cut -d ' ' -f 1 "$AIRFLOW_MPI_HOSTFILE" | tail -n 1)
        seq 300000 | ssh -o StrictHostKeyChecking=no -p 22 "$host" 'cat; echo $WHOSE >&2; exit 7' >/tmp/back
        echo "code $? after $(wc -l </tmp/back) lines"
        ssh "$(hostname)-none" true || echo "no such host: $?"
        echo "captured $(mpirun -np 1 echo bare)"
    """

    run = run_job(
        {
            "image": NO_SSH,
            "workers": 2,
            "launcher": {"command": line},
            "worker": {"env_vars": {"WHOSE": "there"}},
        }
    )

    for text in ("\nthere\n", "code 7 after 300000 lines", "no such host: 255", "captured bare"):
        assert text in run.log


def test_mpirun_sets_the_process_group_of_each_ssh_that_it_starts(run_job):
    # With few descriptors to close and one core, mpirun's child would often execute ssh first.
    line = "ulimit -Sn 256; for each in $(seq 8); do taskset -c 0 mpirun true || exit; done"

    run = run_job({"image": NO_SSH, "workers": 3, "pod": RANDOM_USER, "launcher": {"command": line}})

    assert run.code == 0, run
    assert "setpgid" not in run.log


def test_an_image_without_python_still_runs_by_ssh_and_says_so(run_job):
    job = {"image": "airflow-mpi-nopython:dev", "workers": 2, "command": "seq 5000; printf ::result::1"}

    run = run_job(job)

    assert (run.code, run.value["result"]) == (0, 1)
    assert "Transport: ssh, since the image has no Python" in run.log
    assert re.findall(r"^\[rank 1\] (\d+)$", run.log, re.MULTILINE) == [str(n) for n in range(1, 5001)]
    assert "no Python 3.8 or later" in run_job(job | {"transport": "agent"}).value["failure"]["summary"]


STRANGER = """
import contextlib, json, os, socket, ssl, struct, sys
job = json.load(open("/etc/airflow-mpi/agent.json"))
address = (job["lead_host"], job["port"])
values = ["worker-0", "x", "x", "x", "another lead"]
header = json.dumps({"kind": "Hello", "values": values, "number": 0, "received": 0}).encode()
hello = struct.pack("!II", len(header), 0) + header

def answer(data, key=None, secure=True):
    peer = socket.create_connection(address, 30)
    with contextlib.suppress(OSError):
        if secure:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            if key:
                context.load_cert_chain(key)
            peer = context.wrap_socket(peer)
        peer.sendall(data)
        return b"Welcome" in peer.recv(999)
    return False

idle = [socket.create_connection(address) for _ in range(700)]
for peer in idle[-200:]:
    peer.send(b"\\x16")
answers = [answer(hello, secure=False), answer(os.urandom(99999), secure=False)]
answers += [answer(hello), answer(hello, "/other.pem")]
answers += [answer(struct.pack("!II", 2**31, 0), job["key_file"]), answer(hello, job["key_file"])]
print("::result::" + json.dumps(answers))
"""


def test_strangers_get_no_answer_and_do_the_job_no_harm(run_job, kube):
    files = {"/stranger.py": {"text": STRANGER}, "/other.pem": {"text": new_key().decode()}}
    line = (
        "mpirun python /stranger.py && mpirun sh -c 'cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ | tr "
        '"\\0" "\\n"\''
    )

    run = run_job({"image": NO_SSH, "files": files, "launcher": {"command": line}})

    # The last holds the job's own key, and is turned away politely.
    assert (run.code, run.value["result"]) == (0, [False] * 5 + [True])
    [secret] = [each for each in kube.list("secrets") if each["metadata"]["name"].endswith("-agent")]
    key = base64.b64decode(secret["data"]["key.pem"]).decode().splitlines()[1]
    assert "AIRFLOW_MPI_JOB_ID=" in run.log and key not in run.log


OUTPUT = r"""
import json, os, sys, time
rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"])
for piece in ("in ", "three ", "pieces\n"):
    os.write(1, piece.encode())
    time.sleep(0.1)
print("\n".join(map(str, range(20000))))
if rank == 0:
    print("a [1,0]<stdout>: b ::airflow-mpi::end")
    for step in range(int(sys.argv[1])):
        print('::metric::{"step": %d}' % step)
    print("::result::" + json.dumps("[1,0]<stdout>: ::airflow-mpi::end"))
else:
    for percent in range(50):
        os.write(2, b"\rbar %d%%" % percent)
        time.sleep(0.1)
"""


@pytest.mark.parametrize(
    ("job", "metrics"),
    [
        ({"transport": "agent"}, 100),
        pytest.param({"transport": "ssh"}, 100, marks=pytest.mark.matrix),
        pytest.param({"transport": "agent"}, 200_000, marks=pytest.mark.matrix),
        pytest.param({"transport": "ssh"}, 200_000, marks=pytest.mark.matrix),
        pytest.param(
            {"transport": "ssh", "image": "airflow-mpi-mpich:dev", "mpi_implementation": "MPICH"},
            100,
            marks=pytest.mark.matrix,
        ),
        pytest.param(
            {"command": None, "launcher": {"command": "mpirun python /output.py 100"}},
            100,
            marks=pytest.mark.matrix,
        ),
    ],
)
def test_every_line_arrives_whole_once_and_tagged(run_job, job, metrics):
    command = ["python", "/output.py", str(metrics)]

    run = run_job(
        {"files": {"/output.py": {"text": OUTPUT}}, "command": command, "slots_per_worker": 2} | job
    )

    assert run.value["result"] == "[1,0]<stdout>: ::airflow-mpi::end"
    assert run.value["metrics"] == {"step": metrics - 1}
    if metrics > 100:
        return  # The kubelet may rotate that much away before it is read.
    lines = run.log.splitlines()
    for rank in range(2):
        assert re.findall(rf"^\[rank {rank}\] (\d+)$", run.log, re.MULTILINE) == list(map(str, range(20000)))
        assert f"[rank {rank}] in three pieces" in lines
    assert {"[rank 0] a [1,0]<stdout>: b ::airflow-mpi::end", "[rank 0] Metrics: step = 7"} <= set(lines)
    states = [line for line in lines if "bar " in line]
    assert len(states) > 1 and states[-1] == "[rank 1] bar 49%"


def test_log_ranks_hides_lines_but_not_metrics_or_the_culprit(run_job):
    script = (
        'echo "loss: nan"; [ $OMPI_COMM_WORLD_RANK = 0 ] && exec sleep 60; echo "acc: 3"; echo my last '
        "words; exit 4"
    )
    patterns = {"loss": r"loss: (\S+)", "acc": r"^acc: (\d)"}

    run = run_job({"command": script, "slots_per_worker": 2, "log_ranks": [0], "metric_patterns": patterns})

    assert run.value["metrics"] == {"loss": "NaN", "acc": 3}
    assert "[rank 0] loss" in run.log and "[rank 1]" not in run.log
    assert "Warning: The metric loss was NaN." in run.log
    assert "Primary job" not in run.log
    assert (run.value["failure"]["rank"], run.log.count(run.value["failure"]["summary"])) == (1, 1)
    assert "my last words" in run.log


def test_requirements_are_installed_for_any_user_and_a_failure_names_the_package(run_job, tmp_path):
    wheel(
        wheels := tmp_path / "wheels", "extra", requires="numpy"
    )  # Which the image has, and the folder lacks.
    files = {
        "requirements.txt": b"\xef\xbb\xbf# ours\r\n-e .\r\n",
        "lib/acme.py": "from extra import NAME\nSEEN = [NAME, *open('rate.txt'), *open('code/rate.txt')]",
        "rate.txt": "0.1",
    }
    write(tmp_path / "project", files | editable_project("lib", ["extra==1.0"]))
    job = reporting(
        "[*__import__('acme').SEEN, os.environ['WANDB_RUN_ID'][32:]]",
        image=NO_SSH,
        workers=2,
        pod=RANDOM_USER,
        code={"path": "project"},
        mounts={"/wheels": {"host_path": str(wheels)}},
        env_vars={"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/wheels"},
    )

    result = run_job(job | {"requirements": "requirements.txt"}).value["result"]

    assert result == [["extra", "0.1", "0.1", suffix] for suffix in ("", "-rank1")]
    assert "absent==2" in run_job(job | {"requirements": ["extra", "absent==2"]}).value["failure"]["summary"]


@pytest.mark.parametrize(
    ("command", "folder"),
    [
        ("python code/tools/run.py", "/"),
        pytest.param("python tools/run.py", "/code", marks=pytest.mark.matrix),
    ],
)
def test_code_finds_its_modules_and_files_as_in_a_checkout(run_job, tmp_path, command, folder):
    (tmp_path / "project/tools").mkdir(parents=True)
    (tmp_path / "project/model.py").write_text("RATE = open('rate.txt').read()")
    (tmp_path / "project/rate.txt").write_text("0.1")
    (tmp_path / "project/tools/run.py").write_text(
        "import json, os, model\nprint('::result::' + json.dumps([model.RATE, os.getcwd()]))"
    )

    assert run_job({"code": {"path": "project"}, "command": command}).value["result"] == ["0.1", folder]
