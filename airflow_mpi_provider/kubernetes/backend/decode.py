"""From the API's objects to the few facts that a snapshot keeps."""

import contextlib
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from airflow_mpi_provider._python import parse_time
from airflow_mpi_provider.agent import patterns
from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.job.backend_values import UnknownJob
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.job.stored.status import JobRef, Outcome, Progress
from airflow_mpi_provider.kubernetes.backend.select_controller import root_resource
from airflow_mpi_provider.kubernetes.client.resources import Json
from airflow_mpi_provider.kubernetes.controllers import CONTROLLERS, api_kinds, custom_controllers
from airflow_mpi_provider.kubernetes.controllers.base import Controller, CustomController
from airflow_mpi_provider.kubernetes.render.context import KUEUE_PREFIX
from airflow_mpi_provider.kubernetes.render.scheduling import QUEUE
from airflow_mpi_provider.kubernetes.states.snapshot import (
    Condition,
    Container,
    Event,
    JobObject,
    Pod,
    exceeds_own_limit,
)

# The reasons with which a kubelet refuses a pod, and with which it ends one that is not at fault. It may set
# no DisruptionTarget condition.
_REFUSALS = (
    "OutOf",
    "UnexpectedAdmissionError",
    "TopologyAffinityError",
    "SMTAlignmentError",
    "NodeAffinity",
)
_TERMINATIONS = ("Evicted", "Preempting", "Terminated", "Shutdown", "Node")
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
    # A container that never started is stamped with the epoch.
    return (_moment(timestamp) or None) if timestamp else None


def _conditions(raw: Json, default_time: float) -> tuple[Condition, ...]:
    return tuple(
        Condition(
            condition["type"],
            condition["status"] == "True",
            _time(condition.get("lastTransitionTime")) or default_time,
            condition.get("reason", ""),
            condition.get("message", "")[:_MAX_MESSAGE],
        )
        for condition in (raw.get("status") or {}).get("conditions") or ()
    )


def job_ref(raw: Json, controller: Controller) -> JobRef:
    metadata = raw["metadata"]
    return JobRef(
        name=metadata["name"],
        namespace=metadata["namespace"],
        uid=metadata["uid"],
        kind=controller.framework
        if isinstance(controller, CustomController)
        else metadata["labels"][tracking.KIND],
        backend=controller.backend,
        api_version=controller.api_version,
        ours=is_root(raw),
    )


def is_root(raw: Json) -> bool:
    """Whether this is the root object of a job of ours, and not a copy of one under another name."""
    metadata = raw["metadata"]
    named = metadata.get("labels", {}).get(tracking.JOB) == metadata["name"]
    return named and tracking.RECORD in metadata.get("annotations", {})


def job(raw: Json) -> JobObject:
    metadata, spec = raw["metadata"], raw.get("spec") or {}
    annotations = metadata.get("annotations", {}) if is_root(raw) else {}
    created_at = _moment(metadata["creationTimestamp"])
    record = annotations.get(tracking.RECORD)
    conditions = _conditions(raw, created_at)
    if not conditions and (started_at := _time((raw.get("status") or {}).get("startTime"))):
        # A ChainerJob has no condition until it ends.
        conditions = (Condition("Created", True, started_at),)
    return JobObject(
        name=metadata["name"],
        uid=metadata["uid"],
        created_at=created_at,
        record=tracking.Record.model_validate_json(record) if record is not None else None,
        conditions=conditions,
        suspended=bool(spec.get("suspend") or (spec.get("runPolicy") or {}).get("suspend")),
        incomplete=tracking.INCOMPLETE in annotations,
        deleting="deletionTimestamp" in metadata,
        queue=metadata.get("labels", {}).get(QUEUE, ""),
        restarts_containers=spec.get("template", {}).get("spec", {}).get("restartPolicy") == "OnFailure",
        progress=annotations.get(tracking.PROGRESS),
        positions=annotations.get(tracking.POSITIONS),
        outcome=annotations.get(tracking.OUTCOME),
        hostname=spec.get("template", {}).get("spec", {}).get("hostname", ""),
        failed_indexes=_indexes((raw.get("status") or {}).get("failedIndexes") or ""),
    )


