"""Kubernetes' own Job controller: one Job for each group of pods, behind a headless Service."""

from collections.abc import Iterator, Sequence
from typing import Any

from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.job.spec.groups import Group, by_key
from airflow_mpi_provider.job.spec.job import JobSpec, MpirunSpec, Scheduling
from airflow_mpi_provider.job.spec.parsed_manifest import ParsedManifest
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.kubernetes.controllers import job_policies
from airflow_mpi_provider.kubernetes.controllers.base import TemplateWrapper
from airflow_mpi_provider.kubernetes.render import dns, scheduling, totals
from airflow_mpi_provider.kubernetes.render.context import KUEUE_PREFIX, RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods
from airflow_mpi_provider.kubernetes.transports.base import Network
from airflow_mpi_provider.kubernetes.transports.ssh import OpenSsh

_KUEUE_POD_SETS = 8
_POLICY = "manifest.spec.runPolicy"


class Native(TemplateWrapper):
    backend = "native"
    api_version = "batch/v1"
    kind = "Job"
    plural = "jobs"
    title = "The native back end"
    root_is_lead_job = True
    lead_job_suffix = ""
    index_label = "batch.kubernetes.io/job-completion-index"
    job_label = "batch.kubernetes.io/job-name"
    network = Network(
        OpenSsh(mounts_home=True),
        lists_pods=True,
        lead_host="{lead}.{domain}",
        index_label=index_label,
        replaces_workers=True,
    )

    def wrap(self, context: RenderContext, all_pods: Sequence[Pods]) -> tuple[Manifest, list[Manifest]]:
        lead, *others = all_pods
        retries = context.spec.backoff_limit
        for pods in all_pods:
            pods.spec["subdomain"] = _subdomain(context, pods)
            # For programs that call a pod by the bare name it gives for itself, as Hydra's proxies do.
            searches = pods.spec.setdefault("dnsConfig", {}).setdefault("searches", [])
            searches.append(f"{context.domain}.cluster.local")
        if not lead.is_renumbered:
            lead.spec.setdefault("hostname", context.root_name)
        gang = _pod_groups(context, all_pods)
        if self.queues_pods(context):
            for pods in all_pods:
                pods.labels.update(_kueue_labels(context.spec))
            scheduling.make_pod_group(context, all_pods)
        # A Job's clock would run while its pods wait in the queue.
        deadline = {} if self.queues_pods(context) else context.deadline
        root = {
            "suspend": True,
            **deadline,
            **job_policies.of_lead(lead, retries),
            "template": lead.template,
        }
        service = dns.headless_service({tracking.JOB: context.root_name}, dns.service_ports())
        services = [context.child("v1", "Service", "", spec=service)]
        if lead.is_renumbered:
            # Workers find each of the job's leads by this name.
            service = dns.headless_service({self.job_label: context.root_name}, dns.service_ports())
            services.append(context.child("v1", "Service", lead.group.role, spec=service))
        jobs = (_job(context, pods, deadline) for pods in others)
        return root, [*services, *gang, *jobs]

    def queues_pods(self, context: RenderContext) -> bool:
        return bool(context.queue) and len(context.groups) > 1

    def unsupported_reason(self, spec: JobSpec) -> str | None:
        groups = spec.groups()
        shapes = {repr((group.role, group.resources, group.pod)) for group in groups}
        if scheduling.queue_labels(spec) and len(shapes) > _KUEUE_POD_SETS:
            return (
                f"Kueue admits at most {_KUEUE_POD_SETS} sorts of pod together. Use fewer sets or overrides."
            )
        pods = sum(group.replicas for group in groups)
        if ((spec.scheduling or Scheduling()).min_available or pods) < pods:
            return (
                f"the job needs all its {pods} pods, so it is admitted whole. Drop scheduling.min_available."
            )
        return None

    def names(self, spec: JobSpec, attempt: tracking.Attempt) -> tuple[str, str]:
        # A Job's pods are named after it, and a pod's name should tell its role.
        name = attempt.name(spec.name)
        lead = FRAMEWORKS[spec.kind].lead
        if spec.manifest and all(each.name != lead for each in spec.manifest.replica_sets):
            lead = "worker-0"
        return name, f"{name}-{lead}"

    def first_pod_labels(self, context: RenderContext, group: Group) -> dict[str, str]:
        return self.labels_of_pod(context, group, group.first_index)

    def labels_of_pod(self, context: RenderContext, group: Group, index: int) -> dict[str, str]:
        """The labels that select the group's pod with this index in its role."""
        if group == context.groups[0]:
            return {self.job_label: context.root_name}
        if group.separate_jobs:
            return {self.job_label: context.host_name(group, index)}
        position = index - group.first_index
        return {self.job_label: f"{context.name}-{group.name}", self.index_label: str(position)}

    def ttl_patch(self, seconds: int) -> Manifest:
        return {"spec": {"ttlSecondsAfterFinished": seconds}}

    def scheduling_of(self, manifest: ParsedManifest) -> dict[str, Any]:
        if not (policy := manifest.run_policy.get("schedulingPolicy")):
            return {}
        annotations = manifest.job["metadata"].get("annotations", {})
        queue = policy.get("queue", annotations.get("scheduling.volcano.sh/queue-name"))
        named = " ".join(str(each.template["spec"].get("schedulerName")) for each in manifest.replica_sets)
        gangs = (gang for gang in ("volcano", "scheduler-plugins") if gang in named)
        return {
            "gang": next(gangs, "volcano" if queue else None),
            "volcano_queue": queue,
            "priority_class": policy.get("priorityClass"),
            "min_available": policy.get("minAvailable"),
        }

    def lost_from_manifest(self, spec: JobSpec, manifest: ParsedManifest) -> Iterator[str]:
        policy = manifest.run_policy
        gang = (spec.scheduling or Scheduling()).gang
        if policy.get("suspend") and not scheduling.queue_labels(spec):
            yield f"{_POLICY}.suspend waits for someone to resume the Kubeflow object. Remove it."
        wanted = policy.get("schedulingPolicy", {})
        if wanted and not gang:
            yield (
                f"{_POLICY}.schedulingPolicy does not say which gang scheduler the cluster has. "
                'Give scheduling={"gang": "volcano"} or "scheduler-plugins".'
            )
        unknown = {"volcano": "scheduleTimeoutSeconds", "scheduler-plugins": "queue"}.get(gang or "")
        if unknown in wanted:
            yield f"{_POLICY}.schedulingPolicy.{unknown} means nothing to {gang}. Remove it."


