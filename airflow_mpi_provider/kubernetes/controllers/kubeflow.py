"""What the controllers of the API group kubeflow.org have in common."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import reduce
from operator import getitem
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, ValidationError

from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.job.spec import pod_schema
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.spec.parsed_manifest import ParsedManifest, ReplicaSet
from airflow_mpi_provider.job.spec.problems import Problem, invalid, located
from airflow_mpi_provider.job.spec.values import (
    Count,
    DnsLabel,
    ParsedLiteral,
    Raw,
    Text,
    Value,
    Whole,
    any_case,
    as_in,
    without_nulls,
)
from airflow_mpi_provider.kubernetes.controllers.base import ManifestReader, TemplateWrapper
from airflow_mpi_provider.kubernetes.render import scheduling
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods

REPLICA_TYPE = "training.kubeflow.org/replica-type"
JOB_ROLE = "training.kubeflow.org/job-role"
_OPERATOR_NAME = "training.kubeflow.org/operator-name"
_JOB_RETRIES = 6
"""What Kubernetes grants a pod that asks to be restarted and sets no limit."""


class _Container(pod_schema.Container):
    name: DnsLabel


class _PodSpec(pod_schema.PodSpec):
    containers: Annotated[list[_Container], Field(min_length=1)]  # type: ignore[assignment]


class _Template(pod_schema.Template):
    spec: _PodSpec


Template = Annotated[_Template, as_in("V1PodTemplateSpec")]


class ReplicaSpec(Value):
    replicas: Whole | None = None
    restartPolicy: Literal["Never", "OnFailure", "Always", "ExitCode"] | None = None
    template: Template


class SingleReplica(ReplicaSpec):
    replicas: Annotated[Count, Field(le=1)] = 1


class _SchedulingPolicy(Value):
    minAvailable: Count | None = None
    queue: Text | None = None
    priorityClass: Text | None = None
    minResources: Raw | None = None
    scheduleTimeoutSeconds: Whole | None = None


class RunPolicy(Value):
    cleanPodPolicy: Annotated[str, any_case("All", "Running", "None")] | None = None
    ttlSecondsAfterFinished: Whole | None = None
    activeDeadlineSeconds: Count | None = None
    backoffLimit: Whole | None = None
    schedulingPolicy: _SchedulingPolicy | None = None
    suspend: bool = False
    managedBy: Text | None = None


class Envelope(Value):
    apiVersion: str
    kind: str
    metadata: pod_schema.Metadata
    spec: Annotated[dict[str, Any], ParsedLiteral]


class KubeflowController(TemplateWrapper, ManifestReader):
    roles_key: ClassVar[str]
    policy_key: ClassVar[str] = "runPolicy"
    """The field of ``spec`` that holds the deadline and the retries."""
    managed_by_kueue: ClassVar[bool] = False
    name_labels: ClassVar[tuple[str, ...]] = ("training.kubeflow.org/job-name", "job-name")
    role_labels: ClassVar[tuple[str, ...]] = (REPLICA_TYPE, JOB_ROLE)
    operator_name: ClassVar[str]
    """What it calls itself in its pods' labels."""
    index_label = "training.kubeflow.org/replica-index"
    suspend_patch: ClassVar[Manifest | None] = {"spec": {"runPolicy": {"suspend": True}}}

    def unsupported_reason(self, spec: Any) -> str | None:
        if scheduling.queue_labels(spec) and not self.managed_by_kueue:
            return "Kueue does not manage this kind and version. Drop the queue, or use a gang scheduler."
        return None

    def runs_as_written(self, spec: Any) -> bool:
        own = spec.manifest and spec.manifest.job["apiVersion"] == self.api_version
        return bool(own and not (spec.setup or spec.code or spec.requirements or spec.checkpoints))

    def _job_labels(self, context: RenderContext) -> dict[str, str]:
        return {self.name_labels[0]: context.name, _OPERATOR_NAME: self.operator_name}

    def read(self, job: Manifest) -> ParsedManifest:
        schema = self.schemas[job["apiVersion"]]
        job, found = checked(Envelope, deepcopy(job), "manifest")
        if not isinstance(job.get("spec"), dict):
            raise invalid(found)
        found += self._normalize(job["spec"])
        fields, mistakes = checked(schema, job["spec"], "manifest.spec")
        if found := [*found, *mistakes]:
            raise invalid(found)
        manifest = self._parse(job | {"apiVersion": self.api_version, "spec": fields})
        if found := [problem for each in manifest.replica_sets for problem in self._problems(each)]:
            raise invalid(found)
        return manifest

    def _normalize(self, fields: Manifest) -> Iterator[Problem]:
        """Rewrite, in place, the other spellings that the controller has accepted. Nothing is checked yet."""
        if isinstance(roles := fields.get(self.roles_key), dict):
            fields[self.roles_key] = {str(name).title(): role for name, role in roles.items()}
            if len(fields[self.roles_key]) < len(roles):
                text = "names one role twice, in different letter cases"
                yield Problem(f"manifest.spec.{self.roles_key}", text)
        flat = {name: fields.pop(name) for name in RunPolicy.model_fields if name in fields}
        if flat and isinstance(policy := fields.get("runPolicy", {}), dict):
            fields["runPolicy"] = flat | policy

    @abstractmethod
    def _parse(self, job: Manifest) -> ParsedManifest:
        """A checked job, by way of `_manifest`."""

    def _manifest(
        self, job: Manifest, sets: Sequence[ReplicaSet], parameters: dict[str, Any], **more: Any
    ) -> ParsedManifest:
        framework = FRAMEWORKS[self.framework]
        policy = job["spec"].get(self.policy_key, {})
        restarts = any(each.name == framework.lead and each.restart == "OnFailure" for each in sets)
        limits = {"run": policy.get("activeDeadlineSeconds"), "keep": policy.get("ttlSecondsAfterFinished")}
        retries = policy.get("backoffLimit", _JOB_RETRIES if restarts and framework.can_retry_pods else None)
        stated = {"clean_pod_policy": policy.get("cleanPodPolicy"), "backoff_limit": retries}
        return ParsedManifest(
            job=job,
            replica_sets=tuple(sets),
            run_policy=policy,
            parameters=without_nulls(stated | {"time_limits": limits} | parameters),
            uses_sshd=self.network.transport.uses_sshd,
            **more,
        )

    def _problems(self, replicas: ReplicaSet) -> Iterator[Problem]:
        wanted = FRAMEWORKS[self.framework].container
        if not self.accepts_any_container_name and replicas.main["name"] != wanted:
            yield Problem(f"{replicas.path}.template.spec.containers", f"one must be named {wanted}")

    def _clean_pod_policy(self, spec: JobSpec) -> str:
        # All would also take the pods that have failed, with the logs and states that say why.
        return "None" if spec.clean_pod_policy == "None" else "Running"

    def _fields(self, context: RenderContext, all_pods: Sequence[Pods]) -> Manifest:
        """``runPolicy`` and the replica specs."""
        written = context.spec.manifest.run_policy if context.spec.manifest else {}
        policy = {"cleanPodPolicy": self._clean_pod_policy(context.spec), **context.deadline}
        if written.get("suspend"):
            policy["suspend"] = True
        if (gang := scheduling.gang_policy(context)) or "schedulingPolicy" in written:
            policy["schedulingPolicy"] = written.get("schedulingPolicy", {}) | gang
        # The controllers warn of a restart policy in the template.
        roles = {
            pods.group.role.capitalize(): {
                "replicas": pods.group.replicas,
                "restartPolicy": pods.spec.pop("restartPolicy"),
                "template": pods.template,
            }
            for pods in all_pods
        }
        return {"runPolicy": policy, self.roles_key: roles}

    def update(self, context: RenderContext, all_pods: Sequence[Pods], manifest: ParsedManifest) -> Manifest:
        spec = context.spec
        fields = deepcopy(manifest.spec)
        running = {pods.group.name: pods for pods in all_pods}
        for source in manifest.replica_sets:
            *way, key = source.keys
            parent = reduce(getitem, way, fields)
            if (pods := running.get(source.name)) is None:
                del parent[key]
                continue
            order = [container["name"] for container in source.template["spec"]["containers"]]
            pods.spec["containers"].sort(key=lambda container: order.index(container["name"]))
            parent[key]["template"] = pods.template
            set_field(parent[key], "replicas", pods.group.replicas, source.default_replicas)
        policy = fields.setdefault(self.policy_key, {})
        if self.policy_key == "runPolicy":
            policy.pop("ttlSecondsAfterFinished", None)
            policy["cleanPodPolicy"] = self._clean_pod_policy(spec)
        if spec.limits.run != policy.get("activeDeadlineSeconds"):
            policy.pop("activeDeadlineSeconds", None)
            policy |= context.deadline
        if "backoff_limit" in spec.model_fields_set and spec.backoff_limit != manifest.retries:
            policy["backoffLimit"] = spec.backoff_limit
        if gang := scheduling.gang_policy(context):
            policy["schedulingPolicy"] = policy.get("schedulingPolicy", {}) | gang
        return fields


def set_field(fields: Manifest, key: str, value: object, default: object = None) -> None:
    """Set a field, unless leaving it out already means that."""
    if value is not None and fields.get(key, default) != value:
        fields[key] = value


def checked(model: type[Value], data: Manifest, path: str) -> tuple[Manifest, list[Problem]]:
    """The data with each value in its field's type, such as a number where a template left text."""
    try:
        return model.model_validate(data).model_dump(exclude_unset=True), []
    except ValidationError as error:
        return data, [each._replace(path=f"{path}.{each.path}") for each in located(error, data)]
