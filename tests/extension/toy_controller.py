"""A controller in one module, with an API group of its own."""

from airflow_mpi_provider.kubernetes.controllers.base import CustomController, TemplateWrapper
from airflow_mpi_provider.kubernetes.transports.base import Network
from airflow_mpi_provider.kubernetes.transports.ssh import OpenSsh


class ToyJob(TemplateWrapper, CustomController):
    api_version = "toys.example/v7"
    kind = "ToyJob"
    plural = "toyjobs"
    framework = "toy"
    network = Network(OpenSsh(mounts_home=True))
    name_labels = ("toys.example/name",)

    def wrap(self, context, all_pods):
        sets = {
            pods.group.role: {"replicas": pods.group.replicas, "template": pods.template} for pods in all_pods
        }
        return {"toyReplicaSpecs": sets}, []

    def unsupported_reason(self, spec):
        return "it has at most 4 peers." if spec.peers > 4 else None

    def ttl_patch(self, seconds):
        return {"spec": {"lifetime": seconds}}
