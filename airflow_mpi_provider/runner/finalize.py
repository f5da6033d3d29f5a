"""After the end: record the outcome, and only then clean up. Every step may be repeated by anyone."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Collection

from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.job.stored.status import JobRef, Outcome
from airflow_mpi_provider.job.stored.tracking import CleanPodPolicy
from airflow_mpi_provider.kubernetes.states import cleanup
from airflow_mpi_provider.kubernetes.states.snapshot import Snapshot
from airflow_mpi_provider.runner.backend import Backend

_FINISHING_SECONDS = 10.0
"""How long to wait for a job's objects to finish by themselves before the job is halted."""
_DELETION_SECONDS = 60.0
"""How long to wait for deleted pods to go."""
_KEEP_FOR_RESTART = 86400.0
"""A disrupted job holds the count of restarts until its successor exists, however short ``keep`` is."""

log = logging.getLogger(__name__)


async def finalize(
    backend: Backend,
    outcome: Outcome,
    *,
    policy: CleanPodPolicy | None = None,
    no_wait: bool = False,
    keep_record: bool = False,
) -> Outcome:
    """Return the outcome that stands, which is an earlier one if the job has one.

    :param policy: replaces the job's own policy. Someone else's job is changed only if this is given.
    :param no_wait: ask for pods to be removed, but do not wait until they are.
    :param keep_record: the outcome is stored nowhere else yet. So a job that must never start is only held
        back, where that is possible, and a later call deletes it.
    """
    ref = outcome.job
    if not ref.ours and policy is None:
        return outcome
    snapshot = await backend.read(ref)
    if snapshot.root is None or snapshot.root.deleting:
        return outcome
    deletion_seconds = 0 if no_wait else _DELETION_SECONDS
    keep = _keep(snapshot, outcome)
    is_held_back = False
    if ref.ours:
        outcome = await record(backend, snapshot, outcome)
        if cleanup.must_delete(outcome, snapshot):
            is_held_back = keep_record and await _hold_back(backend, snapshot)
            if not is_held_back:
                await backend.delete(ref)
                await _wait_until_deleted(backend, snapshot, deletion_seconds)
                return outcome
        if outcome.avoid_nodes or outcome.restarts:
            await backend.unblock_nodes(ref)
    policy = cleanup.effective_policy(policy or snapshot.record.clean_pod_policy, outcome)
    if policy != "None" and not is_held_back:
        await _clean(backend, snapshot, policy, outcome.nodes_not_to_wait_for, deletion_seconds)
    if ref.ours:
        try:
            await backend.expire(ref, keep)
        except ClusterError as error:
            log.warning("Job %s has no time to live, and stays until it is deleted. %s", ref.name, error)
    return outcome


async def _hold_back(backend: Backend, snapshot: Snapshot) -> bool:
    try:
        return await backend.take_back(snapshot)
    except ClusterError:
        # The role may lack the rights to a queue's Workloads, which only a pause requires.
        return False


async def record(backend: Backend, snapshot: Snapshot, outcome: Outcome) -> Outcome:
    """Store the outcome on the job, and return the one that stands."""
    return snapshot.outcome or await backend.record(outcome, _keep(snapshot, outcome))


def _keep(snapshot: Snapshot, outcome: Outcome) -> float:
    keep = snapshot.record.limits.keep
    return max(keep, _KEEP_FOR_RESTART) if outcome.will_restart else keep


async def stop(backend: Backend, ref: JobRef, *, stop_kept_pods: bool = False) -> None:
    """Delete a job that has no outcome. A job with an outcome is kept as its record, and is cleaned.

    :param stop_kept_pods: stop even the pods that the policy ``None`` has left running.
    """
    snapshot = await backend.read(ref)
    if snapshot.outcome is None:
        await backend.delete(ref)
        return
    policy: CleanPodPolicy | None = None
    if stop_kept_pods and snapshot.record.clean_pod_policy == "None":
        policy = "Running"
    await finalize(backend, snapshot.outcome, policy=policy, no_wait=True)


async def has_stopped(backend: Backend, ref: JobRef) -> bool:
    """Whether no pod of this attempt runs, and none will."""
    snapshot = await backend.read(ref)
    return cleanup.creates_no_pods(snapshot) and all(pod.finished for pod in snapshot.pods)


async def remove_paused_pods(backend: Backend, snapshot: Snapshot) -> None:
    """Delete the pods that the controller of a paused job has left, once it would make no others."""
    if not cleanup.creates_no_pods(snapshot):
        return
    running = [pod for pod in snapshot.pods if not (pod.finished or pod.gone or pod.deleted_at)]
    await backend.remove(snapshot, running)
    if stuck := cleanup.on_dead_nodes(snapshot, backend.now()):
        await backend.free_quota(snapshot, stuck)


async def stop_all(
    backend: Backend, job_id: str, namespace: str | None, *, stop_kept_pods: bool = False
) -> None:
    """Stop every attempt of a job, also one whose creation was cut short."""
    for ref in reversed(await backend.find(job_id, namespace)):
        await stop(backend, ref, stop_kept_pods=stop_kept_pods)


async def _snapshots(backend: Backend, snapshot: Snapshot, seconds: float) -> AsyncIterator[Snapshot]:
    """This snapshot, then new ones until the time is up."""
    until = time.monotonic() + seconds
    pause = 0.2
    yield snapshot
    while time.monotonic() < until:
        await asyncio.sleep(pause)
        pause = min(2.0, pause * 1.3)
        yield await backend.read(snapshot.ref)


async def _clean(
    backend: Backend, snapshot: Snapshot, policy: CleanPodPolicy, lost_nodes: Collection[str], seconds: float
) -> None:
    """Halt the job, remove the pods that the policy does not keep, and wait that long for them to go."""
    # This wait is never skipped. A pod's phase lags behind its exit, so it would be removed as running.
    snapshot = await _wait_while_finishing(backend, snapshot)
    await backend.halt(snapshot)
    quota_is_freed = False
    async for current in _snapshots(backend, snapshot, seconds):
        if not quota_is_freed and (stuck := cleanup.on_dead_nodes(current, backend.now(), lost_nodes)):
            await backend.free_quota(current, stuck)
            quota_is_freed = True
        pods = [
            pod
            for pod in cleanup.pods_to_delete(current, policy)
            if not cleanup.stuck_terminating(pod, backend.now(), lost_nodes)
        ]
        never_had_pods = not snapshot.pods and not current.pods
        # Until its controller has noticed the end, it would replace the pods that we remove.
        if not pods and (cleanup.creates_no_pods(current) or never_had_pods):
            return
        await backend.remove(current, [pod for pod in pods if pod.deleted_at is None])


async def _wait_while_finishing(backend: Backend, snapshot: Snapshot) -> Snapshot:
    """Return the last snapshot that was read."""
    latest = snapshot
    async for latest in _snapshots(backend, snapshot, _FINISHING_SECONDS):
        if not cleanup.is_finishing(latest):
            break
    return latest


async def _wait_until_deleted(backend: Backend, snapshot: Snapshot, seconds: float) -> None:
    async for current in _snapshots(backend, snapshot, seconds):
        if all(cleanup.stuck_terminating(pod, backend.now()) for pod in current.pods):
            return
