"""``kubectl exec``, for the controllers that give the lead that program and the right to use it."""

from collections.abc import Sequence
from dataclasses import dataclass

from airflow_mpi_provider.job.spec.job import Ssh
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.pods import Pods
from airflow_mpi_provider.kubernetes.transports.base import Setup, Transport
from airflow_mpi_provider.kubernetes.transports.ssh import sshd_port


@dataclass(frozen=True)
class KubectlExec(Transport):
    kubectl: str

    name = "kubectl exec"
    uses_sshd = False
    # Only the lead has kubectl, so Open MPI's daemons cannot start one another.
    lead_variables = {"OMPI_MCA_plm_rsh_no_tree_spawn": "1", "PRTE_MCA_plm_ssh_no_tree_spawn": "1"}

    def configure(self, context: RenderContext, all_pods: Sequence[Pods], options: Ssh) -> Setup:
        all_pods[0].spec["automountServiceAccountToken"] = True
        return Setup({"port": sshd_port(context, all_pods, options) or "", "kubectl": self.kubectl})