def _kueue_labels(spec: JobSpec) -> dict[str, str]:
    """Those that the user has put on the job, such as its priority class."""
    written = spec.manifest.job["metadata"].get("labels", {}) if spec.manifest else {}
    labels = by_key(written, spec.labels)
    return {name: text for name, text in labels.items() if name.startswith(KUEUE_PREFIX)}


def _subdomain(context: RenderContext, pods: Pods) -> str:
    """The job's Service, unless a manifest puts its pods under a Service of its own."""
    manifest = context.spec.manifest
    own: str | None = pods.spec.get("subdomain")
    # mpirun finds its workers by their names under ours.
    runs_mpirun = isinstance(context.spec, MpirunSpec)
    return own if own and manifest and own != manifest.name and not runs_mpirun else context.name


def _job(context: RenderContext, pods: Pods, deadline: dict[str, int]) -> Manifest:
    """An Indexed Job for the group, or a plain one for a pod that has a Job to itself."""
    group = pods.group
    spec = {**job_policies.of_group(context, pods), "template": pods.template}
    # Idle workers are meant to outlive the job under the policy None.
    if not (context.spec.clean_pod_policy == "None" and pods.only_hosts):
        # These Jobs start before the lead's, and must not be stopped before it.
        spec |= {key: seconds + 60 for key, seconds in deadline.items()}
    if group.separate_jobs:
        return context.child(
            "batch/v1", "Job", f"{context.replica_type(group)}-{group.first_index}", spec=spec
        )
    indexed = {"completionMode": "Indexed", "completions": group.replicas, "parallelism": group.replicas}
    job = context.child("batch/v1", "Job", group.name, spec=indexed | spec)
    if pods.is_renumbered:
        job["metadata"]["annotations"] = {tracking.WORKERS: str(group.replicas)}
    return job


def _pod_groups(context: RenderContext, all_pods: Sequence[Pods]) -> list[Manifest]:
    """Make one gang of the pods. Returns its PodGroup, if a gang is asked for."""
    options = context.spec.scheduling
    manifest = context.spec.manifest
    if not options or not options.gang:
        return []
    spec: Manifest = {"minMember": context.pod_counts.total()}
    if requests := totals.requests(all_pods):
        spec["minResources"] = {name: f"{total.normalize():f}" for name, total in requests.items()}
    written = manifest.run_policy.get("schedulingPolicy", {}) if manifest else {}
    spec |= {key: written[key] for key in ("minResources", "scheduleTimeoutSeconds") if key in written}
    if options.gang == "volcano":
        for pods in all_pods:
            pods.spec.setdefault("schedulerName", "volcano")
            pods.annotations["scheduling.k8s.io/group-name"] = context.name
        wanted = scheduling.gang_policy(context)
        fields = {"queue": wanted.get("queue"), "priorityClassName": wanted.get("priorityClass")}
        spec |= {key: value for key, value in fields.items() if value}
        return [context.child("scheduling.volcano.sh/v1beta1", "PodGroup", "", spec=spec)]
    for pods in all_pods:
        pods.spec.setdefault("schedulerName", "scheduler-plugins-scheduler")
        pods.labels["scheduling.x-k8s.io/pod-group"] = context.name
    return [context.child("scheduling.x-k8s.io/v1alpha1", "PodGroup", "", spec=spec)]
