"""The peers on real pods: jobs as Kubeflow's users write them, without our scripts."""

import asyncio
from collections.abc import Sequence

from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.kubernetes.client.errors import ApiError
from airflow_mpi_provider.kubernetes.client.resources import PODS, Json, Resource
from benchmarks.testbed import Testbed

MPI_JOBS = Resource("kubeflow.org/v2beta1", "mpijobs")
PYTORCH_JOBS = Resource("kubeflow.org/v1", "pytorchjobs")
MPI_IMAGE, TORCH_IMAGE = "airflow-mpi-demo:dev", "airflow-mpi-torch:dev"
# What an image made for mpi-operator has built in.
_SSH = "-o ConnectionAttempts=10 -o StrictHostKeyChecking=no -o ServerAliveInterval=5"
_SSHD = ["/usr/sbin/sshd", "-De", "-f", "/dev/null", "-h", "/root/.ssh/id_rsa", "-o", "StrictModes=no"]


def _role(name: str, replicas: int, main: Json, pod: Json | None = None) -> Json:
    spec = {**(pod or {}), "containers": [main]}
    return {"replicas": replicas, "template": {"metadata": {"labels": {tracking.ROLE: name}}, "spec": spec}}


def mpi_job(command: Sequence[str], *, workers: int = 2, pod: Json | None = None, **main: object) -> Json:
    """:param pod: further fields of the workers' pods, and ``main`` those of their containers."""
    mpirun = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "--mca", "plm_rsh_args", _SSH, *command]
    container = {"name": "main", "image": MPI_IMAGE}
    roles = {
        "Launcher": _role("launcher", 1, container | {"command": mpirun}),
        "Worker": _role("worker", workers, {**container, **main, "command": _SSHD}, pod),
    }
    # A launcher that asks for its workers' names too early fails until the DNS caches have forgotten that.
    return _job(
        MPI_JOBS, "MPIJob", {"mpiReplicaSpecs": roles, "launcherCreationPolicy": "WaitForWorkersReady"}
    )


def pytorch_job(
    command: Sequence[str], *, elastic: bool = False, pod: Json | None = None, **main: object
) -> Json:
    """Two pods of one rank. ``pod`` is for the second."""
    container = {"name": "pytorch", "image": TORCH_IMAGE, "command": ["torchrun", *command], **main}
    first = {"volumes": pod["volumes"]} if pod else None
    roles = {"Master": _role("master", 1, container, first), "Worker": _role("worker", 1, container, pod)}
    spec: Json = {"pytorchReplicaSpecs": roles, "nprocPerNode": "1"}
    if elastic:
        # As quick to notice a lost peer as its settings allow without false alarms.
        settings = {"keep_alive_interval": "2", "last_call_timeout": "1"}
        spec["elasticPolicy"] = {
            "minReplicas": 2,
            "maxReplicas": 2,
            "maxRestarts": 100,
            "rdzvHost": "plain-master-0",
            "rdzvConf": [{"key": key, "value": value} for key, value in settings.items()],
        }
    return _job(PYTORCH_JOBS, "PyTorchJob", spec)


def _job(resource: Resource, kind: str, spec: Json) -> Json:
    return {"apiVersion": resource.api_version, "kind": kind, "metadata": {"name": "plain"}, "spec": spec}


async def submit(testbed: Testbed, namespace: str, job: Json) -> None:
    await testbed.admin.call(
        "POST", MPI_JOBS if job["kind"] == "MPIJob" else PYTORCH_JOBS, namespace, body=job
    )


async def is_served(testbed: Testbed, resource: Resource) -> bool:
    try:
        await testbed.admin.items(resource, "default")
    except ApiError as error:
        if error.status != 404:
            raise
        return False
    return True


async def lead_log(testbed: Testbed, namespace: str, timestamps: bool = False) -> str:
    """The log of the namespace's launcher or master, once that has succeeded."""
    query = {
        "labelSelector": f"{tracking.ROLE} in (launcher, master)",
        "fieldSelector": "status.phase=Succeeded",
    }
    async with asyncio.timeout(300):
        while not (pods := await testbed.admin.items(PODS, namespace, **query)):
            await asyncio.sleep(0.25)
    path = f"{PODS.path(namespace, pods[0]['metadata']['name'])}/log"
    main = pods[0]["spec"]["containers"][0]["name"]
    params = {"container": main, "timestamps": str(timestamps).lower()}
    async with testbed.admin.http.stream(path, "read the lead's log", params, lasting=False) as response:
        return await response.text()
