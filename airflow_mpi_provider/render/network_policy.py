"""The fence around a job that asks for one.

A policy cannot say "pods with the same label as mine", so each job needs its own.
"""

from airflow_mpi_provider.render.plan import Manifest
from airflow_mpi_provider.spec import tracking


def network_policy(name: str, namespace: str, labels: dict[str, str]) -> Manifest:
    """Let only the pods of the job called ``name`` connect to each other. MPI picks its ports at random."""
    pods = {
        "matchLabels": {tracking.JOB: name},
        # TensorBoard has no role, and is there to be visited.
        "matchExpressions": [{"key": tracking.ROLE, "operator": "Exists"}],
    }
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": name, "namespace": namespace, "labels": labels},
        "spec": {
            "podSelector": pods,
            "policyTypes": ["Ingress"],
            "ingress": [{"from": [{"podSelector": pods}]}],
        },
    }
