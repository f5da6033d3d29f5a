"""From submitting a job of two workers to its first rank's output, on the sandbox's real pods."""

import asyncio
import json
import re
import statistics
import time
from collections.abc import AsyncIterator
from subprocess import DEVNULL, PIPE

import sandbox
from airflow_mpi_provider.backends.kubernetes.backend import KubernetesBackend
from airflow_mpi_provider.backends.kubernetes.client import ApiError
from airflow_mpi_provider.backends.kubernetes.credentials import ClusterConfig
from airflow_mpi_provider.backends.kubernetes.resources import JOBS, POD_LOGS, PODS, Resource
from airflow_mpi_provider.runner.audience import Audience
from airflow_mpi_provider.runner.start import start
from airflow_mpi_provider.spec import tracking
from airflow_mpi_provider.spec.jobs import JobSpec
from benchmarks import fleet
from benchmarks.stage import NAMESPACES, Settings, Stage, existing_stage, note
from benchmarks.table import Row, figure

_MEASURE = "Submit → first rank's output, two workers"
_MPI_JOBS = Resource("kubeflow.org/v2beta1", "mpijobs")
_CONTROLLER_PATIENCE = 10


async def measure(settings: Settings) -> AsyncIterator[Row]:
    if not sandbox.is_running():
        yield Row(_MEASURE, "not measured: the sandbox is down (`make sandbox`)")
        return
    async with existing_stage(settings, sandbox.KUBECONFIG) as stage:
        namespace = await stage.namespace("bench-first-output")
        try:
            times = await _rounds(stage, namespace)
        finally:
            await stage.admin.call("DELETE", NAMESPACES, None, namespace)
    for way, seconds in times.items():
        note(f"{way}: {', '.join(map(figure, seconds))} s")
    native = statistics.median(times["native"])
    for way, name, goal in (("kubectl", "`kubectl create`", 1.2), ("kubeflow", "mpi-operator", 1)):
        if way in times:
            other = statistics.median(times[way])
            figures = f"{figure(native)} s", f"{figure(other)} s ({name})", figure(native / other)
            yield Row(_MEASURE, *figures, f"≤ {goal}", native <= goal * other)
        else:
            yield Row(_MEASURE, f"{figure(native)} s", f"not measured: no {name} runs in the sandbox")


async def _rounds(stage: Stage, namespace: str) -> dict[str, list[float]]:
    """The ways take turns, so that a slow minute hits them all."""
    times: dict[str, list[float]] = {"native": [], "kubectl": [], "kubeflow": []}
    # Without it the first job's pods are refused, and their controller backs off.
    async with asyncio.timeout(180):
        while not await stage.admin.get(Resource("v1", "serviceaccounts"), namespace, "default"):
            await asyncio.sleep(0.25)
    for _ in range(stage.settings.size(5)):
        for way in list(times):
            backend = "native" if way == "kubectl" else way
            command = ["date", "+first output at %s.%N"]
            spec = fleet.job_spec(2, command=command, namespace=namespace, backend=backend)
            if way == "kubeflow" and not await _served(stage, namespace):
                del times[way]
                continue
            began = await (_kubectl if way == "kubectl" else _ours)(stage, spec, namespace)
            if way == "kubeflow" and not await _answered(stage, namespace):
                del times[way]
            else:
                times[way].append(await _first_output(stage, namespace) - began)
            await _clear(stage, namespace, _MPI_JOBS if way == "kubeflow" else JOBS)
    return times


async def _ours(stage: Stage, spec: JobSpec, namespace: str) -> float:
    began = time.time()
    async with KubernetesBackend.open(ClusterConfig(kube_config_path=str(stage.kubeconfig))) as backend:
        await start(backend, spec, fleet.new_attempt(), Audience())
    return began


async def _kubectl(stage: Stage, spec: JobSpec, namespace: str) -> float:
    plan = fleet.native_plan(spec, namespace)
    manifests = {"apiVersion": "v1", "kind": "List", "items": [*plan.children, fleet.released(plan)]}
    began = time.time()
    process = await asyncio.create_subprocess_exec(
        *(
            sandbox.KUBECTL,
            "--kubeconfig",
            stage.kubeconfig,
            "--cache-dir",
            stage.settings.folder / "kubectl",
        ),
        *("create", "--validate=false", "-f", "-"),
        stdin=PIPE,
        stdout=DEVNULL,
    )
    await process.communicate(json.dumps(manifests).encode())
    if process.returncode:
        raise RuntimeError("kubectl could not create the job.")
    return began


async def _served(stage: Stage, namespace: str) -> bool:
    try:
        await stage.admin.items(_MPI_JOBS, namespace)
    except ApiError as error:
        if error.status != 404:
            raise
        return False
    return True


async def _answered(stage: Stage, namespace: str) -> bool:
    for _ in range(_CONTROLLER_PATIENCE):
        await asyncio.sleep(1)
        if any(job.get("status") for job in await stage.admin.items(_MPI_JOBS, namespace)):
            return True
    return False


async def _first_output(stage: Stage, namespace: str) -> float:
    """The earliest time that a rank printed. Pods share the host's clock, so slow polling costs nothing."""
    async with asyncio.timeout(180):
        query = {"labelSelector": f"{tracking.ROLE}=launcher", "fieldSelector": "status.phase=Succeeded"}
        while not (pods := await stage.admin.items(PODS, namespace, **query)):
            await asyncio.sleep(0.25)
    path = POD_LOGS.path(namespace, pods[0]["metadata"]["name"])
    async with stage.admin.open("GET", path, "read the launcher's log") as response:
        return min(map(float, re.findall(r"first output at ([\d.]+)", await response.text())))


async def _clear(stage: Stage, namespace: str, resource: Resource) -> None:
    """Remove the job, and wait until the node is idle again."""
    options = {"propagationPolicy": "Background"}
    await stage.admin.request("DELETE", resource.path(namespace), "delete the job", body=options)
    async with asyncio.timeout(180):
        while await stage.admin.items(PODS, namespace):
            await asyncio.sleep(0.25)
