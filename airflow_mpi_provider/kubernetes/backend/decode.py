"""From the API's objects to the few facts that a snapshot keeps."""

import contextlib
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from airflow_mpi_provider._python import parse_time
from airflow_mpi_provider.agent import channel
from airflow_mpi_provider.agent import events as agent_events
from airflow_mpi_provider.agent.output import patterns
from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.job.backend_values import UnknownJob
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.job.stored.status import JobRef, Outcome, Pause, Progress
from airflow_mpi_provider.kubernetes.backend.select_controller import root_resource
from airflow_mpi_provider.kubernetes.client.resources import Json
from airflow_mpi_provider.kubernetes.controllers import CONTROLLERS, api_kinds, custom_controllers
from airflow_mpi_provider.kubernetes.controllers.base import Controller, CustomController
from airflow_mpi_provider.kubernetes.render.context import KUEUE_PREFIX
from airflow_mpi_provider.kubernetes.render.devices import gpus_of
from airflow_mpi_provider.kubernetes.render.scheduling import QUEUE
from airflow_mpi_provider.kubernetes.states.snapshot import (
    Condition,
    Container,
    Event,
    JobObject,
    Pod,
    exceeds_own_limit,
)

_REFUSALS = (
    "OutOf",
    "UnexpectedAdmissionError",
    "TopologyAffinityError",
    "SMTAlignmentError",
    "NodeAffinity",
)
"""How the reasons start with which a kubelet refuses a pod."""
_TERMINATIONS = ("Evicted", "Preempting", "Terminated", "Shutdown", "Node")
"""How the reasons start with which a kubelet ends a pod that is not at fault. It does not always set a
DisruptionTarget condition as well."""
_START_ERRORS = ("StartError", "ContainerCannotRun", "RunContainerError", "CreateContainerError")
_LOST_DEVICE = re.compile(
    rf"{patterns.HARDWARE}|nvml error|device error: |unresolvable CDI devices"
    r"|/dev/(?:nvidia|kfd|dri/|accel|neuron)[\w/-]*\W{1,5}no such (?:file|device)",
    re.IGNORECASE,
)
_VOLCANO_EVICTION = "Evict"
"""The reason with which Volcano makes a pod unready before it deletes it."""
_MAX_MESSAGE = 1000

Entry = tuple[JobRef | UnknownJob, JobObject]


@lru_cache(maxsize=256)
def _moment(timestamp: str) -> float:
    return parse_time(timestamp).timestamp()


def _time(timestamp: str | None) -> float | None:
    if not timestamp:
        return None
    # A container that never started is stamped with the epoch.
    return _moment(timestamp) or None


def _conditions(status: Json, default_time: float) -> tuple[Condition, ...]:
    return tuple(
        Condition(
            condition["type"],
            condition["status"] == "True",
            _time(condition.get("lastTransitionTime")) or default_time,
            condition.get("reason", ""),
            condition.get("message", "")[:_MAX_MESSAGE],
        )
        for condition in status.get("conditions") or ()
    )


def job_ref(raw: Json, controller: Controller) -> JobRef:
    metadata = raw["metadata"]
    if isinstance(controller, CustomController):
        kind = controller.framework
    else:
        kind = metadata["labels"][tracking.KIND]
    return JobRef(
        name=metadata["name"],
        namespace=metadata["namespace"],
        uid=metadata["uid"],
        kind=kind,
        backend=controller.backend,
        api_version=controller.api_version,
        ours=is_root(raw),
    )


def is_root(raw: Json) -> bool:
    """Whether this is the root object of a job of ours, and not a copy of one under another name."""
    metadata = raw["metadata"]
    named = metadata.get("labels", {}).get(tracking.JOB) == metadata["name"]
    return named and tracking.RECORD in metadata.get("annotations", {})


def is_owned_by(raw: Json, uid: str) -> bool:
    return any(owner["uid"] == uid for owner in raw["metadata"].get("ownerReferences", ()))


