"""The options that describe a job, each at work in a real pod."""

import shutil
import subprocess

import pytest

import sandbox
from tests.support.jobs import IMAGE
from tests.support.kube import wait_for

FRAMEWORKS = "airflow-mpi-frameworks:dev"


def on_one_pod(**params):
    """A Chainer job without worker sets is the cheapest that mpirun starts."""
    return {"kind": "chainer", **params}


@pytest.fixture
def folder(tmp_path):
    """A folder on the sandbox's node."""
    path = tmp_path / "node"
    path.mkdir()
    return path


@pytest.fixture
def claim(kube, tmp_path):
    """The folder behind a claim called ``data``."""
    path = tmp_path / "claim"
    path.mkdir()
    common = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    size = {"storage": "1Mi"}
    volume = common | {"capacity": size, "hostPath": {"path": str(path)}}
    kube.add(
        "PersistentVolume",
        kube.namespace,
        spec=volume | {"claimRef": {"namespace": kube.namespace, "name": "data"}},
    )
    kube.add(
        "PersistentVolumeClaim",
        "data",
        spec=common | {"volumeName": kube.namespace, "resources": {"requests": size}},
    )
    yield path
    kube.delete("persistentvolumes", kube.namespace)


SURVEY = """#!/bin/sh
for file in /data/sub/on-claim /part/on-claim /node/on-node /secret/token /settings/level /etc/greeting \\
    code/src/model.txt /scratch/from-init; do
    echo "$file=$(cat "$file");"
done
for name in FROM_SECRET FROM_MAP ALL_level FROM_DEFAULTS FROM_TEMPLATE; do
    echo "$name=$(printenv $name);"
done
test -e /etc/passwd && echo "siblings=visible;"
touch /part/new 2>/dev/null || echo "part=read-only;"
test -e /var/run/secrets/kubernetes.io || echo "token=absent;"
echo "shm=$(df -m --output=size /dev/shm | tail -n 1 | tr -d ' ');"
"""


def test_mounts_files_code_variables_and_a_template_reach_the_ranks(
    run_job, backend, kube, claim, folder, tmp_path
):
    kube.add("Secret", "login", stringData={"token": "from the secret"})
    kube.add("ConfigMap", "settings", data={"level": "high"})
    for path in (claim / "sub/on-claim", folder / "on-node", tmp_path / "project/src/model.txt"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"in {path.parent.name}")
    (tmp_path / "survey.sh").write_text(SURVEY)
    scratch = [{"name": "scratch", "mountPath": "/scratch"}]
    helper = {"image": IMAGE, "volumeMounts": scratch}
    template = {
        "initContainers": [
            helper | {"name": "init", "command": ["sh", "-c", "echo ready >/scratch/from-init"]}
        ],
        "containers": [
            helper | {"name": "sidecar", "command": ["sh", "-c", "trap exit TERM; sleep 900 & wait"]},
            {"name": "main", "env": [{"name": "FROM_TEMPLATE", "value": "underneath"}]},
        ],
    }
    job = {
        "command": ["/app/survey.sh"],
        "working_dir": "/work",
        "job_defaults": {"env_vars": {"FROM_DEFAULTS": "merged"}},
        "env_vars": {
            "FROM_SECRET": {"secret": "login", "key": "token"},
            "FROM_MAP": {"config_map": "settings", "key": "level"},
        },
        "mounts": {
            "/data": {"pvc": "data"},
            "/part": {"pvc": "data", "sub_path": "sub", "read_only": True},
            "/node": {"host_path": str(folder)},
            "/secret": {"secret": "login"},
            "/settings": {"config_map": "settings"},
        },
        "files": {"/app/survey.sh": {"path": "survey.sh"}, "/etc/greeting": {"text": "hello"}},
        "code": {"path": "project"},
        "setup": 'echo "$K_MPI_JOB_ROLE has $(ls -d /data /secret /settings 2>/dev/null | xargs);"',
        "launcher": {"mounts": {"/settings": {"config_map": "settings"}}},
        "pod": {
            "env_from": [{"prefix": "ALL_", "configMapRef": {"name": "settings"}}],
            "volumes": [{"name": "scratch", "emptyDir": {}}],
            "volume_mounts": scratch,
            "shm_size": "300Mi",
            "node_selector": {"kubernetes.io/hostname": "sandbox"},
            "tolerations": "all",
            "image_pull_policy": "Never",
            "template": {"spec": template},
        },
    }

    run = run_job(job, backend)

    assert run.code == 0
    for line in (
        "launcher has /settings",
        *("/data/sub/on-claim=in sub", "/part/on-claim=in sub", "part=read-only", "/node/on-node=in node"),
        *("/secret/token=from the secret", "/settings/level=high", "/etc/greeting=hello", "siblings=visible"),
        *("code/src/model.txt=in src", "/scratch/from-init=ready", "token=absent", "shm=300"),
        *("FROM_SECRET=from the secret", "FROM_MAP=high", "ALL_level=high"),
        *("FROM_DEFAULTS=merged", "FROM_TEMPLATE=underneath"),
    ):
        assert f"{line};" in run.log
    kube.wait_for_no_pods()


