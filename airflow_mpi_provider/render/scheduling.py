"""Queues and gang scheduling."""

from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal

from airflow_mpi_provider.render.frame import KUEUE_PREFIX, Frame
from airflow_mpi_provider.render.plan import Manifest, Target
from airflow_mpi_provider.render.pods import Pods
from airflow_mpi_provider.spec.jobs import JobSpec, Scheduling
from airflow_mpi_provider.spec.resources import amount

QUEUE = f"{KUEUE_PREFIX}queue-name"


def queue_labels(spec: JobSpec) -> dict[str, str]:
    """Kueue's labels for the root object, whether they come from ``scheduling`` or from ``labels``."""
    options = spec.scheduling or Scheduling()
    queue = options.kueue or spec.labels.get(QUEUE)
    if not queue:
        return {}
    priority = options.priority_class
    return {QUEUE: queue} | ({f"{KUEUE_PREFIX}priority-class": priority} if priority else {})


def obstacle(spec: JobSpec, target: Target, version: str) -> str | None:
    options, groups = spec.scheduling or Scheduling(), spec.groups()
    if target.backend == "native":
        if queue_labels(spec) and len(groups) > 1:
            return (
                f"Kueue would admit this job's {len(groups)} Jobs one by one, and a part could hold GPUs "
                "while the rest waits. Use Kueue with MPIJob v2beta1 (mpi-operator), or a gang scheduler: "
                'scheduling={"gang": "volcano"} or "scheduler-plugins".'
            )
        pods = sum(group.replicas for group in groups)
        if (options.min_available or pods) < pods:
            return (
                f"the job needs all its {pods} pods, so it is admitted whole. Drop scheduling.min_available."
            )
    elif queue_labels(spec) and version != "v2beta1":
        return "Kueue does not manage this kind and version. Drop the queue, or use a gang scheduler."
    elif options.gang and spec.kind == "chainer":
        return 'it has no gang scheduling. Use backend="native".'
    return None


def prioritise(spec: JobSpec, all_pods: Sequence[Pods]) -> None:
    """Without Kueue, for which it names a WorkloadPriorityClass, ``priority_class`` is that of the pods."""
    if spec.scheduling and spec.scheduling.priority_class and not queue_labels(spec):
        for pods in all_pods:
            pods.spec.setdefault("priorityClassName", spec.scheduling.priority_class)


def policy(frame: Frame) -> Manifest:
    """The part of a Kubeflow ``runPolicy`` that has its controller make the PodGroup."""
    options = frame.spec.scheduling
    if not options or not options.gang:
        return {}
    fields = {
        "minAvailable": options.min_available or sum(group.replicas for group in frame.groups),
        "queue": options.volcano_queue,
        "priorityClass": None if options.kueue else options.priority_class,
    }
    return {"schedulingPolicy": {key: value for key, value in fields.items() if value}}


def pod_groups(frame: Frame, all_pods: Sequence[Pods]) -> list[Manifest]:
    """Make one gang of a native job's pods. Returns its PodGroup, if a gang is asked for."""
    options = frame.spec.scheduling
    if not options or not options.gang:
        return []
    spec: Manifest = {"minMember": sum(pods.group.replicas for pods in all_pods)}
    if requests := _requests(all_pods):
        spec["minResources"] = requests
    if options.gang == "volcano":
        for pods in all_pods:
            pods.spec.setdefault("schedulerName", "volcano")
            pods.annotations["scheduling.k8s.io/group-name"] = frame.name
        wanted = policy(frame)["schedulingPolicy"]
        fields = {"queue": wanted.get("queue"), "priorityClassName": wanted.get("priorityClass")}
        spec |= {key: value for key, value in fields.items() if value}
        return [frame.child("scheduling.volcano.sh/v1beta1", "PodGroup", "", spec=spec)]
    for pods in all_pods:
        pods.spec.setdefault("schedulerName", "scheduler-plugins-scheduler")
        pods.labels["scheduling.x-k8s.io/pod-group"] = frame.name
    return [frame.child("scheduling.x-k8s.io/v1alpha1", "PodGroup", "", spec=spec)]


def _requests(all_pods: Sequence[Pods]) -> dict[str, str]:
    totals: defaultdict[str, Decimal] = defaultdict(Decimal)
    for pods in all_pods:
        for container in pods.spec["containers"]:
            resources = container.get("resources", {})
            for name, quantity in (resources.get("limits", {}) | resources.get("requests", {})).items():
                totals[name] += pods.group.replicas * amount(str(quantity))
    return {name: f"{total.normalize():f}" for name, total in totals.items()}