def job(raw: Json) -> JobObject:
    metadata = raw["metadata"]
    spec = raw.get("spec") or {}
    status = raw.get("status") or {}
    pod_spec = spec.get("template", {}).get("spec", {})
    run_policy = spec.get("runPolicy") or {}
    annotations = metadata.get("annotations", {}) if is_root(raw) else {}
    created_at = _moment(metadata["creationTimestamp"])
    record = annotations.get(tracking.RECORD)
    pause = annotations.get(tracking.PAUSE)
    workers = metadata.get("annotations", {}).get(tracking.WORKERS, "")
    conditions = _conditions(status, created_at)
    started_at = None if conditions else _time(status.get("startTime"))
    if started_at:
        # A ChainerJob has no condition until it ends.
        conditions = (Condition("Created", True, started_at),)
    return JobObject(
        name=metadata["name"],
        uid=metadata["uid"],
        created_at=created_at,
        record=tracking.Record.model_validate_json(record) if record is not None else None,
        conditions=conditions,
        suspended=bool(spec.get("suspend") or run_policy.get("suspend")),
        incomplete=tracking.INCOMPLETE in annotations,
        deleting="deletionTimestamp" in metadata,
        queue=metadata.get("labels", {}).get(QUEUE, ""),
        restarts_containers=pod_spec.get("restartPolicy") == "OnFailure",
        pause=Pause.model_validate_json(pause) if pause else None,
        progress=annotations.get(tracking.PROGRESS),
        positions=annotations.get(tracking.POSITIONS),
        outcome=annotations.get(tracking.OUTCOME),
        hostname=pod_spec.get("hostname", ""),
        failed_indexes=_indexes(status.get("failedIndexes") or ""),
        parallelism=spec.get("parallelism", 1),
        completions=spec.get("completions", 1),
        workers=int(workers) if workers.isdecimal() else None,
    )


def _indexes(text: str) -> tuple[int, ...]:
    """
    >>> _indexes("1,3-5")
    (1, 3, 4, 5)
    """
    indexes: list[int] = []
    for span in filter(None, text.split(",")):
        first, _, last = span.partition("-")
        indexes.extend(range(int(first), int(last or first) + 1))
    return tuple(indexes)


def entry(raw: Json, controller: Controller) -> Entry:
    """A root object as a list shows it. One of a later release, or a damaged one, is `unknown`."""
    with contextlib.suppress(ValueError, KeyError, TypeError, OverflowError):
        ref = job_ref(raw, controller)
        root = job(raw)
        # These are read only to find out whether they can be.
        if root.outcome:
            Outcome.model_validate_json(root.outcome).summary()
        elif root.progress:
            Progress.model_validate_json(root.progress).status.summary()
        if not ref.ours or raw["metadata"]["labels"].get(tracking.KIND, ref.kind) in FRAMEWORKS:
            return ref, root
    return unknown(raw, controller)


def unknown(raw: Json, controller: Controller) -> Entry:
    metadata = raw["metadata"]
    name = metadata["name"]
    kind = metadata.get("labels", {}).get(tracking.KIND, "")
    resource = str(root_resource(controller))
    root = JobObject(name, metadata["uid"], _moment(metadata["creationTimestamp"]))
    return UnknownJob(name, metadata["namespace"], kind, controller.backend, resource), root


def main_container(raw: Json) -> Json:
    """The main container of a pod or a pod template: the annotated one, a framework's, or the first."""
    containers: dict[str, Json] = {container["name"]: container for container in raw["spec"]["containers"]}
    named = raw["metadata"].get("annotations", {}).get(tracking.MAIN_CONTAINER)
    usual = (framework.container for framework in FRAMEWORKS.values())
    return next(containers[name] for name in (named, *usual, *containers) if name in containers)


