"""training-operator's MPIJob v1 and MXJob. Both own their pods, with no batch Job in between."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar, Literal, cast

from airflow_mpi_provider.frameworks.mpi import MPISpec
from airflow_mpi_provider.frameworks.mxnet import MXNET, MXNetSpec
from airflow_mpi_provider.job.launch_plan import HOSTFILE
from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.spec.parsed_manifest import ParsedManifest, ReplicaSet
from airflow_mpi_provider.job.spec.problems import Problem, invalid
from airflow_mpi_provider.job.spec.values import Text, Value
from airflow_mpi_provider.kubernetes.controllers.kubeflow import (
    JOB_ROLE,
    REPLICA_TYPE,
    KubeflowController,
    ReplicaSpec,
    RunPolicy,
    SingleReplica,
)
from airflow_mpi_provider.kubernetes.controllers.mpi_operator import MPIJob, MPIJobFields, tell_roles
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods
from airflow_mpi_provider.kubernetes.transports.base import Network
from airflow_mpi_provider.kubernetes.transports.kubectl_exec import KubectlExec

_KUBECTL = "/opt/kube/kubectl"
_FAILED_ROLE = re.compile(r"(\w+) replica\(s\) failed")


class TrainingOperator(KubeflowController):
    api_version = "kubeflow.org/v1"
    network = Network(KubectlExec(_KUBECTL), HOSTFILE)
    managed_by = "kubeflow.org/training-operator"
    master_role: ClassVar[str]
    """The role whose pods it labels as the job's master."""

    def pod_labels(self, context: RenderContext, group: Group, index: int | None) -> dict[str, str]:
        labels = self._job_labels(context) | {REPLICA_TYPE: context.replica_type(group)}
        if group.role == self.master_role:
            labels[JOB_ROLE] = "master"
        if index is not None and group.role != "launcher":
            labels[self.index_label] = str(index)
        return labels

    def ttl_patch(self, seconds: int) -> Manifest:
        return {"spec": {"runPolicy": {"ttlSecondsAfterFinished": seconds}}}

    def failed_role(self, message: str) -> str | None:
        return found[1].lower() if (found := _FAILED_ROLE.search(message)) else None

    def pod_template(self, root: Manifest, role: str) -> Manifest:
        return cast(Manifest, root["spec"][self.roles_key][role.title()]["template"])


class _MPIv1(MPIJobFields):
    mainContainer: Text = ""


class _MPIv1alpha2(_MPIv1):
    mpiDistribution: Literal["OpenMPI", "IntelMPI", "MPICH"] = "OpenMPI"


class MPIJobV1(TrainingOperator, MPIJob):
    schemas = {TrainingOperator.api_version: _MPIv1, "kubeflow.org/v1alpha2": _MPIv1alpha2}
    supplied_files = ("/etc/mpi/kubexec.sh", _KUBECTL)
    operator_name = "mpijob-controller"
    master_role = "launcher"

    def wrap(self, context: RenderContext, all_pods: Sequence[Pods]) -> tuple[Manifest, list[Manifest]]:
        tell_roles(all_pods)
        return self._fields(context, all_pods) | {"mainContainer": all_pods[-1].main["name"]}, []

    def unsupported_reason(self, spec: MPISpec) -> str | None:
        if self.runs_as_written(spec):
            return super().unsupported_reason(spec)
        if spec.mpi_implementation != "OpenMPI":
            return 'version v1 writes its hostfile for Open MPI only. Use backend="native".'
        if spec.ssh or spec.transport != "auto":
            return 'version v1 reaches workers with kubectl. Drop ssh and transport, or use backend="native".'
        if spec.backoff_limit:
            return (
                'version v1 never starts a second launcher pod. Drop backoff_limit, or use backend="native".'
            )
        return super().unsupported_reason(spec)

    def runs_as_written(self, spec: MPISpec) -> bool:
        if not super().runs_as_written(spec) or spec.manifest is None or spec.ssh:
            return False
        same_mpi = spec.mpi_implementation == spec.manifest.parameters["mpi_implementation"]
        return same_mpi and spec.backoff_limit in (0, spec.manifest.retries)

    def lost_from_manifest(self, spec: JobSpec, manifest: ParsedManifest) -> Iterator[str]:
        if manifest.lead_is_worker == "always":
            yield "version v1 has no manifest.spec.runLauncherAsWorker."

    def _has_default_command(self, worker: Manifest) -> bool:
        return not worker.get("command")

    def _parse(self, job: Manifest) -> ParsedManifest:
        distribution = job["spec"].pop("mpiDistribution", "").replace("IntelMPI", "Intel") or None
        return self._mpi_manifest(job, distribution, distribution=distribution, lead_is_worker="with-gpu")


class _MXRoles(Value):
    Scheduler: SingleReplica | None = None
    Server: ReplicaSpec | None = None
    Worker: ReplicaSpec


class _MX(Value):
    jobMode: Literal["MXTrain"] = "MXTrain"
    runPolicy: RunPolicy | None = None
    mxReplicaSpecs: _MXRoles


class _MXv1beta1(_MX):
    successPolicy: Literal["", "AllWorkers"] = ""


class MXJob(TrainingOperator):
    kind = "MXJob"
    plural = "mxjobs"
    framework = "mxnet"
    schemas = {TrainingOperator.api_version: _MX, "kubeflow.org/v1beta1": _MXv1beta1}
    roles_key = "mxReplicaSpecs"
    accepts_any_container_name = False
    name_labels: ClassVar[tuple[str, ...]] = (*KubeflowController.name_labels, "mxnet-job-name")
    operator_name = "mxjob-controller"
    master_role = "server"
    names_pods_by_services = True
    network = replace(
        TrainingOperator.network,
        lead_host="{name}-scheduler-0",
        index_label=KubeflowController.index_label,
        supplied_variables=("DMLC_",),
    )

    def wrap(self, context: RenderContext, all_pods: Sequence[Pods]) -> tuple[Manifest, list[Manifest]]:
        return {"jobMode": "MXTrain", **self._fields(context, all_pods)}, []

    def unsupported_reason(self, spec: MXNetSpec) -> str | None:
        for name, role in (("server", spec.server), ("worker", spec.worker)):
            if role and role.overrides:
                return f'it has one template for each role, so no {name}.overrides. Use backend="native".'
        return super().unsupported_reason(spec)

    def _clean_pod_policy(self, spec: JobSpec) -> str:
        # The job succeeds with its scheduler, and any other policy would then kill workers that are saving.
        return "None"

    def _normalize(self, fields: Manifest) -> Iterator[Problem]:
        if fields.get("jobMode") == "MXTune":
            text = "only MXTrain can be run, not auto-tuning (MXTune)"
            raise invalid([Problem("manifest.spec.jobMode", text)])
        return super()._normalize(fields)

    def _parse(self, job: Manifest) -> ParsedManifest:
        # Version v1 lacks the field, and we wait for all workers in any case.
        job["spec"].pop("successPolicy", None)
        roles = job["spec"][self.roles_key]
        sets = [
            ReplicaSet(role.lower(), (self.roles_key, role), roles[role], MXNET.container) for role in roles
        ]
        servers = roles["Server"].get("replicas", 1) if "Server" in roles else 0
        return self._manifest(job, sets, {"workers": roles["Worker"].get("replicas", 1), "servers": servers})
