"""chainer-operator's ChainerJob. It has no conditions until it ends, no suspension and no TTL."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from airflow_mpi_provider.frameworks.chainer import CHAINER, ChainerSpec, SetName
from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.parsed_manifest import ParsedManifest, ReplicaSet
from airflow_mpi_provider.job.spec.problems import Problem
from airflow_mpi_provider.job.spec.values import Count, Value, Whole
from airflow_mpi_provider.job.stored.tracking import Attempt
from airflow_mpi_provider.kubernetes.controllers.kubeflow import KubeflowController, Template, set_field
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods
from airflow_mpi_provider.kubernetes.transports.base import Network
from airflow_mpi_provider.kubernetes.transports.kubectl_exec import KubectlExec
from airflow_mpi_provider.kubernetes.transports.ssh import OpenSsh

_ASSETS = "/kubeflow/chainer-operator/"
_NAME_AND_SET = 41
"""Characters that a StatefulSet's revision label leaves for the names of the job and a worker set."""


class _MPIConfig(Value):
    slots: Count | None = None


class _Master(Value):
    mpiConfig: _MPIConfig | None = None
    activeDeadlineSeconds: Count | None = None
    backoffLimit: Whole | None = None
    template: Template


class _WorkerSet(Value):
    mpiConfig: _MPIConfig | None = None
    replicas: Count = 1
    template: Template


class _Fields(Value):
    backend: Literal["mpi"] = "mpi"
    master: _Master
    workerSets: dict[SetName, _WorkerSet] = {}


class ChainerJob(KubeflowController):
    api_version = "kubeflow.org/v1alpha1"
    kind = "ChainerJob"
    plural = "chainerjobs"
    framework = "chainer"
    schemas = {api_version: _Fields}
    policy_key = "master"
    network = Network(
        KubectlExec(f"{_ASSETS}kube/kubectl"), f"{_ASSETS}generated/hostfile", restarts_workers=True
    )
    accepts_any_container_name = False
    name_labels = ("chainerjob.kubeflow.org/name",)
    role_labels = ("chainerjob.kubeflow.org/role",)
    supplied_files = (_ASSETS,)
    suspend_patch = None

    def network_for(self, groups: Sequence[Group]) -> Network:
        # For a single node the controller supplies neither kubectl nor a hostfile.
        return self.network if len(groups) > 1 else Network(OpenSsh(mounts_home=False))

    def wrap(self, context: RenderContext, all_pods: Sequence[Pods]) -> tuple[Manifest, list[Manifest]]:
        master, *workers = all_pods
        master.spec["automountServiceAccountToken"] = True
        limits = {"backoffLimit": context.spec.backoff_limit, **context.deadline}
        fields: Manifest = {"backend": "mpi", "master": limits | _role(master)}
        for pods in workers:
            # They become StatefulSets, which accept no policy but their default.
            del pods.spec["restartPolicy"]
            fields.setdefault("workerSets", {})[_set_name(pods)] = {
                "replicas": pods.group.replicas,
                **_role(pods),
            }
        return fields, []

    def unsupported_reason(self, spec: ChainerSpec) -> str | None:
        if spec.ssh or spec.transport != "auto":
            return 'it reaches workers with kubectl. Drop ssh and transport, or use backend="native".'
        if spec.groups()[0].pod.service_account_name:
            return (
                'its controller replaces the master\'s service account. Drop that, or use backend="native".'
            )
        if reason := super().unsupported_reason(spec):
            return reason
        if spec.scheduling and spec.scheduling.gang:
            return 'it has no gang scheduling. Use backend="native".'
        return None

    def names(self, spec: ChainerSpec, attempt: Attempt) -> tuple[str, str]:
        name = attempt.name(spec.name)
        longest = _NAME_AND_SET - max(map(len, spec.worker_sets), default=0)
        prefix = name.rsplit("-", 2)[0]
        name = attempt.name(prefix[: len(prefix) + longest - len(name)])
        return name, name

    def role_of(self, labels: Mapping[str, str]) -> str | None:
        role = super().role_of(labels)
        return role.replace("workerset", "worker") if role else None

    def pod_labels(self, context: RenderContext, group: Group, index: int | None) -> dict[str, str]:
        role = "workerset" if group.role == "worker" else group.role
        return {self.name_labels[0]: context.name, self.role_labels[0]: role}

    def runs_as_written(self, spec: ChainerSpec) -> bool:
        return super().runs_as_written(spec) and not spec.ssh

    def update(self, context: RenderContext, all_pods: Sequence[Pods], manifest: ParsedManifest) -> Manifest:
        fields = super().update(context, all_pods, manifest)
        for pods in all_pods:
            role = fields["master"] if pods is all_pods[0] else fields["workerSets"][_set_name(pods)]
            config = role.get("mpiConfig", {})
            set_field(config, "slots", pods.group.slots, pods.group.resources.gpus or 1)
            if config:
                role["mpiConfig"] = config
        return fields

    def _normalize(self, fields: Manifest) -> Iterator[Problem]:
        sets = fields.get("workerSets")
        for role in (fields.get("master"), *(sets.values() if isinstance(sets, dict) else ())):
            match role:
                case {"template": {"spec": {"containers": [dict() as only]}}}:
                    only.setdefault("name", CHAINER.container)
        return iter(())

    def _parse(self, job: Manifest) -> ParsedManifest:
        master = job["spec"]["master"]
        workers = job["spec"].get("workerSets", {})
        sets = [ReplicaSet("master", ("master",), master, CHAINER.container)] + [
            ReplicaSet(f"worker-{name}", ("workerSets", name), fields, CHAINER.container)
            for name, fields in workers.items()
        ]
        sizes = {
            name: {"replicas": w.get("replicas", 1)} | w.get("mpiConfig", {}) for name, w in workers.items()
        }
        return self._manifest(job, sets, {"master": master.get("mpiConfig"), "worker_sets": sizes})


def _set_name(pods: Pods) -> str:
    return pods.group.name.removeprefix("worker-")


def _role(pods: Pods) -> Manifest:
    return {"mpiConfig": {"slots": pods.group.slots}, "template": pods.template}
