"""Existing manifests in real pods."""

import pytest
import yaml

from sandbox.layout import CHECKOUT
from tests.support.kube import wait_for
from tests.support.manifests import chainer_job, config_map, mpi_job, mx_job, role, service

ENTRYPOINT = "airflow-mpi-entrypoint:dev"
NON_ROOT = {"securityContext": {"runAsUser": 1000}}
GATHER = """\
import json, os, socket
from mpi4py import MPI
seen = {name: os.environ.get(name) for name in ("FROM_ENTRYPOINT", "GREETING")}
ranks = MPI.COMM_WORLD.gather(seen | {"uid": os.getuid(), "host": socket.gethostname()})
if ranks:
    print("::result::" + json.dumps(ranks))
"""
PROGRAM = ["python", "-c", GATHER]
# As in upstream's images for non-root users: the job's key doubles as the host key.
OWN_SSHD = [
    *("/usr/sbin/sshd", "-De", "-f", "/dev/null", "-p", "2200", "-h", "/home/mpiuser/.ssh/id_rsa"),
    *("-o", "StrictModes=no", "-o", "PidFile=none"),
]


def seen(finished, key):
    assert finished.code == 0, finished
    return [rank[key] for rank in finished.value["result"]]


def test_a_saved_file_with_entrypoints_a_non_root_user_and_extra_objects(kube, run_job, cli, tmp_path):
    common = {"image": ENTRYPOINT, "envFrom": [{"configMapRef": {"name": "settings"}}]} | NON_ROOT
    job = mpi_job(
        launcher=role("starter", 1, args=["mpirun", "-mca", "plm_rsh_args", "-p 2200", *PROGRAM], **common),
        worker=role("ranks", 2, command=None, args=OWN_SSHD, **common),
        sshAuthMountPath="/home/mpiuser/.ssh",
    )
    documents = [config_map(GREETING="hello"), job, service({"training.kubeflow.org/job-name": "old"})]
    path = tmp_path / "saved.yaml"
    path.write_bytes(yaml.safe_dump_all(documents).replace("\n", "\r\n").encode("utf-8-sig"))

    finished = run_job(path)

    assert seen(finished, "uid") == [1000, 1000]
    assert seen(finished, "FROM_ENTRYPOINT") == ["yes", "yes"]
    assert seen(finished, "GREETING") == ["hello", "hello"]
    assert finished.value["name"].startswith("old-")
    assert kube.get("configmaps", "settings")
    assert cli("delete", finished.value["name"]).code == 0
    wait_for(lambda: not kube.get("configmaps", "settings") and not kube.get("services", "metrics"))


def test_a_launcher_that_only_its_image_can_start(kube, run_job):
    # `env` is no program that we know an ENTRYPOINT to hand over to, so the container stays as it is.
    launcher = role("starter", 1, image=ENTRYPOINT, args=["env", "mpirun", *PROGRAM])
    finished = run_job(mpi_job("v1alpha2", launcher=launcher, cleanPodPolicy="Running"))
    assert len(set(seen(finished, "host"))) == 2
    [pod] = kube.pods("launcher")
    assert [(each["name"], each.get("command")) for each in pod["spec"]["containers"]] == [("starter", None)]


@pytest.mark.matrix
def test_a_chainer_jobs_workers_keep_their_idle_commands(run_job):
    marks = "touch /tmp/own-command; while true; do sleep 1 & wait; done"
    check = 'until [ $OMPI_COMM_WORLD_RANK = 0 ] || [ -e /tmp/own-command ]; do sleep 1; done; exec "$@"'
    job = chainer_job(
        role("chainer", command=["mpiexec", "-n", "3", "-N", "1", "sh", "-c", check, "sh", *PROGRAM]),
        known=role("chainer", command=["sh", "-c", marks]),
        opaque=role("chainer", image=ENTRYPOINT, args=["env", "sh", "-c", marks]),
    )
    assert len(set(seen(run_job(job), "host"))) == 3


