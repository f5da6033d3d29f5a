"""training-operator's PyTorchJob."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from airflow_mpi_provider.frameworks.pytorch import PYTORCH, PyTorchSpec
from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.spec.parsed_manifest import ParsedManifest, ReplicaSet
from airflow_mpi_provider.job.spec.problems import Problem, invalid
from airflow_mpi_provider.job.spec.values import Count, Port, Raw, Text, Value, Whole, matching
from airflow_mpi_provider.kubernetes.controllers import rendezvous
from airflow_mpi_provider.kubernetes.controllers.kubeflow import (
    ReplicaSpec,
    RunPolicy,
    SingleReplica,
    set_field,
)
from airflow_mpi_provider.kubernetes.controllers.training_operator import TrainingOperator
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods


class _Roles(Value):
    Master: SingleReplica | None = None
    Worker: ReplicaSpec | None = None


class _Setting(Value):
    key: Text
    value: Text


class _ElasticPolicy(Value):
    minReplicas: Count | None = None
    maxReplicas: Count | None = None
    maxRestarts: Whole | None = None
    nProcPerNode: Count | None = None
    rdzvBackend: Text | None = None
    rdzvHost: Text | None = None
    rdzvPort: Port | None = None
    rdzvId: Text | None = None
    rdzvConf: list[_Setting] = []
    standalone: bool = False
    metrics: list[Raw] = []


class _Fields(Value):
    runPolicy: RunPolicy | None = None
    elasticPolicy: _ElasticPolicy | None = None
    nprocPerNode: Annotated[Text, matching(r"auto|cpu|gpu|[1-9]\d*", 9, "auto, cpu, gpu or a number")] = (
        "auto"
    )
    pytorchReplicaSpecs: _Roles


class PyTorchJob(TrainingOperator):
    kind = "PyTorchJob"
    plural = "pytorchjobs"
    framework = "pytorch"
    schemas = {TrainingOperator.api_version: _Fields}
    roles_key = "pytorchReplicaSpecs"
    accepts_any_container_name = False
    managed_by_kueue = True
    operator_name = "pytorchjob-controller"
    master_role = "master"
    names_pods_by_services = True
    network = replace(
        TrainingOperator.network, lead_host="{name}-master-0", index_label=TrainingOperator.index_label
    )

    def wrap(self, context: RenderContext, all_pods: Sequence[Pods]) -> tuple[Manifest, list[Manifest]]:
        return {"nprocPerNode": str(all_pods[0].group.slots), **self._fields(context, all_pods)}, []

    def unsupported_reason(self, spec: PyTorchSpec) -> str | None:
        if spec.manifest and not self.runs_as_written(spec):
            needs = "setup, code, requirements or checkpoints"
            return f'a manifest with {needs} runs natively. Use backend="native".'
        return super().unsupported_reason(spec)

    def groups_as_written(self, spec: PyTorchSpec) -> tuple[Group, ...]:
        assert spec.manifest is not None
        first, *others = spec.groups()
        masters = [first] if spec.manifest.source(first) else []
        workers = replace(
            [first, *others][-1], name="worker", role="worker", replicas=spec.workers - len(masters)
        )
        return (*masters, *([workers] if workers.replicas else []))

    def known_as_written(self, spec: PyTorchSpec) -> dict[str, Any]:
        assert spec.manifest is not None
        return super().known_as_written(spec) | {"elastic": "elasticPolicy" in spec.manifest.spec}

    def update(self, context: RenderContext, all_pods: Sequence[Pods], manifest: ParsedManifest) -> Manifest:
        assert isinstance(context.spec, PyTorchSpec)
        slots = context.spec.slots_per_worker
        rendezvous.set_run_id(context, all_pods)
        fields = super().update(context, all_pods, manifest)
        set_field(fields, "nprocPerNode", slots and str(slots))
        set_field(fields, "elasticPolicy", rendezvous.policy_for_run(context, all_pods, slots))
        return fields

    def _clean_pod_policy(self, spec: JobSpec) -> str:
        # The job succeeds with its master, and any other policy would then kill workers that are saving.
        return "None"

    def _parse(self, job: Manifest) -> ParsedManifest:
        roles = job["spec"][self.roles_key]
        count = sum(role.get("replicas", 1) for role in roles.values())
        if not count:
            raise invalid(
                [Problem(f"manifest.spec.{self.roles_key}", "needs a Master or a Worker with replicas")]
            )
        # Natively no pod is started again alone, which its peers would not survive.
        sets = [
            ReplicaSet(
                role.lower(),
                (self.roles_key, role),
                roles[role] | {"restartPolicy": "Never"},
                PYTORCH.container,
            )
            for role in roles
        ]
        return self._manifest(job, sets, {"workers": count})
