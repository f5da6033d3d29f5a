"""The one renderer: from a spec, whether it came from parameters or a manifest, to a plan."""

from collections.abc import Sequence
from dataclasses import dataclass

from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.stored.status import BackendName
from airflow_mpi_provider.job.stored.tracking import Attempt, Record, Roles
from airflow_mpi_provider.kubernetes.controllers import NATIVE, candidates
from airflow_mpi_provider.kubernetes.controllers.base import Controller, CustomController
from airflow_mpi_provider.kubernetes.manifests import convert, host_names, pod_identity, references
from airflow_mpi_provider.kubernetes.render import pod_template, scheduling, storage, tensorboard
from airflow_mpi_provider.kubernetes.render.context import RenderContext, without_kueue_labels
from airflow_mpi_provider.kubernetes.render.plan import Plan
from airflow_mpi_provider.kubernetes.render.pods import Pods


@dataclass(frozen=True)
class Target:
    backend: BackendName
    namespace: str
    version: str | None = None
    """Of a custom resource, such as ``v2beta1``. None is a manifest's own, or else the best."""
    default_queue: str | None = None
    """The LocalQueue into which Kueue puts a Job that names none."""
    has_limit_ranges: bool = False
    """Or may have, if we are not allowed to look."""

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
    native, asked = Target(NATIVE.backend, namespace), spec.backend != "auto"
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
    if spec.manifest is None or controller.runs_as_written(spec):
        return controller.unsupported_reason(spec)
    spec = convert.with_parameters(spec, controller)
    reasons = (controller.unsupported_reason(spec), *convert.losses(spec, controller))
    return " ".join(filter(None, reasons)) or None


def render(spec: JobSpec, attempt: Attempt, target: Target) -> Plan:
    """A manifest for its own controller gains only what tracking needs and what parameters say.

    :raises InvalidJobError: if the target cannot express the job.
    """
    controller, framework, manifest = target.controller(spec), FRAMEWORKS[spec.kind], spec.manifest
    if reason := unsupported_reason(spec, target):
        raise InvalidJobError(f"{controller.title} cannot express this job: {reason}")
    as_written, given, groups = controller.runs_as_written(spec), spec, spec.groups()
    name, root_name = controller.names(spec, attempt)
    if as_written:
        groups = controller.groups_as_written(spec)
    elif manifest:
        spec, groups = convert.with_parameters(spec, controller), convert.groups(spec, controller)
    if manifest:
        groups = tuple(references.for_this_run(group, manifest, root_name) for group in groups)
    queue = scheduling.queue_labels(spec, target.default_queue)
    may_request = not (queue or target.has_limit_ranges)
    context = RenderContext(
        spec, attempt, target.namespace, name, root_name, groups, queue.get(scheduling.QUEUE), may_request
    )
    network = controller.network_for(groups)

    container = pod_template.MainContainer(framework.container, controller.accepts_any_container_name)
    all_pods = [pod_template.pod_template(context, group, container) for group in groups]
    for pods in all_pods:
        if manifest:
            host_names.follow_run(pods, manifest, name, target.namespace)
        if not as_written:
            convert.add_defaults(context, pods)
    shared = references.shared_objects(manifest, target.namespace, all_pods) if manifest else ()
    scheduling.set_priority(spec, all_pods)
    _hide_secrets(context, all_pods)  # Before any container is made from the main one.
    board = tensorboard.objects(context, all_pods, controller.first_pod_labels)
    if manifest and as_written:
        assert isinstance(controller, CustomController)
        _keep_entrypoints(all_pods)
        fields, children = controller.update(context, all_pods, manifest), []
    else:
        children = framework.configure(context, all_pods, network)
        _keep_entrypoints(all_pods)
        _hide_secrets(context, all_pods)
        if manifest:
            all_pods, services = pod_identity.as_under_own_controller(context, all_pods, controller)
            children += services
        fields, more = controller.wrap(context, all_pods)
        children += more

    agent, pod_group = not as_written and framework.uses_agent(spec, network), controller.queues_pods(context)
    known: dict[str, object] = {
        "spec_hash": given.digest(),
        "tensorboard": tensorboard.advice(context),
        "agent": agent,
    }
    known |= {"replaces_workers": agent and network.heals(context)}
    known |= {"pod_group": context.queue, "requeues": attempt.supervised} if pod_group else {}
    known |= controller.known_as_written(spec) if as_written else {}
    judged = framework.for_job(Record(agent=agent))
    known["roles"] = Roles(
        lead=judged.lead,
        deciding=judged.success_roles,
        hosting=judged.host_roles,
        lead_hosts_ranks=judged.lead_hosts_ranks,
    )
    record = spec.record(attempt, context.pod_counts).model_copy(update=known)
    texts = context.secrets.data()
    hidden = [context.child("v1", "Secret", "env", immutable=True, data=texts)] if texts else []
    metadata = context.root_metadata({} if pod_group else queue, record)
    if pod_group:
        # Kueue would admit the root Job by itself, and leave its pod out of the group.
        metadata["labels"] = without_kueue_labels(metadata["labels"])
    return Plan(
        {"apiVersion": controller.api_version, "kind": controller.kind, "metadata": metadata, "spec": fields},
        record,
        (*storage.secrets(context), *hidden, *context.network_policies(), *children, *board),
        shared,
        release=controller.root_is_lead_job and (pod_group or not queue),
        avoids_default_queue=pod_group and target.default_queue is not None,
    )


def _hide_secrets(context: RenderContext, all_pods: Sequence[Pods]) -> None:
    for pods in all_pods:
        for container in pods.all_containers:
            context.secrets.hide(container)


def _keep_entrypoints(all_pods: Sequence[Pods]) -> None:
    """A container's ``command`` replaces its image's ENTRYPOINT, while its ``args`` are given to that."""
    for pods in all_pods:
        if pods.group.pod.use_entrypoint and "command" in pods.main:
            pods.main["args"] = [*pods.main.pop("command"), *pods.main.get("args", ())]
