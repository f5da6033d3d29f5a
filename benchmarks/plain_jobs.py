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
SSHD = ["/usr/sbin/sshd", "-De", "-f", "/dev/null", "-h", "/root/.ssh/id_rsa", "-o", "StrictModes=no"]


def role(name: str, replicas: int, main: Json, pod: Json | None = None) -> Json:
    """:param pod: further fields of the pods."""
    spec = {**(pod or {}), "containers": [main]}
    return {"replicas": replicas, "template": {"metadata": {"labels": {tracking.ROLE: name}}, "spec": spec}}


def mpirun(command: Sequence[str], ssh_options: str = _SSH) -> list[str]:
    options = ["--allow-run-as-root", "--bind-to", "none", "--mca", "plm_rsh_args", ssh_options]
    return ["mpirun", *options, *command]


def mpi_job(command: Sequence[str], *, workers: int = 2) -> Json:
    container: Json = {"name": "main", "image": MPI_IMAGE}
    roles = {
        "Launcher": role("launcher", 1, container | {"command": mpirun(command)}),
        "Worker": role("worker", workers, container | {"command": SSHD}),
    }
    # A launcher that asks for its workers' names too early fails until the DNS caches have forgotten that.
    spec = {"mpiReplicaSpecs": roles, "launcherCreationPolicy": "WaitForWorkersReady"}
    return job(MPI_JOBS, "MPIJob", spec)


def pytorch_job(command: Sequence[str]) -> Json:
    """Two pods of one rank."""
    container = {"name": "pytorch", "image": TORCH_IMAGE, "command": ["torchrun", *command]}
    roles = {"Master": role("master", 1, container), "Worker": role("worker", 1, container)}
    return job(PYTORCH_JOBS, "PyTorchJob", {"pytorchReplicaSpecs": roles, "nprocPerNode": "1"})


def job(resource: Resource, kind: str, spec: Json) -> Json:
    return {"apiVersion": resource.api_version, "kind": kind, "metadata": {"name": "plain"}, "spec": spec}


async def submit(testbed: Testbed, namespace: str, manifest: Json) -> None:
    resource = MPI_JOBS if manifest["kind"] == "MPIJob" else PYTORCH_JOBS
    await testbed.admin.call("POST", resource, namespace, body=manifest)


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
