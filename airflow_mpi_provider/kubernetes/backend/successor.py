"""A pod in place of a worker whose node has failed, in a job that cannot renumber its workers.

The worker's own Job would wait until that node reports the pod's end. So the successor has a Job of its own,
with the worker's host name and index.
"""

import hashlib

from airflow_mpi_provider.job.stored.status import JobRef
from airflow_mpi_provider.kubernetes.client.client import Client
from airflow_mpi_provider.kubernetes.client.errors import ignore_not_found
from airflow_mpi_provider.kubernetes.client.resources import JOBS, Json
from airflow_mpi_provider.kubernetes.controllers import NATIVE
from airflow_mpi_provider.kubernetes.states.snapshot import Pod

_SET_BY_KUBERNETES = ("controller-uid", "job-name")


async def create_successor(client: Client, ref: JobRef, pod: Pod) -> None:
    """Create the successor's Job. Its name follows from the pod's UID, so a pod never gets two."""
    owner = await client.get(JOBS, ref.namespace, pod.owner)
    if owner is None:
        return
    with ignore_not_found(409):
        await client.create(JOBS, _successor_job(ref, owner, pod))


def _successor_job(ref: JobRef, owner: Json, pod: Pod) -> Json:
    """:param owner: the Job of the pod that is replaced."""
    template = owner["spec"]["template"]
    pod_labels = _without_generated(template["metadata"]["labels"])
    pod_labels[NATIVE.index_label] = str(pod.index)
    template["metadata"]["labels"] = pod_labels
    template["spec"]["hostname"] = pod.hostname

    spec = {"backoffLimit": 0, "template": template}
    for inherited in ("podFailurePolicy", "activeDeadlineSeconds"):
        if inherited in owner["spec"]:
            spec[inherited] = owner["spec"][inherited]

    # With this suffix, the name has at most the 63 characters of a label's value.
    suffix = "-r" + hashlib.sha256(pod.uid.encode()).hexdigest()[:5]
    root = {"apiVersion": ref.api_version, "kind": NATIVE.kind, "name": ref.name, "uid": ref.uid}
    metadata = {
        "name": pod.hostname[:56] + suffix,
        "namespace": ref.namespace,
        "labels": _without_generated(owner["metadata"]["labels"]),
        "ownerReferences": [root],
    }
    return {"apiVersion": ref.api_version, "kind": NATIVE.kind, "metadata": metadata, "spec": spec}


def _without_generated(labels: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in labels.items() if key.rpartition("/")[2] not in _SET_BY_KUBERNETES}
