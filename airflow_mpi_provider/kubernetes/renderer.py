"""The one renderer: from a spec, whether it came from parameters or a manifest, to a plan."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TypeGuard

from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.job.stored.status import BackendName
from airflow_mpi_provider.job.stored.tracking import Attempt, Elasticity, Record
from airflow_mpi_provider.kubernetes.controllers import NATIVE, candidates
from airflow_mpi_provider.kubernetes.controllers.base import (
    Controller,
    CustomController,
    ManifestReader,
    TemplateWrapper,
)
from airflow_mpi_provider.kubernetes.launch.launch import Launch, launch_plan, roles
from airflow_mpi_provider.kubernetes.manifests import (
    convert,
    elasticity,
    host_names,
    mpi_variables,
    mxnet_variables,
    pod_identity,
    pytorch_variables,
    references,
)
from airflow_mpi_provider.kubernetes.render import (
    code,
    devices,
    pod_template,
    scheduling,
    storage,
    tensorboard,
    totals,
)
from airflow_mpi_provider.kubernetes.render.blocker import blocker
from airflow_mpi_provider.kubernetes.render.context import RenderContext, without_kueue_labels
from airflow_mpi_provider.kubernetes.render.plan import Manifest, Plan
from airflow_mpi_provider.kubernetes.render.pods import Pods

_IN_PLACE_OF_THE_CONTROLLER: dict[str, Callable[[RenderContext, Sequence[Pods]], None]] = {
    "mpi": mpi_variables.set_variables,
    "pytorch": pytorch_variables.set_variables,
    "mxnet": mxnet_variables.set_variables,
}
"""For each kind that Kubeflow has a controller for, what gives native pods that controller's variables."""


@dataclass(frozen=True)
class Target:
    backend: BackendName
    namespace: str
    version: str | None = None
    """Of a custom resource, such as ``v2beta1``. None is a manifest's own, or else the best."""
    default_queue: str | None = None
    """The LocalQueue into which Kueue puts a Job that names none."""
    container_minimum: Mapping[str, str] | None = None
    """The least resources that the namespace's LimitRanges allow a container. None if it has none."""
    has_success_policy: bool = True
    """The cluster's Jobs know ``successPolicy``."""

    def controller(self, spec: JobSpec) -> Controller:
        """:raises InvalidJobError: if there is no such version."""
        known = candidates(spec)
        if self.backend == NATIVE.backend or not known:
            return NATIVE
        by_version = {each.version: each for each in known}
        own = spec.manifest.job["apiVersion"].partition("/")[2] if spec.manifest else known[0].version
        if (version := self.version or own) not in by_version:
            raise InvalidJobError(f"{known[0].kind} is rendered as {' or '.join(by_version)}.")
        return by_version[version]


def kinds_of(spec: JobSpec) -> str:
    return " or ".join(dict.fromkeys(each.kind for each in candidates(spec)))


def choose_target(spec: JobSpec, namespace: str, served: CustomController | None) -> tuple[Target, str]:
    """Where the job runs if the cluster serves this resource, and a clause that says why."""
    native = Target(NATIVE.backend, namespace)
    asked = spec.backend != "auto"
    if spec.backend == NATIVE.backend:
        return native, "as asked."
    if served is None:
        return native, f"since the cluster does not serve {kinds_of(spec) or spec.kind}."
    target = Target(served.backend, namespace, served.version)
    if not asked and (reason := unsupported_reason(spec, target)):
        return native, f"since {served.kind} cannot express this: {reason}"
    return target, "as asked." if asked else "since the cluster serves it."


def unsupported_reason(spec: JobSpec, target: Target) -> str | None:
    """Why the target cannot run this job, and what to do about it; None if it can."""
    controller = target.controller(spec)
    if spec.optional_workers and (reason := elasticity.obstacle(spec, controller, target.default_queue)):
        return reason
    if spec.manifest is None or _runs_as_written(controller, spec):
        return controller.unsupported_reason(spec)
    assert isinstance(controller, TemplateWrapper)
    spec = convert.with_parameters(spec, controller)
    reasons = (controller.unsupported_reason(spec), *convert.losses(spec, controller))
    return " ".join(filter(None, reasons)) or None