@pytest.fixture
def repository(folder):
    """A git repository in ``folder``, whose branch has moved on from the tag v1."""
    if not shutil.which("git"):
        pytest.skip("Making a repository needs git.")

    def git(*arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        command = ["git", "-C", folder, *identity, *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    git("init")
    for version in ("v1", "v2"):
        (folder / "version").write_text(version)
        git("add", "version")
        git("commit", "--no-gpg-sign", "--message", version)
        git("tag", version)
    return git


@pytest.mark.parametrize(
    "ref", ["tag", *(pytest.param(ref, marks=pytest.mark.matrix) for ref in ("abbreviated", "default"))]
)
def test_code_comes_from_git(run_job, folder, repository, ref):
    named = {"tag": "v1", "abbreviated": repository("rev-parse", "--short", "v1"), "default": None}[ref]
    job = {
        "command": 'echo "at $(cat code/version)."',
        "code": {"git": "file:///repository", "ref": named, "image": FRAMEWORKS},
        "mounts": {"/repository": {"host_path": str(folder)}},
    }

    assert f"at {'v1' if named else 'v2'}." in run_job(job).log


GUARDED_GIT = """
import base64, http.server, os
os.chdir("/repository/.git")

class Guarded(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] == "Basic " + base64.b64encode(b"robot:it's s3cret").decode():
            return super().do_GET()
        self.send_response(401)
        self.send_header("WWW-Authenticate", "Basic")
        self.end_headers()

server = http.server.HTTPServer((os.environ["POD_IP"], 8000), Guarded)
print("serving", flush=True)
server.serve_forever()
"""


def serve(kube, folder, command, ready):
    """Start a pod that has the folder as /repository, and return its address."""
    server = {
        "name": "git",
        "image": FRAMEWORKS,
        "command": command,
        "env": [{"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
        "volumeMounts": [{"name": "repository", "mountPath": "/repository"}],
    }
    volumes = [{"name": "repository", "hostPath": {"path": str(folder)}}]
    spec = {"containers": [server], "volumes": volumes, "terminationGracePeriodSeconds": 0}
    kube.add("Pod", "git", spec=spec)
    address = kube.wait_for_pods()[0]["status"]["podIP"]
    wait_for(lambda: ready in kube.log("git"), "the git server")
    return address


@pytest.mark.matrix
def test_git_logs_in_with_a_password(run_job, kube, folder, repository):
    repository("update-server-info")
    kube.add("Secret", "git-login", stringData={"username": "robot", "password": "it's s3cret"})
    address = serve(kube, folder, ["python", "-c", GUARDED_GIT], "serving")
    code = {"git": f"http://{address}:8000/", "secret": "git-login"}

    run = run_job(on_one_pod(image=FRAMEWORKS, command='echo "at $(cat code/version)."', code=code))

    assert "at v2." in run.log
    assert "s3cret" not in run.log


@pytest.mark.matrix
def test_git_logs_in_with_a_key(run_job, kube, folder, repository):
    sshd = (
        "cd /repository && ssh-keygen -q -t ed25519 -N '' -f key && exec /usr/sbin/sshd -De -f /dev/null "
        "-h $PWD/key -o AuthorizedKeysFile=$PWD/key.pub -o StrictModes=no -o ListenAddress=$POD_IP"
    )
    address = serve(kube, folder, ["sh", "-c", sshd], "listening")
    key, public = ((folder / name).read_text().strip() for name in ("key", "key.pub"))
    kube.add("Secret", "git-login", stringData={"ssh-privatekey": key, "known_hosts": f"{address} {public}"})
    code = {"git": f"root@{address}:/repository", "secret": "git-login"}

    run = run_job(on_one_pod(image=FRAMEWORKS, command='echo "at $(cat code/version)."', code=code))

    assert "at v2." in run.log


def test_code_comes_from_rsync(run_job, folder):
    (folder / "run.sh").write_text("#!/bin/sh\necho synced and executable\n")
    (folder / "run.sh").chmod(0o755)
    job = on_one_pod(
        image=FRAMEWORKS,
        command=["code/run.sh"],
        code={"rsync": "/source/"},
        mounts={"/source": {"host_path": str(folder)}},
    )

    assert "synced and executable" in run_job(job).log


@pytest.mark.matrix
def test_an_image_without_git_is_explained(run_job):
    run = run_job(on_one_pod(command="true", code={"git": "file:///nowhere"}))

    assert run.code == 1
    assert "no git in the image" in run.log


@pytest.mark.parametrize("role", ["launcher", pytest.param("worker", marks=pytest.mark.matrix)])
def test_a_failing_setup_fails_the_job_before_its_program(run_job, role):
    run = run_job({"setup": f'[ "$K_MPI_JOB_ROLE" != {role} ] || exit 9', "command": "echo sta''rted"})

    assert run.code == 1
    assert "setup ended with exit code 9" in run.log
    assert "started\n" not in run.log.replace("not started", "")


def test_the_cluster_retries_a_failed_program_on_the_same_workers(run_job, backend, need_controller):
    if backend == "kubeflow" and need_controller("mpi") == "v1":
        pytest.skip("MPIJob v1 has no retries.")
    # After this much output the first launcher is still there when its worker looks for the second.
    command = "test -e /tmp/tried && echo second try || { touch /tmp/tried; seq 5000; exit 1; }"

    run = run_job({"command": command, "backoff_limit": 1}, backend)

    assert (run.code, run.value["restarts"]) == (0, 0)
    assert "second try" in run.log


def test_the_run_limit_holds_with_nobody_watching(run_job, backend, kube):
    command = "trap 'echo warned; exit 0' TERM; sleep 600 & wait"

    assert run_job({"command": command, "time_limits": {"run": 8}, "wait": False}, backend).code == 0

    [launcher] = kube.wait_for_pods(role="launcher", phase="Failed")
    assert "time_limits.run has passed" in kube.log(launcher["metadata"]["name"])
    kube.wait_for_no_pods(phase="Running")


WRITE_SCALARS = """
from tensorboard.summary import Writer
writer = Writer("/logs/run")
writer.add_scalar("loss", 0.25, step=1)
writer.close()
"""
READ_SCALARS = """
import socket, urllib.request
address = socket.gethostbyname(socket.gethostname())
print(urllib.request.urlopen(f"http://{address}:6006/data/plugin/scalars/scalars?run=run&tag=loss").read())
"""


@pytest.mark.parametrize("storage", ["claim", pytest.param("node", marks=pytest.mark.matrix)])
def test_tensorboard_serves_the_logs_until_the_job_object_goes(run_job, cli, kube, claim, storage):
    job = {
        "image": FRAMEWORKS,
        "command": ["python", "-c", WRITE_SCALARS],
        "tensorboard": {"log_dir": "/logs"},
        "mounts": {"/logs": {"pvc": "data"}} if storage == "claim" else {},
    }

    run = run_job(job)

    assert run.code == 0
    [service] = [name for name in kube.names("services") if name.endswith("-tensorboard")]
    assert f"port-forward service/{service} 6006" in run.log
    kubectl = [
        sandbox.KUBECONFIG.parent / "bin/kubectl",
        "--kubeconfig",
        kube.kubeconfig,
        "-n",
        kube.namespace,
    ]
    inside = [*kubectl, "exec", f"service/{service}", "--", "python", "-c", READ_SCALARS]
    wait_for(
        lambda: b"1, 0.25]" in subprocess.run(inside, capture_output=True).stdout, "the loss to be served"
    )

    assert cli("delete", run.value["name"]).code == 0
    kube.wait_for_no_pods()


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("implementation", "image"), [("OpenMPI", "demo"), ("MPICH", "mpich"), ("OpenMPI", "openmpi5")]
)
def test_on_the_nodes_network_ranks_still_run_in_the_workers(run_job, extra_images, implementation, image):
    job = {
        "image": f"airflow-mpi-{image}:dev",
        "mpi_implementation": implementation,
        "command": "python -c 'from mpi4py import MPI' && echo in the $K_MPI_JOB_ROLE",
        "slots_per_worker": 2,
        "pod": {"host_network": True},
    }

    assert run_job(job).log.count("in the worker") == 2
