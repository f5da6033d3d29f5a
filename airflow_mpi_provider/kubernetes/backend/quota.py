"""Freeing the Kueue quota that pods on a dead node hold.

Kueue keeps a job's quota until all of its pods have ended, which only their kubelet can report. So the job's
next attempt would wait in the queue behind the last one.
"""

import logging
from collections.abc import Sequence

from airflow_mpi_provider.job.stored.tracking import stem
from airflow_mpi_provider.kubernetes.backend.admission import KUEUE
from airflow_mpi_provider.kubernetes.client.client import Client
from airflow_mpi_provider.kubernetes.client.discovery import Discovery
from airflow_mpi_provider.kubernetes.client.errors import ApiError, ignore_not_found
from airflow_mpi_provider.kubernetes.client.resources import PODS, Resource
from airflow_mpi_provider.kubernetes.states.snapshot import Pod, Snapshot

log = logging.getLogger(__name__)


async def free(client: Client, discovery: Discovery, snapshot: Snapshot, stuck: Sequence[Pod]) -> None:
    ref = snapshot.ref
    if not (stuck and snapshot.root and snapshot.root.uses_quota):
        return
    # The pods go first, since Kueue would make a new Workload for a group that is still whole.
    for pod in stuck:
        await client.delete(PODS, ref.namespace, pod.name, pod.uid, grace_seconds=0)
    if not snapshot.record.pod_group:
        return
    versions = await discovery.versions(KUEUE)
    if not versions:
        return
    # A group's pods have a finalizer, which Kueue removes when their Workload is deleted.
    workload = stem(ref.name)
    try:
        with ignore_not_found():
            await client.call("DELETE", Resource(versions[0], "workloads"), ref.namespace, workload)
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
