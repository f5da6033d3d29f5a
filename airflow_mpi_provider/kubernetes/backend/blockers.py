"""Making and removing the pods that keep a job off the nodes that have failed it. See `render.blocker`."""

import asyncio
import logging
import time
from collections.abc import Sequence

from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.job.stored.status import JobRef
from airflow_mpi_provider.kubernetes.backend import admission, decode
from airflow_mpi_provider.kubernetes.client.client import Client
from airflow_mpi_provider.kubernetes.client.discovery import Discovery
from airflow_mpi_provider.kubernetes.client.errors import ApiError, ignore_not_found
from airflow_mpi_provider.kubernetes.client.resources import EVENTS, JOBS, PODS, Json
from airflow_mpi_provider.kubernetes.controllers import controller_of
from airflow_mpi_provider.kubernetes.render.blocker import blocker
from airflow_mpi_provider.kubernetes.states.snapshot import Pod

_POD_SECONDS = 5.0
"""How long a Job gets to make its pod. A quota or a policy may refuse that."""
_NODE_IS_COMING = ("TriggeredScaleUp", "Nominated")
"""The reasons of the events by which Cluster Autoscaler and Karpenter promise a pod a node."""
_NO_NODE_IS_COMING = ("NotTriggerScaleUp", "FailedScaleUp")

log = logging.getLogger(__name__)


async def create(client: Client, manifests: Sequence[Json]) -> None:
    """Return when the scheduler can see their pods. The job goes on without one that the cluster refuses."""
    await asyncio.gather(*(_create(client, manifest) for manifest in manifests))


async def _create(client: Client, manifest: Json) -> None:
    metadata = manifest["metadata"]
    refusal = "Its Job has made no pod."
    try:
        with ignore_not_found(409):
            await client.create(JOBS, manifest)
        if await wait_for_pod(client, metadata["namespace"], metadata["name"]):
            return
    except ApiError as error:
        if error.transient:
            raise
        refusal = str(error)
    node = manifest["spec"]["template"]["spec"]["nodeName"]
    log.warning("The job may return to node %s, since %s is not there. %s", node, metadata["name"], refusal)


async def wait_for_pod(client: Client, namespace: str, job: str) -> bool:
    """Whether this Job makes a pod soon."""
    until = time.monotonic() + _POD_SECONDS
    pause = 0.02
    while time.monotonic() < until:
        await asyncio.sleep(pause)
        if await client.items(PODS, namespace, labelSelector=f"batch.kubernetes.io/job-name={job}"):
            return True
        pause *= 1.5
    return False


async def give_to(client: Client, ref: JobRef, root_kind: str) -> None:
    """Make the job's blockers last as long as its root object does."""
    owner = {"apiVersion": ref.api_version, "kind": root_kind, "name": ref.name, "uid": ref.uid}
    change = {"metadata": {"ownerReferences": [owner]}, "spec": {"activeDeadlineSeconds": None}}
    for metadata in await _existing(client, ref):
        if not metadata.get("ownerReferences"):
            await client.patch(JOBS, ref.namespace, metadata["name"], metadata["uid"], change)


async def add(client: Client, discovery: Discovery, ref: JobRef, node: str) -> None:
    """Keep a native job that runs off this node."""
    root = await client.get(JOBS, ref.namespace, ref.name)
    if root is None or not node:
        return
    minimum = await admission.container_minimum(client, discovery, ref.namespace)
    template = root["spec"]["template"]
    await create(client, [blocker(root["metadata"], template, node, tracking.JOB, minimum)])
    await give_to(client, ref, controller_of(ref).kind)


async def remove(client: Client, ref: JobRef) -> None:
    for metadata in await _existing(client, ref):
        await client.delete(JOBS, ref.namespace, metadata["name"], metadata["uid"])


async def _existing(client: Client, ref: JobRef) -> list[Json]:
    found = await client.items(JOBS, ref.namespace, labelSelector=f"{tracking.BLOCKS}={ref.name}")
    return [raw["metadata"] for raw in found]


async def is_node_coming(client: Client, ref: JobRef, pod: Pod) -> bool:
    """Whether an autoscaler's last word on this pod is that it adds a node for it."""
    found = await client.items(EVENTS, ref.namespace, fieldSelector=f"involvedObject.uid={pod.uid}")
    events = [
        each for each in map(decode.event, found) if each.reason in _NODE_IS_COMING + _NO_NODE_IS_COMING
    ]
    return bool(events) and max(events, key=lambda event: event.at).reason in _NODE_IS_COMING
