"""Queues and gang scheduling."""

from collections.abc import Sequence

from airflow_mpi_provider.render.context import KUEUE_PREFIX, RenderContext
from airflow_mpi_provider.render.plan import Manifest
from airflow_mpi_provider.render.pods import Pods
from airflow_mpi_provider.spec.job import JobSpec, Scheduling

QUEUE = f"{KUEUE_PREFIX}queue-name"


def queue_labels(spec: JobSpec) -> dict[str, str]:
    """Kueue's labels for the root object, whether they come from ``scheduling`` or from ``labels``."""
    options = spec.scheduling or Scheduling()
    queue = options.kueue or spec.labels.get(QUEUE)
    if not queue:
        return {}
    priority = options.priority_class
    return {QUEUE: queue} | ({f"{KUEUE_PREFIX}priority-class": priority} if priority else {})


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