def pod(raw: Json) -> Pod | None:
    """None for a pod that only accompanies a job, such as TensorBoard's."""
    metadata = raw["metadata"]
    labels = metadata.get("labels", {})
    role = _role(labels)
    if not role:
        return None
    annotations = metadata.get("annotations", {})
    spec = raw["spec"]
    status = raw.get("status") or {}
    created_at = _moment(metadata["creationTimestamp"])
    container_statuses = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    states = {each["name"]: each for each in container_statuses}
    main = main_container(raw)
    limits = main.get("resources", {}).get("limits", {})
    conditions = {condition.type: condition for condition in _conditions(status, created_at)}
    scheduled = conditions.get("PodScheduled")
    grace = metadata.get("deletionGracePeriodSeconds", spec.get("terminationGracePeriodSeconds", 0))
    # The deletion timestamp is the end of the grace period.
    grace_ends_at = _time(metadata.get("deletionTimestamp"))
    deleted_at = grace_ends_at - grace if grace_ends_at else None
    # An init container with a restart policy runs beside the main one.
    init_containers = (each for each in spec.get("initContainers", ()) if "restartPolicy" not in each)
    sidecars = [each for each in spec["containers"] if each is not main]
    disruption = _disruption(status, conditions, created_at)
    claims = (volume.get("persistentVolumeClaim") for volume in spec.get("volumes", ()))

    def state(container: Json) -> Container:
        name = container["name"]
        return _container(name, states.get(name, {}))

    return Pod(
        name=metadata["name"],
        uid=metadata["uid"],
        role=role,
        created_at=created_at,
        main=state(main),
        index=_index(labels),
        hostname=spec.get("hostname") or metadata["name"],
        node=spec.get("nodeName", ""),
        phase=status.get("phase", "Pending"),
        reason=status.get("reason", ""),
        message=status.get("message", "")[:_MAX_MESSAGE],
        init=tuple(map(state, init_containers)),
        sidecars=tuple(state(each) for each in sidecars if each["name"] != channel.CONTAINER),
        events=next((state(each) for each in sidecars if each["name"] == channel.CONTAINER), None),
        owner=labels.get("batch.kubernetes.io/job-name", ""),
        gated=any(gate["name"].startswith(KUEUE_PREFIX) for gate in spec.get("schedulingGates", ())),
        queued=f"{KUEUE_PREFIX}managed" in labels,
        unscheduled=scheduled if scheduled and not scheduled.holds else None,
        disruption=disruption,
        node_lost_at=_node_lost_at(conditions),
        unreported_since=_unreported_since(status, scheduled),
        node_fault="" if disruption else _node_fault(status, states.values()),
        deleted_at=deleted_at,
        grace_seconds=grace,
        restartable=spec.get("restartPolicy") != "Never",
        wrapped=tracking.WRAPPED in annotations,
        in_gang="scheduling.k8s.io/group-name" in annotations or "scheduling.x-k8s.io/pod-group" in labels,
        gpus=gpus_of(main),
        memory_limit=limits.get("memory", ""),
        claims=tuple(claim["claimName"] for claim in claims if claim),
    )


def _role(labels: dict[str, str]) -> str | None:
    """A pod's role, from our label or else from a controller's."""
    if role := labels.get(tracking.ROLE):
        return role
    for controller in custom_controllers():
        if its_role := controller.role_of(labels):
            return its_role
    return None


def _index(labels: dict[str, str]) -> int:
    for controller in CONTROLLERS:
        if controller.index_label in labels:
            index = labels[controller.index_label]
            return int(index) if index.isdigit() else 0
    return 0


def _container(name: str, status: Json) -> Container:
    # The state is an object with a single key, which names it.
    state: Any
    states = status.get("state") or {"waiting": {}}
    state, details = next(iter(states.items()))
    earlier = status.get("lastState", {}).get("terminated", {})
    message, tally = agent_events.split_tally(details.get("message", ""))
    return Container(
        tally=tally,
        name=name,
        state=state,
        reason=details.get("reason", ""),
        message=message[:_MAX_MESSAGE],
        exit_code=details.get("exitCode"),
        started_at=_time(details.get("startedAt") or earlier.get("startedAt")),
        finished_at=_time(details.get("finishedAt")),
        restarts=status.get("restartCount", 0),
    )


