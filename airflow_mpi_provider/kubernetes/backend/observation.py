"""One job as the API server shows it: read once, or kept current by the shared watches."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import replace
from functools import cache
from operator import attrgetter
from typing import Any

from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.job.stored.status import JobRef
from airflow_mpi_provider.kubernetes.backend import decode
from airflow_mpi_provider.kubernetes.backend.select_controller import root_resource
from airflow_mpi_provider.kubernetes.client.client import Client
from airflow_mpi_provider.kubernetes.client.errors import ApiError, ignore_not_found
from airflow_mpi_provider.kubernetes.client.resources import EVENTS, JOBS, PODS, Json
from airflow_mpi_provider.kubernetes.client.watch import Query, Watch
from airflow_mpi_provider.kubernetes.controllers import controller_of
from airflow_mpi_provider.kubernetes.states.lost_pod import FailedOwner, failed_owner, lost_pod
from airflow_mpi_provider.kubernetes.states.snapshot import Event, JobObject, Pod, Snapshot

GIVE_UP_SECONDS = 60.0
"""Seconds after which a watch that never worked is given up, if it lacks a permission or a way to log in."""
_REPORT_AFTER_SECONDS = 2.0
"""Seconds for which a watch must have been failing before that is reported."""
# A pod's conditions tell why it is not scheduled, and those events are by far the most numerous.
_WARNINGS = "type=Warning,reason!=FailedScheduling"

Watches = dict[Query[Any], Watch[Any]]


@cache
def _labelled(label: str) -> Callable[[Json], str | None]:
    return lambda raw: raw["metadata"].get("labels", {}).get(label)


def job_query(ref: JobRef, single_job: bool) -> Query[JobObject]:
    controller = controller_of(ref)
    positions = attrgetter("positions")
    if controller.root_is_lead_job:
        labels = f"{tracking.JOB}={ref.name}" if single_job else tracking.JOB
        return Query(JOBS, ref.namespace, labels, "", _labelled(tracking.JOB), decode.job, positions)
    # All jobs of the kind are watched. Changes to the others show that a controller is busy and not absent.
    resource = root_resource(controller)
    return Query(resource, ref.namespace, "", "", lambda raw: raw["metadata"]["name"], decode.job, positions)


def _pod_query(ref: JobRef, single_job: bool) -> Query[Pod]:
    controller = controller_of(ref)
    label = tracking.JOB if ref.ours and controller.labels_pods else controller.name_labels[0]
    labels = f"{label}={ref.name}" if single_job else label
    return Query(PODS, ref.namespace, labels, "", _labelled(label), decode.pod)


def _event_query(ref: JobRef) -> Query[Event]:
    return Query(EVENTS, ref.namespace, "", _WARNINGS, decode.event_owner, decode.event)


def _assemble(
    ref: JobRef, jobs: Iterable[JobObject], pods: Iterable[Pod], events: Iterable[Event], seen_at: float = 0
) -> Snapshot:
    jobs = tuple(jobs)
    root = next((job for job in jobs if job.uid == ref.uid), None)
    # A deleted job's objects linger, and a new one may have taken its name.
    since = root.created_at if root else 0
    children = tuple(job for job in jobs if job.name != ref.name and job.created_at >= since)
    replaced = root is None and any(job.name == ref.name for job in jobs)
    own = () if replaced else tuple(pod for pod in pods if pod.created_at >= since)
    return Snapshot(ref, root, children, own, tuple(events), seen_at)


async def read(client: Client, ref: JobRef, *, events: bool) -> Snapshot:
    # The pods are read before the jobs, so that whatever has deleted a pod already shows on its job.
    if events:
        pods, warnings = await asyncio.gather(_read_pods(client, ref), _read_warnings(client, ref))
    else:
        pods = await _read_pods(client, ref)
        warnings = []
    jobs = await read_jobs(client, ref)
    snapshot = _assemble(ref, map(decode.job, jobs), pods, warnings)
    if owner := failed_owner(snapshot):
        container = _main_container_name(snapshot, owner, jobs)
        with ignore_not_found(403):
            history = await _pod_events(client, ref, owner, container)
            return replace(snapshot, lost_pod=lost_pod(snapshot, owner, history))
    return snapshot


async def _read_pods(client: Client, ref: JobRef) -> list[Pod]:
    found = await client.items(PODS, ref.namespace, **_pod_query(ref, single_job=True).params)
    return [pod for pod in map(decode.pod, found) if pod]


async def _read_warnings(client: Client, ref: JobRef) -> list[Event]:
    """There are none if we may not read events."""
    owner = tracking.stem(ref.name)
    with ignore_not_found(403):
        found = await client.items(EVENTS, ref.namespace, fieldSelector=_WARNINGS)
        return [decode.event(raw) for raw in found if decode.event_owner(raw) == owner]
    return []


def _main_container_name(snapshot: Snapshot, owner: FailedOwner, jobs: list[Json]) -> str:
    """The pod is gone, so the name comes from its owner's template."""
    raw = next(raw for raw in jobs if raw["metadata"]["uid"] == owner.job.uid)
    template = snapshot.controller.pod_template(raw, owner.role) if owner.role else raw["spec"]["template"]
    return str(decode.main_container(template)["name"])


