"""From submitting a job of two workers to its first rank's output, on the sandbox's real pods."""

import asyncio
import json
import math
import random
import re
import statistics
import time
from collections.abc import AsyncIterator
from subprocess import DEVNULL, PIPE

import sandbox
from airflow_mpi_provider.backends.kubernetes.backend import KubernetesBackend
from airflow_mpi_provider.kube.credentials import ClusterConfig
from airflow_mpi_provider.kube.errors import ApiError
from airflow_mpi_provider.kube.resources import JOBS, POD_LOGS, PODS, Json, Resource
from airflow_mpi_provider.runner.reporter import Reporter
from airflow_mpi_provider.runner.start import start
from airflow_mpi_provider.spec.job import JobSpec
from airflow_mpi_provider.state import tracking
from benchmarks import fleet
from benchmarks.table import Row, figure
from benchmarks.testbed import NAMESPACES, Settings, Testbed, existing_testbed, note

_MEASURE = "Submit → first rank's output, two workers"
_MPI_JOBS = Resource("kubeflow.org/v2beta1", "mpijobs")
_CONTROLLER_PATIENCE = 10
_COMMAND = ["date", "+first output at %s.%N"]
_OTHERS = {
    "kubectl": ("`kubectl create`", 1.2),
    "plain": ("mpi-operator, a plain MPIJob", 1),
    "kubeflow": ("mpi-operator, our MPIJob", None),
}


async def measure(settings: Settings) -> AsyncIterator[Row]:
    if not sandbox.is_running():
        yield Row(_MEASURE, "not measured: the sandbox is down (`make sandbox`)")
        return
    async with existing_testbed(settings, sandbox.KUBECONFIG) as testbed:
        namespace = await testbed.namespace("bench-first-output")
        try:
            times = await _rounds(testbed, namespace)
        finally:
            await testbed.admin.call("DELETE", NAMESPACES, None, namespace)
    for way, seconds in times.items():
        note(f"{way}: {', '.join(map(figure, seconds))} s")
    native = times["native"]
    for way, (name, goal) in _OTHERS.items():
        if way in times:
            ratio = statistics.mean(native) / statistics.mean(times[way])
            judgement = (f"≤ {goal}", ratio <= goal) if goal else ("", None)
            yield Row(_MEASURE, _mean(native), f"{_mean(times[way])} ({name})", figure(ratio), *judgement)
        else:
            yield Row(_MEASURE, _mean(native), f"not measured: {name} needs that controller in the sandbox")


def _mean(seconds: list[float]) -> str:
    """With its standard error."""
    error = statistics.stdev(seconds) / math.sqrt(len(seconds))
    return f"{statistics.mean(seconds):.2f} ± {error:.2f} s"


async def _rounds(testbed: Testbed, namespace: str) -> dict[str, list[float]]:
    """The ways take turns, so that a slow minute hits them all."""
    times: dict[str, list[float]] = {way: [] for way in ("native", *_OTHERS)}
    # Without it the first job's pods are refused, and their controller backs off.
    async with asyncio.timeout(180):
        while not await testbed.admin.get(Resource("v1", "serviceaccounts"), namespace, "default"):
            await asyncio.sleep(0.25)
    dice = random.Random(0)
    for _ in range(max(2, testbed.settings.size(15))):
        for way in list(times):
            by_controller = way in ("plain", "kubeflow")
            if by_controller and not await _served(testbed, namespace):
                del times[way]
                continue
            backend = "kubeflow" if by_controller else "native"
            spec = fleet.job_spec(2, command=_COMMAND, namespace=namespace, backend=backend)
            # The kubelet looks at its containers once a second, and the last round ended at such a look.
            await asyncio.sleep(dice.random())
            began = await {"kubectl": _kubectl, "plain": _plain}.get(way, _ours)(testbed, spec, namespace)
            if by_controller and not await _answered(testbed, namespace):
                del times[way]
            else:
                times[way].append(await _first_output(testbed, namespace) - began)
            await _clear(testbed, namespace, _MPI_JOBS if by_controller else JOBS)
    return times


