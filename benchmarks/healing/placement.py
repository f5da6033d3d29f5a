"""Where a job's pods run. Only the jobs that are to lose a node use the one that gets cut off."""

from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.kubernetes.client.resources import Json
from benchmarks.healing.cases import DEAD_NODE, OURS, Case
from benchmarks.plain_jobs import MPI_IMAGE
from sandbox.node import FURTHER, TAINT

FURTHER_NODES = tuple(node.name for node in FURTHER[:2])
CUT_NODE = FURTHER_NODES[0]
PLACEHOLDER = "placeholder"
"""The name and a label of the pod that keeps a PyTorch job's lead off the node that gets cut off."""
REPLICA_INDEX = "training.kubeflow.org/replica-index"

HOSTNAME = "kubernetes.io/hostname"


def of_workers(case: Case) -> Json:
    """The tolerations and the affinity. An MPI launcher has neither, so it runs on the first node."""
    return {"tolerations": [dict(TAINT)], "affinity": _affinity(case)}


def needs_placeholder(case: Case) -> bool:
    """All pods of a PyTorch job have one template, so no node affinity can tell the lead from a worker."""
    return case.kind == "pytorch" and case.fault == DEAD_NODE


def placeholder(case: Case, namespace: str) -> Json:
    key, value = _pytorch_lead_label(case)
    metadata = {"name": PLACEHOLDER, "namespace": namespace, "labels": {PLACEHOLDER: "lead", key: value}}
    main = {"name": "main", "image": MPI_IMAGE, "command": ["sleep", "infinity"]}
    return {"metadata": metadata, "spec": {"nodeName": CUT_NODE, "containers": [main]}}


def _pytorch_lead_label(case: Case) -> tuple[str, str]:
    return (tracking.ROLE, "master") if case.way == OURS else (REPLICA_INDEX, "0")


def _affinity(case: Case) -> Json:
    if case.fault != DEAD_NODE:
        required = {"nodeSelectorTerms": [_cut_node_term("NotIn")]}
        return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
    preferred = [{"weight": 100, "preference": _cut_node_term("In")}]
    return {
        "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred},
        "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [_pods_to_avoid(case)]},
    }


def _pods_to_avoid(case: Case) -> Json:
    """Leaves one worker alone on the node. Two could go on stepping there, as they cannot on a dead one."""
    if not needs_placeholder(case):
        return {"labelSelector": {"matchLabels": {tracking.ROLE: "worker"}}, "topologyKey": HOSTNAME}
    key, _ = _pytorch_lead_label(case)
    return {
        "labelSelector": {"matchLabels": {PLACEHOLDER: "lead"}},
        "matchLabelKeys": [key],
        "topologyKey": HOSTNAME,
    }


def _cut_node_term(operator: str) -> Json:
    return {"matchExpressions": [{"key": HOSTNAME, "operator": operator, "values": [CUT_NODE]}]}
