"""Freeing the Kueue quota of a job that is paused, or has pods on a dead node."""

import logging
from collections.abc import Sequence

from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.job.stored.status import JobRef
from airflow_mpi_provider.job.stored.tracking import stem
from airflow_mpi_provider.kubernetes.backend.admission import KUEUE
from airflow_mpi_provider.kubernetes.client.client import Client
from airflow_mpi_provider.kubernetes.client.discovery import Discovery
from airflow_mpi_provider.kubernetes.client.errors import ApiError, ignore_not_found
from airflow_mpi_provider.kubernetes.client.resources import PODS, Resource
from airflow_mpi_provider.kubernetes.states.snapshot import Pod, Snapshot

log = logging.getLogger(__name__)


async def _workloads(discovery: Discovery) -> Resource | None:
    versions = await discovery.versions(KUEUE)
    return Resource(versions[0], "workloads") if versions else None


async def check_may_deactivate(discovery: Discovery, ref: JobRef) -> None:
    workloads = await _workloads(discovery)
    if workloads and await discovery.missing([("list", workloads), ("patch", workloads)], ref.namespace):
        raise ClusterError(
            f"Job {ref.name} is in a queue, so pausing it needs the right to list and patch {workloads} "
            f"in namespace {ref.namespace}. deploy/rbac/ grants that."
        )


async def deactivate(client: Client, discovery: Discovery, ref: JobRef) -> bool:
    """Have Kueue suspend a job that it manages as a whole. It would undo a suspension of ours.

    Returns False if the job has no Workload.
    """
    workloads = await _workloads(discovery)
    if workloads is None:
        return False
    found = await client.items(workloads, ref.namespace, labelSelector=f"{KUEUE}/job-uid={ref.uid}")
    for raw in found:
        metadata = raw["metadata"]
        change = {"spec": {"active": False}}
        await client.patch(workloads, ref.namespace, metadata["name"], metadata["uid"], change)
    return bool(found)


async def free(client: Client, discovery: Discovery, snapshot: Snapshot, stuck: Sequence[Pod]) -> None:
    """Kueue keeps a job's quota until all of its pods have ended, which only their kubelet can report.

    So the job's next attempt would wait in the queue behind the last one.
    """
    ref = snapshot.ref
    if not (stuck and snapshot.root and snapshot.root.uses_quota):
        return
    # The pods go first, since Kueue would make a new Workload for a group that is still whole.
    for pod in stuck:
        await client.delete(PODS, ref.namespace, pod.name, pod.uid, grace_seconds=0)
    if not snapshot.record.pod_group:
        return
    workloads = await _workloads(discovery)
    if workloads is None:
        return
    # A group's pods have a finalizer, which Kueue removes when their Workload is deleted.
    workload = stem(ref.name)
    try:
        with ignore_not_found():
            await client.call("DELETE", workloads, ref.namespace, workload)
    except ApiError as error:
        if error.transient:
            raise
        log.warning(
            "Pod %s is on a dead node and keeps its quota. Run `kubectl delete workload %s -n %s`. %s",
            stuck[0].name,
            workload,
            ref.namespace,
            error,
        )