def test_a_workers_own_command_failing_fails_the_job(run_job):
    worker = role("ranks", 1, command=["sh", "-c", "echo no such package; exit 3"])
    finished = run_job(mpi_job("v1", launcher=role(command=["mpirun", "sleep", "300"]), worker=worker))
    assert finished.code == 1
    assert "no such package" in finished.log


@pytest.mark.kind("mxnet")
@pytest.mark.matrix
def test_an_mxjobs_roles_find_each_other(run_job, backend):
    listen = "import socket; socket.create_server(('', 9991)).accept()"
    report = (
        "until bash -c ': </dev/tcp/$DMLC_PS_ROOT_URI/$DMLC_PS_ROOT_PORT'; do sleep 1; done; "
        'echo "::result::[\\"$FROM_ENTRYPOINT\\", $DMLC_PS_ROOT_PORT, $DMLC_NUM_WORKER]"'
    )
    port = {"ports": [{"name": "mxjob-port", "containerPort": 9991}]}
    roles = {
        "Scheduler": role("mxnet", command=["python", "-c", listen], **port),
        "Worker": role("mxnet", image=ENTRYPOINT, args=["env", "sh", "-c", report]),
    }
    finished = run_job(mx_job(roles=roles), backend)
    assert finished.code == 0, finished
    assert finished.value["result"] == ["yes", 9991, 1]


def _for_its_controller(version):
    """The image has no SSH set-up of its own, so for v2beta1 the manifest brings it."""
    if version == "v1":
        return mpi_job("v1", launcher=role("starter", 1, command=["mpirun", "--allow-run-as-root", *PROGRAM]))
    ssh = "-p 2200 -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o ConnectionAttempts=10"
    return mpi_job(
        launcher=role("starter", 1, command=["mpirun", "-mca", "plm_rsh_args", ssh, *PROGRAM], **NON_ROOT),
        worker=role("ranks", 2, command=OWN_SSHD, **NON_ROOT),
        sshAuthMountPath="/home/mpiuser/.ssh",
        launcherCreationPolicy="WaitForWorkersReady",
    )


def test_a_served_manifest_runs_as_written(kube, run_job, need_controller):
    finished = run_job(_for_its_controller(need_controller("mpi")), "auto")
    assert len(set(seen(finished, "host"))) == 2
    assert finished.value["backend"] == "kubeflow"
    assert not [name for name in kube.names("configmaps") if name.endswith("-scripts")]


@pytest.mark.matrix
def test_an_unserved_version_is_converted(run_job, need_controller):
    other = {"v1": "v2beta1", "v2beta1": "v1"}[need_controller("mpi")]
    finished = run_job(mpi_job(other, launcher=role("starter", 1, command=["mpirun", *PROGRAM])), "auto")
    assert len(set(seen(finished, "host"))) == 2
    assert finished.value["backend"] == "kubeflow"


def test_the_example_dag(dag_test):
    """Its manifest is of version v1, so where mpi-operator runs, this is a conversion."""
    tested = dag_test(CHECKOUT / "dags/existing_manifest.py")
    assert tested.state == "success", tested
    assert tested.value["result"] == {"slope": 3, "ranks": 3, "run": tested.run_id}


def claim(name):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}


def test_the_garbage_collector_spares_data(kube, runner):
    """The pods never start, since nothing binds the claims."""
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "mounted"}}]
    job = mpi_job(worker=role("ranks", 1, pod={"volumes": volumes}))
    manifest = [job, config_map(a="1"), claim("mounted"), claim("spare")]
    kept = [("persistentvolumeclaims", "mounted"), ("persistentvolumeclaims", "spare")]
    ref = runner.start(kind=None, image=None, command=None, manifest=manifest)
    before = [kube.get(plural, name)["metadata"]["uid"] for plural, name in kept]

    kube.delete("jobs", ref.name)

    wait_for(lambda: not kube.get("configmaps", "settings"), "the garbage collector")
    after = [kube.get(plural, name)["metadata"] for plural, name in kept]
    assert [each["uid"] for each in after] == before
    assert not [each for each in after if {"deletionTimestamp", "ownerReferences"} & set(each)]
