"""Kubeflow Trainer's TrainJob. Its pod templates are in a runtime in the cluster, so it only runs as
written."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Annotated, Any

from pydantic import ConfigDict

from airflow_mpi_provider.frameworks.pytorch import PyTorchSpec
from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.spec.parsed_manifest import ParsedManifest, ReplicaSet
from airflow_mpi_provider.job.spec.problems import invalid
from airflow_mpi_provider.job.spec.spelling import typed
from airflow_mpi_provider.job.spec.values import Count, Image, Raw, Text, Value, as_in, without_nulls
from airflow_mpi_provider.kubernetes.controllers.base import ManifestReader
from airflow_mpi_provider.kubernetes.controllers.kubeflow import Envelope, checked, set_field
from airflow_mpi_provider.kubernetes.controllers.native import Native
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods

_CONTAINER = {
    "image": "image",
    "command": "command",
    "args": "args",
    "env": "env",
    "resourcesPerNode": "resources",
}
_OF_THE_RUNTIME = "the-runtime's"
_NEED_A_TEMPLATE = (
    *(
        "setup",
        "code",
        "requirements",
        "checkpoints",
        "files",
        "mounts",
        "pod",
        "working_dir",
        "tensorboard",
        "network_policy",
    ),
    "backoff_limit",
)


class _Open(Value):
    """Its fields differ between releases under one version, so the API server checks those that we do not
    read."""

    model_config = ConfigDict(extra="allow")


class _Runtime(_Open):
    name: Text


class _Trainer(_Open):
    image: Image | None = None
    command: list[Text] = []
    args: list[Text] = []
    env: list[Annotated[Raw, as_in("V1EnvVar")]] = []
    numNodes: Count | None = None
    resourcesPerNode: Annotated[Raw, as_in("V1ResourceRequirements")] | None = None


class _Fields(_Open):
    runtimeRef: _Runtime
    trainer: _Trainer | None = None
    activeDeadlineSeconds: Count | None = None


class TrainJob(ManifestReader):
    api_version = "trainer.kubeflow.org/v1alpha1"
    kind = "TrainJob"
    plural = "trainjobs"
    framework = "pytorch"
    schemas = {api_version: _Fields}
    labels_pods = False
    name_labels = ("jobset.sigs.k8s.io/jobset-name",)
    role_labels = ("jobset.sigs.k8s.io/replicatedjob-name",)
    index_label = Native.index_label
    suspend_patch = {"spec": {"suspend": True}}

    def takes(self, spec: JobSpec) -> bool:
        return spec.manifest is not None and super().takes(spec)

    def role_of(self, labels: Mapping[str, str]) -> str | None:
        """The output of its initializers and its launcher belongs in the log too."""
        return super().role_of(labels) and "worker"

    def runs_as_written(self, spec: JobSpec) -> bool:
        return spec.manifest is not None

    def unsupported_reason(self, spec: PyTorchSpec) -> str | None:
        given = [name for name in _NEED_A_TEMPLATE if getattr(spec, name)]
        given += [
            f"worker.{name}"
            for name in (spec.worker.model_fields_set if spec.worker else ())
            if name not in ("image", "command", "args", "env_vars", "resources")
        ]
        if spec.scheduling and spec.scheduling.gang:
            given.append("scheduling.gang")
        if given:
            return (
                f"its pods come from a runtime, which {', '.join(sorted(given))} cannot change. "
                "Put that in the manifest's runtimePatches, or use PyTorchJobOperator."
            )
        return None

    def read(self, job: Manifest) -> ParsedManifest:
        job, found = checked(Envelope, deepcopy(job), "manifest")
        fields, mistakes = checked(_Fields, job["spec"], "manifest.spec") if not found else ({}, [])
        if found or mistakes:
            raise invalid([*found, *mistakes])
        fields = typed(fields)
        trainer = fields.get("trainer", {})
        main = {"name": "node", "image": _OF_THE_RUNTIME} | {
            ours: trainer[key] for key, ours in _CONTAINER.items() if key in trainer
        }
        limits = {"run": fields.get("activeDeadlineSeconds")}
        return ParsedManifest(
            job=job | {"spec": fields},
            replica_sets=(
                ReplicaSet("worker", ("trainer",), {"template": {"spec": {"containers": [main]}}}),
            ),
            parameters=without_nulls({"workers": trainer.get("numNodes"), "time_limits": limits}),
            native_refusal=(
                "a TrainJob's pods come from a runtime, which only Kubeflow Trainer reads. Install that, "
                "or give the image and the command to PyTorchJobOperator, which needs no controller."
            ),
        )

    def groups_as_written(self, spec: PyTorchSpec) -> tuple[Group, ...]:
        return (replace(spec.groups()[0], name="worker", role="worker", replicas=spec.workers),)

    def known_as_written(self, spec: PyTorchSpec) -> dict[str, Any]:
        """Which pods there are, and which failures they survive, is up to the runtime."""
        return super().known_as_written(spec) | {"elastic": True}

    def update(self, context: RenderContext, all_pods: Sequence[Pods], manifest: ParsedManifest) -> Manifest:
        spec = context.spec
        fields = deepcopy(manifest.spec)
        [pods] = all_pods
        assert isinstance(spec, PyTorchSpec)
        pods.set_env(context.attempt.context | {"AIRFLOW_MPI_JOB_ID": context.attempt.job_id})
        trainer = {key: value for key, value in fields.get("trainer", {}).items() if key not in _CONTAINER}
        trainer |= {
            key: pods.main[ours]
            for key, ours in _CONTAINER.items()
            if pods.main.get(ours, _OF_THE_RUNTIME) != _OF_THE_RUNTIME
        }
        set_field(trainer, "numNodes", spec.workers if "workers" in spec.model_fields_set else None)
        set_field(trainer, "numProcPerNode", spec.slots_per_worker)
        if spec.limits.run != fields.get("activeDeadlineSeconds"):
            fields.pop("activeDeadlineSeconds", None)
        return fields | {"trainer": trainer}