def _indexes(text: str) -> tuple[int, ...]:
    """
    >>> _indexes("1,3-5")
    (1, 3, 4, 5)
    """
    spans = [span.split("-") for span in text.split(",") if span]
    return tuple(index for ends in spans for index in range(int(ends[0]), int(ends[-1]) + 1))


def entry(raw: Json, controller: Controller) -> Entry:
    """A root object as a list shows it. One of a later release, or a damaged one, is `unknown`."""
    with contextlib.suppress(ValueError, KeyError, TypeError, OverflowError):
        ref, root = job_ref(raw, controller), job(raw)
        if root.outcome:
            Outcome.model_validate_json(root.outcome).summary()
        elif root.progress:
            Progress.model_validate_json(root.progress).status.summary()
        if not ref.ours or raw["metadata"]["labels"].get(tracking.KIND, ref.kind) in FRAMEWORKS:
            return ref, root
    return unknown(raw, controller)


def unknown(raw: Json, controller: Controller) -> Entry:
    metadata, resource = raw["metadata"], str(root_resource(controller))
    name, kind = metadata["name"], metadata.get("labels", {}).get(tracking.KIND, "")
    root = JobObject(name, metadata["uid"], _moment(metadata["creationTimestamp"]))
    return UnknownJob(name, metadata["namespace"], kind, controller.backend, resource), root


def main_container(raw: Json) -> Json:
    """Of a pod, or of a template for one."""
    containers: dict[str, Json] = {container["name"]: container for container in raw["spec"]["containers"]}
    named = raw["metadata"].get("annotations", {}).get(tracking.MAIN_CONTAINER)
    usual = (framework.container for framework in FRAMEWORKS.values())
    return next(containers[name] for name in (named, *usual, *containers) if name in containers)


def pod(raw: Json) -> Pod | None:
    """None for a pod that only accompanies a job, such as TensorBoard's."""
    metadata, spec, status = raw["metadata"], raw["spec"], raw.get("status", {})
    labels, annotations = metadata.get("labels", {}), metadata.get("annotations", {})
    role = labels.get(tracking.ROLE) or next(
        filter(None, (each.role_of(labels) for each in custom_controllers())), None
    )
    if not role:
        return None
    created_at = _moment(metadata["creationTimestamp"])
    states = {
        s["name"]: s for key in ("initContainerStatuses", "containerStatuses") for s in status.get(key, ())
    }
    main = main_container(raw)
    limits = main.get("resources", {}).get("limits", {})
    conditions = {condition.type: condition for condition in _conditions(raw, created_at)}
    scheduled = conditions.get("PodScheduled")
    index = next((labels[each.index_label] for each in CONTROLLERS if each.index_label in labels), "")
    grace = metadata.get("deletionGracePeriodSeconds", 0)
    deadline = _time(metadata.get("deletionTimestamp"))

    disruption = _disruption(status, conditions, created_at)
    claims = (volume.get("persistentVolumeClaim") for volume in spec.get("volumes", ()))

    def state(name: str) -> Container:
        return _container(name, states.get(name, {}))

    return Pod(
        name=metadata["name"],
        uid=metadata["uid"],
        role=role,
        created_at=created_at,
        main=state(main["name"]),
        index=int(index) if index.isdigit() else 0,
        hostname=spec.get("hostname") or metadata["name"],
        node=spec.get("nodeName", ""),
        phase=status.get("phase", "Pending"),
        reason=status.get("reason", ""),
        message=status.get("message", "")[:_MAX_MESSAGE],
        init=tuple(state(c["name"]) for c in spec.get("initContainers", ()) if "restartPolicy" not in c),
        sidecars=tuple(state(c["name"]) for c in spec["containers"] if c is not main),
        owner=labels.get("batch.kubernetes.io/job-name", ""),
        avoids=annotations.get(tracking.AVOIDS, ""),
        gated=any(gate["name"].startswith(KUEUE_PREFIX) for gate in spec.get("schedulingGates", ())),
        queued=f"{KUEUE_PREFIX}managed" in labels,
        unscheduled=scheduled if scheduled and not scheduled.holds else None,
        disruption=disruption,
        node_lost_at=_node_lost_at(conditions),
        unreported_since=_unreported_since(status, scheduled),
        node_fault="" if disruption else _node_fault(status, states.values()),
        deleted_at=deadline and deadline - grace,
        grace_seconds=grace,
        restartable=spec.get("restartPolicy") != "Never",
        wrapped=tracking.WRAPPED in annotations,
        in_gang="scheduling.k8s.io/group-name" in annotations or "scheduling.x-k8s.io/pod-group" in labels,
        gpus=sum(int(count) for name, count in limits.items() if name.endswith("/gpu") and count.isdigit()),
        memory_limit=limits.get("memory", ""),
        claims=tuple(claim["claimName"] for claim in claims if claim),
    )


