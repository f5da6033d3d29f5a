"""After the end: record the outcome, and only then clean up. Every step may be repeated by anyone."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator

from airflow_mpi_provider.backends.base import Backend
from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.lifecycle import cleanup
from airflow_mpi_provider.lifecycle.outcome import Outcome
from airflow_mpi_provider.lifecycle.snapshot import JobRef, Snapshot
from airflow_mpi_provider.runner.supervise import recorded
from airflow_mpi_provider.spec.tracking import CleanPodPolicy

_WINDING_DOWN = 10.0
_REMOVAL = 60.0
_KEEP_FOR_RESTART = 86400.0
"""A disrupted job holds the count of restarts until its successor exists, however short ``keep`` is."""

log = logging.getLogger(__name__)


async def settle(
    backend: Backend, outcome: Outcome, *, policy: CleanPodPolicy | None = None, hurry: bool = False
) -> Outcome:
    """Return the outcome that stands, which is an earlier one if the job has one.

    :param policy: replaces the job's own. Someone else's job is changed only with this.
    :param hurry: ask for pods to be removed, but do not wait until they are.
    """
    ref = outcome.job
    if not ref.ours and policy is None:
        return outcome
    snapshot = await backend.read(ref)
    if snapshot.root is None or snapshot.root.deleting:
        return outcome
    keep = snapshot.record.limits.keep
    if outcome.will_restart:
        keep = max(keep, _KEEP_FOR_RESTART)
    if ref.ours:
        outcome = recorded(snapshot) or await backend.record(outcome, keep)
        if cleanup.must_delete(outcome, snapshot):
            await backend.delete(ref)
            await _await_removal(backend, snapshot, 0 if hurry else _REMOVAL)
            return outcome
    policy = cleanup.effective_policy(policy or snapshot.record.clean_pod_policy, outcome)
    if policy != "None":
        await _clean(backend, snapshot, policy, hurry=hurry)
    if ref.ours:
        try:
            await backend.expire(ref, keep)
        except ClusterError as error:
            log.warning("Job %s stays until `airflow-mpi gc` deletes it. %s", ref.name, error)
    return outcome


async def stop(backend: Backend, ref: JobRef, *, vacate: bool = False) -> None:
    """Delete a job that has no outcome. One that has stays as the record, and is cleaned.

    :param vacate: stop even the pods that the policy ``None`` has left running.
    """
    snapshot = await backend.read(ref)
    if outcome := recorded(snapshot):
        kept = snapshot.record.clean_pod_policy == "None"
        await settle(backend, outcome, policy="Running" if kept and vacate else None, hurry=True)
    else:
        await backend.delete(ref)


async def stop_all(backend: Backend, job_id: str, namespace: str | None, *, vacate: bool = False) -> None:
    """Stop every attempt of a job, also one whose creation was cut short."""
    for ref in reversed(await backend.find(job_id, namespace)):
        await stop(backend, ref, vacate=vacate)


async def _looks(backend: Backend, snapshot: Snapshot, seconds: float) -> AsyncIterator[Snapshot]:
    """This snapshot, then new ones until the time is up."""
    until, pause = time.monotonic() + seconds, 0.2
    yield snapshot
    while time.monotonic() < until:
        await asyncio.sleep(pause)
        pause = min(2.0, pause * 1.3)
        yield await backend.read(snapshot.ref)


async def _clean(backend: Backend, snapshot: Snapshot, policy: CleanPodPolicy, *, hurry: bool) -> None:
    # Even in a hurry: a pod's phase lags behind its exit, and it would be removed as a running one.
    async for snapshot in _looks(backend, snapshot, _WINDING_DOWN):  # noqa: B020
        if not cleanup.winding_down(snapshot):
            break
    await backend.halt(snapshot)
    async for look in _looks(backend, snapshot, 0 if hurry else _REMOVAL):
        doomed = [pod for pod in cleanup.doomed(look, policy) if not cleanup.beyond_reach(pod, backend.now())]
        # Until its controller has taken in the end, it would replace what we remove.
        if not doomed and (cleanup.at_rest(look) or not (snapshot.pods or look.pods)):
            return
        await backend.remove(look, [pod for pod in doomed if pod.deleted_at is None])


async def _await_removal(backend: Backend, snapshot: Snapshot, seconds: float) -> None:
    async for look in _looks(backend, snapshot, seconds):
        if all(cleanup.beyond_reach(pod, backend.now()) for pod in look.pods):
            return