def render(spec: JobSpec, attempt: Attempt, target: Target) -> Plan:
    """A manifest for its own controller gains only what tracking needs and what parameters say.

    :raises InvalidJobError: if the target cannot express the job.
    """
    controller = target.controller(spec)
    if reason := unsupported_reason(spec, target):
        raise InvalidJobError(f"{controller.title} cannot express this job: {reason}")
    sized = elasticity.with_elastic_policy(spec, controller, target.default_queue)
    context = _context(sized.spec, attempt, target, controller)
    manifest = spec.manifest
    all_pods = _pod_templates(context, controller, as_written=_runs_as_written(controller, spec))
    shared = references.shared_objects(manifest, target.namespace, all_pods) if manifest else ()
    scheduling.set_priority(context.spec, all_pods)
    # This comes before any container is made from the main one.
    _hide_secrets(context, all_pods)
    board = tensorboard.objects(context, all_pods, controller.first_pod_labels)
    plan = launch_plan(context, all_pods, has_controller=controller.is_custom)
    known: dict[str, object] = {"roles": roles(context, plan)}
    if manifest and _runs_as_written(controller, spec):
        _keep_entrypoints(all_pods)
        fields = controller.update(context, all_pods, manifest)
        children: list[Manifest] = []
        known |= controller.known_as_written(spec) | {"warnings": tuple(spec.pipe_warnings(as_written=True))}
    else:
        assert isinstance(controller, TemplateWrapper)
        launch = Launch(context, all_pods, plan, controller.network_for(context.groups))
        fields, children = _launched(context, all_pods, controller, launch)
        known |= {"agent": launch.has_events, **asdict(launch.replacement)}
        if launch.replacement.replaces_workers:
            known["gpus"] = sum(pods.group.replicas * devices.gpus_of(pods.main) for pods in all_pods)
        if optional := context.spec.optional_workers:
            known["elasticity"] = Elasticity(
                optional_workers=optional, worker_gpus=devices.gpus_of(all_pods[-1].main)
            )

    if attempt.can_move:
        known["quota_needs"] = totals.quota_needs(all_pods, context.spec.optional_workers)
    record = _record(spec, context, controller).model_copy(update=known)
    is_pod_group = controller.queues_pods(context)
    queue_labels = scheduling.queue_labels(context.spec, target.default_queue)
    metadata = context.root_metadata(queue_labels, record)
    if is_pod_group:
        # Kueue would admit the root Job by itself, and leave its pod out of the group.
        metadata["labels"] = without_kueue_labels(metadata["labels"])
    secrets = [*storage.secrets(context), *code.secrets(context)]
    if texts := context.secrets.data():
        secrets.append(context.child("v1", "Secret", "env", immutable=True, data=texts))
    return Plan(
        {"apiVersion": controller.api_version, "kind": controller.kind, "metadata": metadata, "spec": fields},
        record,
        (*secrets, *context.network_policies(), *children, *board),
        shared,
        release=controller.root_is_lead_job and (is_pod_group or not queue_labels),
        avoids_default_queue=is_pod_group and target.default_queue is not None,
        blockers=_blockers(context, controller, metadata, all_pods[0]),
        notes=sized.notes,
    )


def _blockers(
    context: RenderContext, controller: Controller, root: Manifest, lead: Pods
) -> tuple[Manifest, ...]:
    selector = tracking.JOB if controller.labels_pods else controller.name_labels[0]
    return tuple(
        blocker(root, lead.template, node, selector, context.container_minimum)
        for node in context.attempt.avoid_nodes
    )


def _runs_as_written(controller: Controller, spec: JobSpec) -> TypeGuard[ManifestReader]:
    """If not, the controller is one that wraps our templates."""
    return isinstance(controller, ManifestReader) and controller.runs_as_written(spec)


def _context(spec: JobSpec, attempt: Attempt, target: Target, controller: Controller) -> RenderContext:
    manifest = spec.manifest
    name, root_name = controller.names(spec, attempt)
    groups = spec.groups()
    if _runs_as_written(controller, spec):
        groups = controller.groups_as_written(spec)
    elif manifest:
        assert isinstance(controller, TemplateWrapper)
        groups = convert.groups(spec, controller)
        spec = convert.with_parameters(spec, controller)
    if manifest:
        groups = tuple(references.for_this_run(group, manifest, root_name) for group in groups)
    queue = scheduling.queue_labels(spec, target.default_queue).get(scheduling.QUEUE)
    return RenderContext(
        spec,
        attempt,
        target.namespace,
        name,
        root_name,
        groups,
        queue,
        target.container_minimum,
        target.has_success_policy,
    )


def _pod_templates(context: RenderContext, controller: Controller, *, as_written: bool) -> list[Pods]:
    name = FRAMEWORKS[context.spec.kind].container
    container = pod_template.MainContainer(name, controller.accepts_any_container_name)
    all_pods = [pod_template.pod_template(context, group, container) for group in context.groups]
    for pods in all_pods:
        if manifest := context.spec.manifest:
            host_names.follow_run(pods, manifest, context.name, context.namespace)
        if not as_written:
            convert.add_defaults(context, pods)
    return all_pods


def _launched(
    context: RenderContext, all_pods: list[Pods], controller: TemplateWrapper, launch: Launch
) -> tuple[Manifest, list[Manifest]]:
    """The root object's ``spec`` for pods that run under our scripts, and the objects that go with it."""
    launch.wrap_commands(all_pods)
    _keep_entrypoints(all_pods)
    _hide_secrets(context, all_pods)
    services: list[Manifest] = []
    if context.spec.manifest:
        all_pods, services = pod_identity.as_under_own_controller(context, all_pods, controller)
    objects = launch.finish(all_pods)
    if controller is NATIVE and context.spec.kind in _IN_PLACE_OF_THE_CONTROLLER:
        _IN_PLACE_OF_THE_CONTROLLER[context.spec.kind](context, all_pods)
    launch.add_events_container(all_pods[0])
    fields, more = controller.wrap(context, all_pods)
    return fields, [*objects, *services, *more]


def _record(given: JobSpec, context: RenderContext, controller: Controller) -> Record:
    """:param given: the spec before a manifest's fields were turned into parameters."""
    known: dict[str, object] = {
        "spec_hash": given.digest(),
        "tensorboard": tensorboard.advice(context),
    }
    if controller.queues_pods(context):
        known |= {"pod_group": context.queue, "requeues": context.attempt.supervised}
    return context.spec.record(context.attempt, context.pod_counts).model_copy(update=known)


def _hide_secrets(context: RenderContext, all_pods: Sequence[Pods]) -> None:
    for pods in all_pods:
        for container in pods.all_containers:
            context.secrets.hide(container)


def _keep_entrypoints(all_pods: Sequence[Pods]) -> None:
    """A container's ``command`` replaces its image's ENTRYPOINT, while its ``args`` are given to that."""
    for pods in all_pods:
        if pods.group.pod.use_entrypoint and "command" in pods.main:
            pods.main["args"] = [*pods.main.pop("command"), *pods.main.get("args", ())]
