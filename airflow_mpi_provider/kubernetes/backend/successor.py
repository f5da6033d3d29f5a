"""A pod in place of a worker whose node has failed.

Its own Job would wait until that node reports the pod's end, and could then choose the same node again. So
the successor has a Job of its own, with the worker's host name and index.
"""

import hashlib
from collections.abc import Sequence

from airflow_mpi_provider.job.stored.status import JobRef
from airflow_mpi_provider.kubernetes.client.client import Client
from airflow_mpi_provider.kubernetes.client.errors import ignore_not_found
from airflow_mpi_provider.kubernetes.client.resources import JOBS
from airflow_mpi_provider.kubernetes.controllers import NATIVE
from airflow_mpi_provider.kubernetes.render import scheduling
from airflow_mpi_provider.kubernetes.states.snapshot import Pod

_SET_BY_KUBERNETES = ("controller-uid", "job-name")


async def create_successor(client: Client, ref: JobRef, pod: Pod, avoid_nodes: Sequence[str]) -> None:
    """Its name follows from the pod's, so there is never a second."""
    if (owner := await client.get(JOBS, ref.namespace, pod.owner)) is None:
        return
    template = owner["spec"]["template"]
    template["metadata"]["labels"] = _own(template["metadata"]["labels"]) | {
        NATIVE.index_label: str(pod.index)
    }
    template["spec"]["hostname"] = pod.hostname
    scheduling.avoid_nodes(template, avoid_nodes)
    metadata = {
        "name": f"{pod.hostname:.56}-r{hashlib.sha256(pod.uid.encode()).hexdigest()[:5]}",
        "namespace": ref.namespace,
        "labels": _own(owner["metadata"]["labels"]),
        "ownerReferences": [
            {"apiVersion": ref.api_version, "kind": NATIVE.kind, "name": ref.name, "uid": ref.uid}
        ],
    }
    kept = {
        key: owner["spec"][key]
        for key in ("podFailurePolicy", "activeDeadlineSeconds")
        if key in owner["spec"]
    }
    spec = kept | {"backoffLimit": 0, "template": template}
    with ignore_not_found(409):
        await client.create(
            JOBS, {"apiVersion": ref.api_version, "kind": NATIVE.kind, "metadata": metadata, "spec": spec}
        )


def _own(labels: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in labels.items() if key.rpartition("/")[2] not in _SET_BY_KUBERNETES}
