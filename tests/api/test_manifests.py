"""What existing manifests become passes the API server's strict validation."""

import pytest

from airflow_mpi_provider.job.stored.tracking import OWNS_NO_DATA, RECORD, Attempt, new_job_id
from airflow_mpi_provider.kubernetes.renderer import Target, render, unsupported_reason
from airflow_mpi_provider.runner.parsing.parse import parse_job
from airflow_mpi_provider.runner.start import start
from tests.support.manifests import (
    RUNNABLE,
    chainer_job,
    config_map,
    field,
    mpi_job,
    mx_job,
    pytorch_job,
    role,
    service,
)
from tests.support.stage import stamp

RESTARTING = {"restartPolicy": "OnFailure"}
OURS = [
    [mpi_job(), config_map(a="1"), service({"training.kubeflow.org/job-name": "old"})],
    mpi_job(launcher=role(args=["--epochs", "3"]) | RESTARTING, worker=role(replicas=2) | RESTARTING),
    mpi_job(runLauncherAsWorker=True, sshAuthMountPath="/home/me/.ssh", runPolicy={"backoffLimit": 2}),
    mpi_job("v1", worker=role(replicas=2, command=["sleep", "1d"]), cleanPodPolicy="All"),
    mpi_job("v1alpha2", activeDeadlineSeconds=60, mpiDistribution="OpenMPI"),
    chainer_job(idle=role("chainer", 2, args=["sleep", "1d"]), opaque=role("chainer")),
    mpi_job(worker=role(replicas=2, env=[field("POD", "metadata.name")]) | RESTARTING),
    mx_job("v1beta1", cleanPodPolicy="All"),
    mx_job(roles={"Worker": role("mxnet")}),
]
NATIVE_ONLY = [pytorch_job(["train"], {"Master": 1, "Worker": 2}), pytorch_job(None, {"Worker": 2})]
"""The API servers of these tests need not serve their kind."""
PARAMETERS = {
    "env_vars": {"A": "1"},
    "files": {"/app/a.txt": {"text": "a"}},
    "mounts": {"/data": {"pvc": "data"}},
    "pod": {"tolerations": "all", "shm_size": "1Gi"},
    "tensorboard": {"log_dir": "/data/logs"},
    "time_limits": {"run": "1h"},
    "network_policy": True,
}


@pytest.mark.parametrize(
    ("server", "backend", "mpi_version"),
    [
        ("api_server", "native", None),
        ("api_server", "kubeflow", "v2beta1"),
        ("api_server_v1", "kubeflow", "v1"),
    ],
    indirect=["server"],
)
def test_every_object_is_valid(kube, tmp_path, backend, mpi_version):
    kinds = set()
    for manifest in (*OURS, *RUNNABLE, *(NATIVE_ONLY if backend == "native" else ())):
        for params in ({}, PARAMETERS):
            spec = parse_job(None, {"manifest": manifest} | params, tmp_path)
            target = Target(backend, kube.namespace, mpi_version if spec.kind == "mpi" else None)
            # Only v1 has less to offer than the manifests use.
            if (
                mpi_version == "v1"
                and spec.manifest.job["apiVersion"].partition("/")[2] == "v2beta1"
                and unsupported_reason(spec, target)
            ):
                continue
            for each in render(spec, Attempt(job_id=new_job_id()), target).manifests:
                kinds.add(kube.create(each, dry_run=True)["kind"])
    assert kinds >= ({"Job"} if backend == "native" else {"MPIJob", "ChainerJob", "MXJob"})


def test_a_misspelt_field_in_a_template_is_refused_and_not_pruned(kube, run_job):
    finished = run_job(mpi_job(worker=role(replicas=1, imagePulPolicy="Never")))
    assert finished.code == 2
    assert "imagePulPolicy" in finished.log
    assert kube.names("jobs") == []


@pytest.mark.parametrize(
    ("by_release", "is_running", "attempt"), [(False, False, 0), (True, False, 1), (True, True, 0)]
)
def test_a_half_created_job_is_replaced_only_if_the_last_release_left_objects_missing(
    kube, runner, tmp_path, by_release, is_running, attempt
):
    manifest = pytorch_job(["train"], {"Master": 1, "Worker": 2})
    spec = parse_job(None, {"manifest": manifest, "backend": "native"}, tmp_path)
    plan = render(spec, runner.attempt, Target("native", kube.namespace))
    root, *children = (each for each in plan.manifests if each["kind"] == "Job")
    root["metadata"]["annotations"][OWNS_NO_DATA] = "true"
    if by_release:
        root["metadata"]["annotations"][RECORD] = plan.record.model_dump_json(exclude={"roles"})
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": root["metadata"]["name"]}
    owner["uid"] = kube.create(root)["metadata"]["uid"]
    for child in children if is_running else children[:1]:
        child["metadata"]["ownerReferences"] = [owner]
        kube.create(child)
    if is_running:
        for number, job in enumerate((root, *children)):
            template = job["spec"]["template"]
            kube.add("Pod", f"pod-{number}", metadata=template["metadata"], spec=template["spec"])
            status = {"name": "pytorch", "image": "any", "imageID": "", "restartCount": 0, "ready": True}
            status["state"] = {"running": {"startedAt": stamp()}}
            kube.patch_status("pods", f"pod-{number}", {"phase": "Running", "containerStatuses": [status]})

    ref, _ = runner.call(lambda backend, reporter: start(backend, spec, runner.attempt, reporter)).result()

    name = runner.attempt.model_copy(update={"number": attempt}).name("old")
    made = sorted(each for each in kube.names("jobs") if each.startswith(name))
    assert made == [ref.name, f"{name}-worker-0", f"{name}-worker-1"]