def _container(name: str, status: Json) -> Container:
    state: Any
    state, details = next(iter((status.get("state") or {"waiting": {}}).items()))
    earlier = status.get("lastState", {}).get("terminated", {})
    message, counted, restarts = details.get("message", "").partition("\nrestarts ")
    return Container(
        job_restarts=int(restarts) if counted and restarts.isdecimal() and len(restarts) < 10 else 0,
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
    reason, message = status.get("reason", ""), status.get("message", "")
    if exceeds_own_limit(reason, message):
        return None
    # Kueue has a condition of its own.
    for marked in map(conditions.get, ("TerminationTarget", "DisruptionTarget")):
        if marked and marked.holds:
            return marked
    if (ready := conditions.get("Ready")) and not ready.holds and ready.reason == _VOLCANO_EVICTION:
        return Condition("DisruptionTarget", True, ready.at, ready.reason, ready.message)
    if status.get("phase") == "Failed" and reason.startswith(_TERMINATIONS) and not _is_refused(status):
        at = max((condition.at for condition in conditions.values()), default=created_at)
        return Condition("DisruptionTarget", True, at, reason, message[:_MAX_MESSAGE])
    return None


def _is_refused(status: Json) -> bool:
    return status.get("phase") == "Failed" and (
        status.get("reason", "").startswith(_REFUSALS)
        or status.get("message", "").startswith("Pod was rejected")
    )


def _node_fault(status: Json, containers: Iterable[Json]) -> str:
    if _is_refused(status):
        return f"{status.get('reason', '')}: {status.get('message', '')[:_MAX_MESSAGE]}"
    for container in containers:
        now = container.get("state") or {}
        # A container that the kubelet keeps trying to start has the error in its last state.
        earlier = container.get("lastState", {}) if "waiting" in now else {}
        for details in (*now.values(), *earlier.values()):
            message = details.get("message", "")[:_MAX_MESSAGE]
            if details.get("reason") in _START_ERRORS and _LOST_DEVICE.search(message):
                return f"{details['reason']}: {message}"
    return ""


def _node_lost_at(conditions: dict[str, Condition]) -> float | None:
    """When a node stops answering, its pods are marked unready while their containers still look ready."""
    ready = conditions.get("Ready")
    containers = conditions.get("ContainersReady")
    if not (ready and containers and containers.holds) or ready.holds:
        return None
    return None if "Gates" in ready.reason or ready.reason == _VOLCANO_EVICTION else ready.at


def _unreported_since(status: Json, scheduled: Condition | None) -> float | None:
    reported = status.get("phase", "Pending") != "Pending" or {"startTime", "containerStatuses"} & set(status)
    return scheduled.at if scheduled and scheduled.holds and not reported else None


def event(raw: Json) -> Event:
    subject = raw["involvedObject"]
    stamps = (raw.get("lastTimestamp"), raw.get("eventTime"), raw["metadata"]["creationTimestamp"])
    return Event(
        kind=subject.get("kind", ""),
        name=subject.get("name", ""),
        reason=raw.get("reason", ""),
        message=raw.get("message", "")[:_MAX_MESSAGE],
        at=_moment(next(filter(None, stamps))),
    )


def event_owner(raw: Json) -> str | None:
    """The name of the job that an event is about, if it may be about one."""
    subject = raw["involvedObject"]
    name: str = subject.get("name", "")
    if ours := tracking.NAME_PATTERN.match(name):
        return ours.group()
    return name if subject.get("kind") in api_kinds() else None
