"""One job as the API server shows it: read once, or kept current by the shared watches."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import replace
from functools import cache
from typing import Any

from airflow_mpi_provider.backends.kubernetes import decode, lost_pod
from airflow_mpi_provider.backends.kubernetes.resources import root_resource
from airflow_mpi_provider.kube.client import Client
from airflow_mpi_provider.kube.errors import ApiError, ignore_not_found
from airflow_mpi_provider.kube.resources import EVENTS, JOBS, PODS, Json
from airflow_mpi_provider.kube.watch import Query, Watch
from airflow_mpi_provider.lifecycle.snapshot import Event, JobObject, JobRef, Pod, Snapshot
from airflow_mpi_provider.spec import tracking

REFUSED_FOR_GOOD = 60.0
"""Seconds after which a watch that never worked is given up, if it lacks a permission or a way to log in."""
_WORTH_MENTIONING = 2.0
# A pod's conditions tell why it is not scheduled, and those events are by far the most numerous.
_WARNINGS = "type=Warning,reason!=FailedScheduling"

Watches = dict[Query[Any], Watch[Any]]


@cache
def _labelled(label: str) -> Callable[[Json], str | None]:
    return lambda raw: raw["metadata"].get("labels", {}).get(label)


def _jobs(ref: JobRef, single_job: bool) -> Query[JobObject]:
    if ref.backend == "native":
        labels = f"{tracking.JOB}={ref.name}" if single_job else tracking.JOB
        return Query(JOBS, ref.namespace, labels, "", _labelled(tracking.JOB), decode.job)
    # All jobs of the kind: changes to the others show that a controller is busy rather than absent.
    return Query(root_resource(ref), ref.namespace, "", "", lambda raw: raw["metadata"]["name"], decode.job)


def _pods(ref: JobRef, single_job: bool) -> Query[Pod]:
    label = tracking.JOB if ref.ours else ref.facts.controller_label
    labels = f"{label}={ref.name}" if single_job else label
    return Query(PODS, ref.namespace, labels, "", _labelled(label), decode.pod)


def _events(ref: JobRef) -> Query[Event]:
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
    async def pods() -> list[Pod]:
        found = await client.items(PODS, ref.namespace, **_pods(ref, single_job=True).params)
        return [pod for raw in found if (pod := decode.pod(raw))]

    async def warnings() -> list[Event]:
        if events:
            owner = tracking.stem(ref.name)
            with ignore_not_found(403):
                found = await client.items(EVENTS, ref.namespace, fieldSelector=_WARNINGS)
                return [decode.event(raw) for raw in found if decode.event_owner(raw) == owner]
        return []

    # Pods first: whatever deleted one is then already visible on the job.
    seen_pods, seen_events = await asyncio.gather(pods(), warnings())
    jobs = await read_jobs(client, ref)
    snapshot = _assemble(ref, map(decode.job, jobs), seen_pods, seen_events)
    return replace(snapshot, lost_pod=await lost_pod.find(client, snapshot, jobs))


async def read_jobs(client: Client, ref: JobRef) -> list[Json]:
    if ref.backend == "native":
        return await client.items(JOBS, ref.namespace, **_jobs(ref, single_job=True).params)
    root = await client.get(root_resource(ref), ref.namespace, ref.name)
    launcher = None
    if root and ref.ours and ref.api_version.endswith("/v2beta1"):
        # The MPIJob reports what happens to its launcher's Job only once the pod is gone.
        launcher = await client.get(JOBS, ref.namespace, f"{ref.name}-launcher")
    owned = launcher and any(o["uid"] == ref.uid for o in launcher["metadata"].get("ownerReferences", ()))
    return [raw for raw in (root, launcher if owned else None) if raw]


class Observation:
    def __init__(self, ref: JobRef, jobs: Watch[JobObject], pods: Watch[Pod], events: Watch[Event]) -> None:
        self._ref, self._jobs, self._pods, self._events = ref, jobs, pods, events

    def snapshot(self) -> Snapshot | None:
        if not (self._jobs.synced and self._pods.synced):
            return None
        name = self._ref.name
        parts = (self._jobs.of(name), self._pods.of(name), self._events.of(tracking.stem(name)))
        return _assemble(self._ref, *parts, self._jobs.status_written_at)

    def trouble(self) -> str | None:
        for watch in (self._jobs, self._pods):
            lasted = time.monotonic() - watch.failing_since
            if watch.error and lasted > _WORTH_MENTIONING:
                refused = not (isinstance(watch.error, ApiError) and watch.error.transient)
                if refused and not watch.synced and lasted > REFUSED_FOR_GOOD:
                    raise watch.error
                return str(watch.error)
        return None


@contextlib.asynccontextmanager
async def observe(
    client: Client, watches: Watches, ref: JobRef, changed: Callable[[], None], *, single_job: bool
) -> AsyncIterator[Observation]:
    """``single_job`` narrows the watches to this job, for a process that has no other."""
    keys: dict[Watch[Any], str] = {
        _shared(client, watches, _jobs(ref, single_job)): ref.name,
        _shared(client, watches, _pods(ref, single_job)): ref.name,
        _shared(client, watches, _events(ref)): tracking.stem(ref.name),
    }
    for watch, key in keys.items():
        watch.listen(key, changed)
    try:
        yield Observation(ref, *keys)
    finally:
        for watch, key in keys.items():
            if watch.leave(key, changed):
                del watches[watch.query]


def _shared(client: Client, watches: Watches, query: Query[Any]) -> Watch[Any]:
    if query not in watches:
        watches[query] = Watch(client, query)
    return watches[query]
