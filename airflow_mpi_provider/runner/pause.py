"""Pausing and resuming a job. The task that waits for it makes the next attempt; see `states.pause`."""

import asyncio

from airflow_mpi_provider.exceptions import ClusterError, InvalidJobError
from airflow_mpi_provider.job.backend_values import Log
from airflow_mpi_provider.job.stored.status import Cause, JobRef, Pause, State, stored_agent_state
from airflow_mpi_provider.kubernetes.states.assess import assess
from airflow_mpi_provider.kubernetes.states.pause import stopping_pods
from airflow_mpi_provider.kubernetes.states.snapshot import Snapshot
from airflow_mpi_provider.runner.backend import Cluster
from airflow_mpi_provider.runner.finalize import finalize, remove_paused_pods
from airflow_mpi_provider.runner.logs.agent_events import with_agent_state
from airflow_mpi_provider.runner.reporter import Reporter
from airflow_mpi_provider.runner.status_tracker import StatusTracker
from airflow_mpi_provider.runner.supervise import supervise

_POLL_SECONDS = 0.5
_CONTROLLER_SECONDS = 60.0
"""How long a controller or a queue gets to begin stopping the job's pods."""


async def pause(backend: Cluster, ref: JobRef, info: Log) -> None:
    """Return once the job's pods have stopped. This can be repeated.

    :raises InvalidJobError: if the job cannot be paused, or has ended.
    """
    snapshot = await with_agent_state(backend, await backend.read(ref))
    _check_can_pause(snapshot, backend.now())
    if snapshot.pause is None:
        await backend.set_pause(snapshot, _pause_of(snapshot, backend.now()))
    elif snapshot.pause.resumed_at is not None:
        await backend.set_pause(snapshot, snapshot.pause.model_copy(update={"resumed_at": None}))
    await backend.take_back(snapshot)
    info(f"Job {ref.name}: waiting for its pods to stop.")
    await _wait_for_pods(backend, snapshot)
    await backend.unblock_nodes(ref)


async def resume(backend: Cluster, ref: JobRef) -> bool:
    """Returns False if the job is not paused."""
    snapshot = await backend.read(ref)
    if snapshot.outcome and not snapshot.outcome.will_restart:
        raise InvalidJobError(f"Job {ref.name} has ended, so it cannot be resumed. Clear its task instead.")
    if snapshot.pause is None or snapshot.pause.resumed_at is not None:
        return False
    await backend.set_pause(snapshot, snapshot.pause.model_copy(update={"resumed_at": backend.now()}))
    return True


def _check_can_pause(snapshot: Snapshot, now: float) -> None:
    name = snapshot.ref.name
    if not snapshot.ref.ours:
        raise InvalidJobError(f"Job {name} was not made by airflow-mpi, so it was left alone.")
    if snapshot.record.unattended:
        raise InvalidJobError(
            f"Job {name} cannot be paused: it was submitted without waiting, so nothing would start it again."
        )
    state = snapshot.outcome.state if snapshot.outcome else assess(snapshot, now).state
    if state is State.DISRUPTED or (snapshot.root and snapshot.root.incomplete):
        raise InvalidJobError(
            f"Job {name} is between two attempts. Try again once `airflow-mpi ls` shows one."
        )
    if state.terminal or (snapshot.agent and snapshot.agent.verdict and snapshot.pause is None):
        raise InvalidJobError(f"Job {name} has ended, so there is nothing to pause.")


def _pause_of(snapshot: Snapshot, now: float) -> Pause:
    verdict = assess(snapshot, now)
    status = StatusTracker(snapshot).status(snapshot, verdict, now)
    agent = stored_agent_state(snapshot.agent)
    return Pause(at=now, running_since=verdict.started_at, gpus=status.gpus, agent=agent)


async def _wait_for_pods(backend: Cluster, snapshot: Snapshot) -> None:
    ref = snapshot.ref
    began_at = backend.now()
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        now = backend.now()
        snapshot = (await backend.read(ref)).with_deleted_from(snapshot, now)
        verdict = assess(snapshot, now)
        if verdict.state is State.SUCCEEDED:
            # The proof goes with the pods, and the job's task may not be watching.
            await finalize(backend, await supervise(backend, ref, Reporter()), no_wait=True)
            raise InvalidJobError(f"Job {ref.name} has succeeded meanwhile, so there is nothing to pause.")
        cause = snapshot.outcome.cause if snapshot.outcome else verdict.cause
        if cause not in (None, Cause.PAUSE):
            raise InvalidJobError(
                f"Job {ref.name} has ended meanwhile. If `airflow-mpi ls` shows a new attempt, pause that."
            )
        stopping = stopping_pods(snapshot, now)
        if not stopping:
            return
        await remove_paused_pods(backend, snapshot)
        if now > began_at + _CONTROLLER_SECONDS and not all(pod.deleted_at for pod in stopping):
            raise ClusterError(
                f"Job {ref.name} is marked as paused, but its controller or queue has not stopped its pods."
            )