async def _pod_events(client: Client, ref: JobRef, owner: FailedOwner, container: str) -> list[Event]:
    """Starts are read last, so that no pod is seen to be made without being seen to have started."""
    made = "reason=Scheduled" if owner.role else f"reason=SuccessfulCreate,involvedObject.uid={owner.job.uid}"
    main = f"involvedObject.fieldPath=spec.containers{{{container}}}"
    return [
        decode.event(raw)
        for selector in (made, f"reason=Killing,{main}", f"reason=Started,{main}")
        for raw in await client.items(EVENTS, ref.namespace, fieldSelector=selector)
    ]


async def read_jobs(client: Client, ref: JobRef) -> list[Json]:
    controller = controller_of(ref)
    if controller.root_is_lead_job:
        return await client.items(JOBS, ref.namespace, **job_query(ref, single_job=True).params)
    root = await client.get(root_resource(controller), ref.namespace, ref.name)
    if root is None:
        return []
    if ref.ours and controller.lead_job_suffix:
        launcher = await client.get(JOBS, ref.namespace, ref.name + controller.lead_job_suffix)
        if launcher and decode.is_owned_by(launcher, ref.uid):
            return [root, launcher]
    return [root]


class Observation:
    def __init__(self, ref: JobRef, jobs: Watch[JobObject], pods: Watch[Pod], events: Watch[Event]) -> None:
        self._ref = ref
        self._jobs = jobs
        self._pods = pods
        self._events = events

    def snapshot(self) -> Snapshot | None:
        if not (self._jobs.synced and self._pods.synced):
            return None
        name = self._ref.name
        jobs = self._jobs.of(name)
        pods = self._pods.of(name)
        events = self._events.of(tracking.stem(name))
        return _assemble(self._ref, jobs, pods, events, self._jobs.status_written_at)

    def connection_error(self) -> str | None:
        for watch in (self._jobs, self._pods):
            lasted = time.monotonic() - watch.failing_since
            if watch.error and lasted > _REPORT_AFTER_SECONDS:
                refused = not (isinstance(watch.error, ApiError) and watch.error.transient)
                if refused and not watch.synced and lasted > GIVE_UP_SECONDS:
                    raise watch.error
                return str(watch.error)
        return None


@contextlib.asynccontextmanager
async def observe(
    client: Client, watches: Watches, ref: JobRef, changed: Callable[[], None], *, single_job: bool
) -> AsyncIterator[Observation]:
    """``single_job`` narrows the watches to this job, for a process that has no other."""
    jobs = _shared(client, watches, job_query(ref, single_job))
    pods = _shared(client, watches, _pod_query(ref, single_job))
    events = _shared(client, watches, _event_query(ref))
    keys = {jobs: ref.name, pods: ref.name, events: tracking.stem(ref.name)}
    for watch, key in keys.items():
        watch.listen(key, changed)
    try:
        yield Observation(ref, jobs, pods, events)
    finally:
        for watch, key in keys.items():
            watch_has_ended = watch.leave(key, changed)
            if watch_has_ended:
                del watches[watch.query]


def _shared(client: Client, watches: Watches, query: Query[Any]) -> Watch[Any]:
    if query not in watches:
        watches[query] = Watch(client, query)
    return watches[query]