def _disruption(status: Json, conditions: dict[str, Condition], created_at: float) -> Condition | None:
    reason = status.get("reason", "")
    message = status.get("message", "")
    if exceeds_own_limit(reason, message):
        return None
    # Kueue has a condition of its own.
    for marked in map(conditions.get, ("TerminationTarget", "DisruptionTarget")):
        if marked and marked.holds:
            return marked
    ready = conditions.get("Ready")
    if ready and not ready.holds and ready.reason == _VOLCANO_EVICTION:
        return Condition("DisruptionTarget", True, ready.at, ready.reason, ready.message)
    if status.get("phase") == "Failed" and reason.startswith(_TERMINATIONS) and not _is_refused(status):
        at = max((condition.at for condition in conditions.values()), default=created_at)
        return Condition("DisruptionTarget", True, at, reason, message[:_MAX_MESSAGE])
    return None


def _is_refused(status: Json) -> bool:
    if status.get("phase") != "Failed":
        return False
    reason: str = status.get("reason", "")
    message: str = status.get("message", "")
    return reason.startswith(_REFUSALS) or message.startswith("Pod was rejected")


def _node_fault(status: Json, containers: Iterable[Json]) -> str:
    if _is_refused(status):
        return f"{status.get('reason', '')}: {status.get('message', '')[:_MAX_MESSAGE]}"
    for container in containers:
        current = container.get("state") or {}
        # A container that the kubelet keeps trying to start has the error in its last state.
        earlier = container.get("lastState", {}) if "waiting" in current else {}
        for details in (*current.values(), *earlier.values()):
            message = details.get("message", "")[:_MAX_MESSAGE]
            if details.get("reason") in _START_ERRORS and _LOST_DEVICE.search(message):
                return f"{details['reason']}: {message}"
    return ""


def _node_lost_at(conditions: dict[str, Condition]) -> float | None:
    """When a node stops answering, its pods are marked unready while their containers still look ready."""
    ready = conditions.get("Ready")
    containers = conditions.get("ContainersReady")
    if ready is None or ready.holds:
        return None
    if containers is None or not containers.holds:
        return None
    # A readiness gate and Volcano also make a pod unready while its containers are ready.
    if "Gates" in ready.reason or ready.reason == _VOLCANO_EVICTION:
        return None
    return ready.at


def _unreported_since(status: Json, scheduled: Condition | None) -> float | None:
    """When the pod was scheduled, if its status holds nothing that a kubelet writes."""
    if scheduled is None or not scheduled.holds:
        return None
    if status.get("phase", "Pending") != "Pending" or "startTime" in status or "containerStatuses" in status:
        return None
    return scheduled.at


def event(raw: Json) -> Event:
    subject = raw["involvedObject"]
    timestamp = raw.get("lastTimestamp") or raw.get("eventTime") or raw["metadata"]["creationTimestamp"]
    return Event(
        kind=subject.get("kind", ""),
        name=subject.get("name", ""),
        reason=raw.get("reason", ""),
        message=raw.get("message", "")[:_MAX_MESSAGE],
        at=_moment(timestamp),
    )


def event_owner(raw: Json) -> str | None:
    """The name of the job that an event is about, if it may be about one."""
    subject = raw["involvedObject"]
    name: str = subject.get("name", "")
    if ours := tracking.NAME_PATTERN.match(name):
        # Kueue names the Workload of a whole object KIND-NAME-HASH, and that of a pod group as the group.
        has_kind_in_name = subject.get("kind") == "Workload" and ours.group() != name
        return ours.group().partition("-")[2] if has_kind_in_name else ours.group()
    return name if subject.get("kind") in api_kinds() else None
