"""Queues and gang scheduling."""

from collections.abc import Sequence

from airflow_mpi_provider.job.spec.job import JobSpec, Scheduling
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
    labels = {QUEUE: queue}
    task_names_queue = options.kueue or QUEUE in spec.labels
    if task_names_queue and options.priority_class:
        labels[f"{KUEUE_PREFIX}priority-class"] = options.priority_class
    return labels


def make_pod_group(context: RenderContext, all_pods: Sequence[Pods]) -> None:
    """Have Kueue admit the pods of several Jobs as one. Those Jobs must then name no queue themselves."""
    for pods in all_pods:
        pods.labels.update(queue_labels(context.spec, context.queue))
        pods.labels[f"{KUEUE_PREFIX}pod-group-name"] = context.name
        pods.annotations[f"{KUEUE_PREFIX}pod-group-total-count"] = str(context.pod_counts.total())
        # Otherwise Kueue keeps the quota and the pods of a failed group, for replacements that never come.
        pods.annotations[f"{KUEUE_PREFIX}retriable-in-group"] = "false"


def set_priority(spec: JobSpec, all_pods: Sequence[Pods]) -> None:
    """Give ``priority_class`` to the pods. With Kueue it names a WorkloadPriorityClass, so they get none."""
    if spec.scheduling and spec.scheduling.priority_class and not queue_labels(spec):
        for pods in all_pods:
            pods.spec.setdefault("priorityClassName", spec.scheduling.priority_class)


def gang_policy(context: RenderContext) -> Manifest:
    """What is asked of a gang scheduler, as a Kubeflow ``schedulingPolicy``; empty without a gang."""
    options = context.spec.scheduling
    if not options or not options.gang:
        return {}
    policy: Manifest = {"minAvailable": options.min_available or context.pod_counts.total()}
    if options.volcano_queue:
        policy["queue"] = options.volcano_queue
    if options.priority_class and not options.kueue:
        policy["priorityClass"] = options.priority_class
    return policy
