"""What a cluster would do to a job's objects as it admits them, asked before any is created."""

import re

from airflow_mpi_provider.job.spec.quantities import amount
from airflow_mpi_provider.kubernetes.client.client import Client
from airflow_mpi_provider.kubernetes.client.discovery import Discovery
from airflow_mpi_provider.kubernetes.client.errors import ApiError
from airflow_mpi_provider.kubernetes.client.resources import JOBS, Json, Resource
from airflow_mpi_provider.kubernetes.render.scheduling import QUEUE

KUEUE = "kueue.x-k8s.io"
LIMIT_RANGES = Resource("v1", "limitranges")
OLDEST_KUBERNETES = (1, 29)
_WITH_SUCCESS_POLICY = (1, 31)
_USUAL_MINIMUM = {"cpu": "200m", "memory": "128Mi"}
"""Assumed where we may not look."""


async def server_version(client: Client) -> str:
    return str((await client.request("GET", "/version", "read its version"))["gitVersion"])


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def has_success_policy(version: str) -> bool:
    return _numbers(version) >= _WITH_SUCCESS_POLICY


def too_old(version: str) -> str | None:
    """An older server drops the fields that it has switched off, and says nothing."""
    if _numbers(version) >= OLDEST_KUBERNETES:
        return None
    return (
        f"The cluster runs Kubernetes {version}, and jobs need {'.'.join(map(str, OLDEST_KUBERNETES))} or "
        "later: an older one would ignore their sidecars and failure policies. Upgrade the cluster."
    )


def idle_job(metadata: Json) -> Json:
    pod = {"restartPolicy": "Never", "containers": [{"name": "none", "image": "none"}]}
    spec = {"suspend": True, "parallelism": 0, "template": {"spec": pod}}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


async def default_queue(client: Client, discovery: Discovery, namespace: str) -> str | None:
    """A trial Job shows it, with no right to read Kueue's objects."""
    if not await discovery.versions(KUEUE):
        return None
    trial = idle_job({"generateName": "airflow-mpi-trial-", "namespace": namespace})
    try:
        admitted = await client.call("POST", JOBS, namespace, params={"dryRun": "All"}, body=trial)
    except ApiError as error:
        if error.transient:
            raise
        return None
    queue: str | None = admitted["metadata"].get("labels", {}).get(QUEUE)
    return queue


async def container_minimum(client: Client, discovery: Discovery, namespace: str) -> dict[str, str] | None:
    """The least resources that the namespace's LimitRanges allow a container. None if it has none."""
    if await discovery.missing([("list", LIMIT_RANGES)], namespace):
        return _USUAL_MINIMUM
    ranges = await client.items(LIMIT_RANGES, namespace)
    limits = [
        each for item in ranges for each in item["spec"].get("limits") or () if each["type"] == "Container"
    ]
    minimums = [pair for limit in limits for pair in limit.get("min", {}).items()]
    return dict(sorted(minimums, key=lambda pair: amount(pair[1]))) if ranges else None
