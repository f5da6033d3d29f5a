"""Queues and gang scheduling."""

from collections.abc import Sequence

from airflow_mpi_provider.job.spec.job import JobSpec, Scheduling
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.kubernetes.render.context import KUEUE_PREFIX, RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods

QUEUE = f"{KUEUE_PREFIX}queue-name"


def queue_labels(spec: JobSpec, default: str | None = None) -> dict[str, str]:
    """Kueue's labels for the root object, whether they come from ``scheduling`` or from ``labels``."""
    options = spec.scheduling or Scheduling()
    queue = options.kueue or spec.labels.get(QUEUE) or default
    if not queue:
        return {}
    priority = options.priority_class if options.kueue or QUEUE in spec.labels else None
    return {QUEUE: queue} | ({f"{KUEUE_PREFIX}priority-class": priority} if priority else {})


def make_pod_group(context: RenderContext, all_pods: Sequence[Pods]) -> None:
    """Have Kueue admit the pods of several Jobs as one. Those Jobs must then name no queue themselves."""
    for pods in all_pods:
        pods.labels.update(
            queue_labels(context.spec, context.queue), **{f"{KUEUE_PREFIX}pod-group-name": context.name}
        )
        pods.annotations[f"{KUEUE_PREFIX}pod-group-total-count"] = str(context.pod_counts.total())
        # Otherwise Kueue keeps the quota and the pods of a failed group, for replacements that never come.
        pods.annotations[f"{KUEUE_PREFIX}retriable-in-group"] = "false"


def avoid_nodes(template: Manifest, nodes: Sequence[str]) -> None:
    """Keep a template's pods off these nodes, unless it names its node."""
    if not nodes or template["spec"].get("nodeName"):
        return
    affinity = template["spec"].setdefault("affinity", {}).setdefault("nodeAffinity", {})
    terms = affinity.setdefault("requiredDuringSchedulingIgnoredDuringExecution", {}).setdefault(
        "nodeSelectorTerms", []
    )
    terms += [] if terms else [{}]
    for term in terms:
        fields = ({"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes)
        term["matchFields"] = [*term.get("matchFields", ()), *fields]
    template["metadata"].setdefault("annotations", {})[tracking.AVOIDS] = ", ".join(nodes)


def set_priority(spec: JobSpec, all_pods: Sequence[Pods]) -> None:
    """Without Kueue, for which it names a WorkloadPriorityClass, ``priority_class`` is that of the pods."""
    if spec.scheduling and spec.scheduling.priority_class and not queue_labels(spec):
        for pods in all_pods:
            pods.spec.setdefault("priorityClassName", spec.scheduling.priority_class)


def gang_policy(context: RenderContext) -> Manifest:
    """What is asked of a gang scheduler, as a Kubeflow ``schedulingPolicy``; empty without a gang."""
    options = context.spec.scheduling
    if not options or not options.gang:
        return {}
    fields = {
        "minAvailable": options.min_available or context.pod_counts.total(),
        "queue": options.volcano_queue,
        "priorityClass": None if options.kueue else options.priority_class,
    }
    return {key: value for key, value in fields.items() if value}
