"""What a controller provides. Each one is a `Controller`, and a subclass of the others here that apply.

The native back end wraps templates. A TrainJob is read from a manifest. Kubeflow's other kinds are both.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.spec.parsed_manifest import ParsedManifest
from airflow_mpi_provider.job.spec.values import Value
from airflow_mpi_provider.job.stored.status import BackendName
from airflow_mpi_provider.job.stored.tracking import Attempt
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods
from airflow_mpi_provider.kubernetes.transports.base import Network


class Controller:
    """How its jobs are named, found, watched and stopped."""

    backend: ClassVar[BackendName]
    api_version: ClassVar[str]
    kind: ClassVar[str]
    plural: ClassVar[str]
    title: str
    """What messages call it."""
    is_custom: ClassVar[bool] = False
    """It may not be running, or may be set up to ignore part of a job."""
    accepts_any_container_name: ClassVar[bool] = True
    root_is_lead_job: ClassVar[bool] = False
    """The root object is the lead's batch Job, and the other roles have Jobs that it does not control."""
    lead_job_suffix: ClassVar[str | None] = None
    """What follows the root's name in that of the lead's batch Job, if there is one."""
    name_labels: ClassVar[tuple[str, ...]] = ()
    """Labels in which it puts the job's name on pods: today's, then those of earlier releases."""
    index_label: ClassVar[str] = ""
    labels_pods: ClassVar[bool] = True
    """Our labels can be put on its pods. Otherwise they are found by the first of ``name_labels``."""
    suspend_patch: ClassVar[Manifest | None] = None
    """Makes it stop a job's pods. Without one, the job is deleted."""

    def unsupported_reason(self, spec: Any) -> str | None:
        """Why it cannot run this job, and what to do about it."""
        return None

    def queues_pods(self, context: RenderContext) -> bool:
        """Whether Kueue is to admit the job's pods as a group, and not its root object."""
        return False

    def names(self, spec: Any, attempt: Attempt) -> tuple[str, str]:
        """What the names of all of an attempt's objects start with, and the root object's name."""
        return attempt.name(spec.name), attempt.name(spec.name)

    def first_pod_labels(self, context: RenderContext, group: Group) -> dict[str, str]:
        """The labels that tell a group's first pod from the others."""
        return {self.index_label: "0"}

    def ttl_patch(self, seconds: int) -> Manifest | None:
        """Makes it delete an ended job after that time, if it can."""
        return None

    def failed_role(self, message: str) -> str | None:
        """Where the root owns its pods, the role that its ``Failed`` condition blames."""
        return None

    def pod_template(self, root: Manifest, role: str) -> Manifest:
        """The template of a role's pods in the root object. A batch Job has only one."""
        template: Manifest = root["spec"]["template"]
        return template


class TemplateWrapper(Controller, ABC):
    """A controller that makes pods from our templates, so that they can run under the agent."""

    network: ClassVar[Network]

    @abstractmethod
    def wrap(self, context: RenderContext, all_pods: Sequence[Pods]) -> tuple[Manifest, list[Manifest]]:
        """The root object's ``spec`` for these pods, the lead's first, and the objects that go with it."""

    def network_for(self, groups: Sequence[Group]) -> Network:
        return self.network

    def scheduling_of(self, manifest: ParsedManifest) -> dict[str, Any]:
        """The keys of ``scheduling`` that it needs in place of another controller's fields."""
        return {}

    def lost_from_manifest(self, spec: JobSpec, manifest: ParsedManifest) -> Iterator[str]:
        """What another controller's manifest says that it would not honour."""
        return iter(())


class CustomController(Controller):
    """A controller that may be absent, with a custom resource of its own."""

    backend = "kubeflow"
    is_custom = True
    framework: ClassVar[str]
    role_labels: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        self.title = self.kind
        self.version = self.api_version.partition("/")[2]

    def takes(self, spec: JobSpec) -> bool:
        """Whether it is a candidate for this job of its framework."""
        return spec.manifest is None or spec.manifest.job["kind"] == self.kind

    def role_of(self, labels: Mapping[str, str]) -> str | None:
        """The role of a pod that it has made for someone else's job."""
        return next((labels[name].lower() for name in self.role_labels if name in labels), None)


class ManifestReader(CustomController, ABC):
    """A controller for whose custom resource users write manifests."""

    schemas: ClassVar[Mapping[str, type[Value]]]
    """The fields of ``spec`` in each API version that it reads: its own, and equivalent older ones."""
    names_pods_by_services: ClassVar[bool] = False
    """It calls every pod ``NAME-ROLE-INDEX``, and gives each a Service of that name."""
    supplied_files: ClassVar[tuple[str, ...]] = ()
    """Paths that exist only in its own pods."""
    managed_by: ClassVar[str | None] = None
    """Its name in ``runPolicy.managedBy``."""

    @abstractmethod
    def read(self, job: Manifest) -> ParsedManifest:
        """Check a manifest of this kind, whose envelope is sound.

        :raises InvalidJobError: with all that is wrong with it.
        """

    @abstractmethod
    def runs_as_written(self, spec: Any) -> bool:
        """Whether the job's manifest can be passed through, without our scripts in its pods."""

    @abstractmethod
    def update(self, context: RenderContext, all_pods: Sequence[Pods], manifest: ParsedManifest) -> Manifest:
        """The ``spec`` of a manifest that `runs_as_written`, with what the parameters change."""

    def groups_as_written(self, spec: Any) -> tuple[Group, ...]:
        """One group for each template of a manifest that `runs_as_written`."""
        groups: tuple[Group, ...] = spec.groups()
        return groups

    def known_as_written(self, spec: Any) -> dict[str, Any]:
        """What the record of such a job must say. Only the controller knows its default number of retries."""
        return {"backoff_limit": None}

    def pod_labels(self, context: RenderContext, group: Group, index: int | None) -> dict[str, str]:
        """What it would put on a pod of a manifest's group. Without an index, what all of those share."""
        return {}