async def _plain(testbed: Testbed, spec: JobSpec, namespace: str) -> float:
    """An MPIJob without our scripts. Its options are what an image made for mpi-operator has built in."""
    ssh = "-o ConnectionAttempts=10 -o StrictHostKeyChecking=no"
    mpirun = ["mpirun", "--allow-run-as-root", "-np", "2", "--mca", "plm_rsh_args", ssh, *_COMMAND]
    sshd = ["/usr/sbin/sshd", "-De", "-f", "/dev/null", "-h", "/root/.ssh/id_rsa", "-o", "StrictModes=no"]

    def role(name: str, replicas: int, command: list[str]) -> Json:
        pod = {"containers": [{"name": "main", "image": spec.image, "command": command}]}
        return {
            "replicas": replicas,
            "template": {"metadata": {"labels": {tracking.ROLE: name}}, "spec": pod},
        }

    roles = {"Launcher": role("launcher", 1, mpirun), "Worker": role("worker", 2, sshd)}
    manifest = {
        "apiVersion": _MPI_JOBS.api_version,
        "kind": "MPIJob",
        "metadata": {"generateName": "plain-", "namespace": namespace},
        "spec": {"mpiReplicaSpecs": roles},
    }
    began = time.time()
    await testbed.admin.create(_MPI_JOBS, manifest)
    return began


async def _ours(testbed: Testbed, spec: JobSpec, namespace: str) -> float:
    began = time.time()
    async with KubernetesBackend.open(ClusterConfig(kube_config_path=str(testbed.kubeconfig))) as backend:
        await start(backend, spec, fleet.new_attempt(), Reporter())
    return began


async def _kubectl(testbed: Testbed, spec: JobSpec, namespace: str) -> float:
    plan = fleet.native_plan(spec, namespace)
    manifests = {"apiVersion": "v1", "kind": "List", "items": [*plan.children, fleet.released(plan)]}
    began = time.time()
    process = await asyncio.create_subprocess_exec(
        *(
            sandbox.KUBECTL,
            "--kubeconfig",
            testbed.kubeconfig,
            "--cache-dir",
            testbed.settings.folder / "kubectl",
        ),
        *("create", "--validate=false", "-f", "-"),
        stdin=PIPE,
        stdout=DEVNULL,
    )
    await process.communicate(json.dumps(manifests).encode())
    if process.returncode:
        raise RuntimeError("kubectl could not create the job.")
    return began


async def _served(testbed: Testbed, namespace: str) -> bool:
    try:
        await testbed.admin.items(_MPI_JOBS, namespace)
    except ApiError as error:
        if error.status != 404:
            raise
        return False
    return True


async def _answered(testbed: Testbed, namespace: str) -> bool:
    for _ in range(_CONTROLLER_PATIENCE):
        await asyncio.sleep(1)
        if any(job.get("status") for job in await testbed.admin.items(_MPI_JOBS, namespace)):
            return True
    return False


async def _first_output(testbed: Testbed, namespace: str) -> float:
    """The earliest time that a rank printed. Pods share the host's clock, so slow polling costs nothing."""
    async with asyncio.timeout(180):
        query = {"labelSelector": f"{tracking.ROLE}=launcher", "fieldSelector": "status.phase=Succeeded"}
        while not (pods := await testbed.admin.items(PODS, namespace, **query)):
            await asyncio.sleep(0.25)
    path = POD_LOGS.path(namespace, pods[0]["metadata"]["name"])
    async with testbed.admin.http.open("GET", path, "read the launcher's log") as response:
        return min(map(float, re.findall(r"first output at ([\d.]+)", await response.text())))


async def _clear(testbed: Testbed, namespace: str, resource: Resource) -> None:
    """Remove the job, and wait until the node is idle again."""
    options = {"propagationPolicy": "Background"}
    await testbed.admin.request("DELETE", resource.path(namespace), "delete the job", body=options)
    async with asyncio.timeout(180):
        while await testbed.admin.items(PODS, namespace):
            await asyncio.sleep(0.25)
