"""Pod templates as one of Kubeflow's objects: what its kinds have in common."""

from collections.abc import Sequence

from airflow_mpi_provider.render import scheduling
from airflow_mpi_provider.render.frame import Frame
from airflow_mpi_provider.render.plan import Manifest
from airflow_mpi_provider.render.pods import Pods
from airflow_mpi_provider.spec.kinds import KUBEFLOW_GROUP


def job(frame: Frame, spec: Manifest) -> Manifest:
    """The root object, still without metadata."""
    return {"apiVersion": f"{KUBEFLOW_GROUP}/{frame.version}", "kind": frame.kind.api_kind, "spec": spec}


def replica_specs(all_pods: Sequence[Pods]) -> Manifest:
    # The controllers warn of a restart policy in the template.
    return {
        pods.group.role.capitalize(): {
            "replicas": pods.group.replicas,
            "restartPolicy": pods.spec.pop("restartPolicy"),
            "template": pods.template,
        }
        for pods in all_pods
    }


def run_policy(frame: Frame, clean_pod_policy: str) -> Manifest:
    return {"cleanPodPolicy": clean_pod_policy, **frame.deadline, **scheduling.policy(frame)}
