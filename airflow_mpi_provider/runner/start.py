"""Create a job, or adopt the one that an earlier try left."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from airflow_mpi_provider import _python
from airflow_mpi_provider.exceptions import ClusterError, InvalidJobError, JobTimeoutError
from airflow_mpi_provider.job.backend_values import JobPlan, Log
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.spec.stored_digest import is_unchanged
from airflow_mpi_provider.job.spec.summary import describe
from airflow_mpi_provider.job.stored.status import Cause, JobRef, Outcome, Progress, State
from airflow_mpi_provider.job.stored.tracking import Attempt, stem
from airflow_mpi_provider.kubernetes.states.assess import assess
from airflow_mpi_provider.kubernetes.states.snapshot import Snapshot
from airflow_mpi_provider.runner.backend import Backend
from airflow_mpi_provider.runner.finalize import finalize, stop, stop_all
from airflow_mpi_provider.runner.reporter import Reporter
from airflow_mpi_provider.runner.supervise import supervise

_CLEAN_UP_SECONDS = 20.0
"""How long deleting earlier attempts may keep the live one from being watched."""


async def start(
    backend: Backend, spec: JobSpec, attempt: Attempt, reporter: Reporter, *, after: Outcome | None = None
) -> tuple[JobRef, JobPlan]:
    """See that exactly one attempt with this job id is live or has succeeded, and return it.

    :param after: the disruption that this start follows, whose job object may be gone.
    :raises InvalidJobError: before anything is created or stopped.
    """
    info = reporter.info
    if unread := [name for name in spec.from_airflow if name not in attempt.from_airflow]:
        raise InvalidJobError(
            f"env_vars: only a task can read {unread[0]} from Airflow. Use a secret or a value here."
        )
    earlier = await backend.find(attempt.job_id, spec.namespace)
    snapshot = await backend.read(earlier[-1]) if earlier else None
    if snapshot and snapshot.root and not snapshot.root.deleting:
        unchanged = is_unchanged(spec, snapshot.record.spec_hash, snapshot.record.digest_rule)
        outcome = snapshot.outcome or (await _unrecorded_failure(backend, snapshot, reporter))
        if unchanged and (outcome is None or outcome.state is State.SUCCEEDED):
            if plan := await _adopt(backend, spec, attempt, snapshot):
                info(f"Job {snapshot.ref.name} is this task's from an earlier try; adopting it.")
                await _remove_superseded(backend, earlier[:-1], reporter)
                return snapshot.ref, plan
            info(f"Job {snapshot.ref.name} was left half created by another release; replacing it.")
        if not unchanged:
            info(f"The parameters have changed since job {snapshot.ref.name} was made; replacing it.")
        after = outcome

    names = [ref.name for ref in earlier] + ([after.job.name] if after else [])
    attempt = _successor(attempt, names, after)
    plan = await backend.plan(spec, attempt, info)
    info(describe(spec))
    for warning in spec.warnings:
        reporter.warn(warning)
    for ref in earlier:
        await stop(backend, ref, stop_kept_pods=True)
    async with _within_start_limit(spec):
        await backend.wait_until_stopped(attempt.job_id, spec.namespace, info, attempt.avoid_nodes)
    ref = await backend.create(plan)
    info(f"Created job {ref.name}" + ("." if ref.is_local else f" in namespace {ref.namespace}."))
    if attempt.avoid_nodes:
        info(f"It is kept off {', '.join(attempt.avoid_nodes)}, where it has met a fault.")
    if tensorboard := plan.record.tensorboard:
        info(tensorboard)
    if after and after.will_restart:
        # The timeline and the metrics go on. Losing them is better than losing sight of the new job.
        with contextlib.suppress(ClusterError):
            await backend.save(
                ref,
                Progress(
                    status=after, banked_seconds=after.run_seconds, banked_idle_seconds=after.idle_seconds
                ),
            )
    await _remove_superseded(backend, earlier, reporter)
    return ref, plan


async def stop_replaced(
    backend: Backend, spec: JobSpec, job_id: str, namespace: str | None, info: Log
) -> None:
    """Stop the job with another id that ``spec`` replaces, and wait: it may still write a checkpoint."""
    await stop_all(backend, job_id, namespace, stop_kept_pods=True)
    async with _within_start_limit(spec):
        await backend.wait_until_stopped(job_id, namespace, info)


async def _unrecorded_failure(backend: Backend, snapshot: Snapshot, reporter: Reporter) -> Outcome | None:
    """The outcome of a job that failed while nobody watched, with its logs read and its pods cleaned."""
    incomplete = snapshot.root and snapshot.root.incomplete
    verdict = assess(snapshot, backend.now())
    if incomplete or not verdict.state.terminal or verdict.state is State.SUCCEEDED:
        return None
    reporter.info(f"Job {snapshot.ref.name} ended while no task was watching it.")
    return await finalize(backend, await supervise(backend, snapshot.ref, reporter))


async def _adopt(backend: Backend, spec: JobSpec, attempt: Attempt, snapshot: Snapshot) -> JobPlan | None:
    """None if the job is half created, and has Jobs beside which the plan's would run the same pods."""
    record = snapshot.record
    its_own = {
        "number": record.attempt,
        "restarts": record.restarts,
        "run_seconds": record.run_seconds,
        "avoid_nodes": record.avoid_nodes,
    }
    plan = await backend.plan(
        spec.model_copy(update={"backend": snapshot.ref.backend}),
        attempt.model_copy(update=its_own),
        Reporter().info,
    )
    if snapshot.root and snapshot.root.incomplete:
        planned = {each["metadata"]["name"] for each in plan.shown()}
        existing = {job.name for job in (snapshot.root, *snapshot.children)}
        if snapshot.controller.root_is_lead_job and not existing <= planned:
            return None
        await backend.create(plan)
    return plan


def _successor(attempt: Attempt, names: list[str], after: Outcome | None) -> Attempt:
    change: dict[str, object] = {
        "number": max((int(stem(name).rpartition("-")[2]) + 1 for name in names), default=0)
    }
    if after and after.will_restart:
        counted = after.cause is not Cause.SUSPENSION
        change |= {
            "restarts": after.restarts + counted,
            "run_seconds": after.run_seconds,
            "avoid_nodes": after.avoid_nodes,
        }
    return attempt.model_copy(update=change)


@contextlib.asynccontextmanager
async def _within_start_limit(spec: JobSpec) -> AsyncIterator[None]:
    try:
        async with _python.timeout(spec.limits.start and max(spec.limits.start, 60)):
            yield
    except asyncio.TimeoutError:
        raise JobTimeoutError(
            "An earlier attempt of this job is still being deleted, so a new one could not start within "
            "time_limits.start. Look for a finalizer on it, or a node that does not answer."
        ) from None


async def _remove_superseded(backend: Backend, refs: list[JobRef], reporter: Reporter) -> None:
    """A failed attempt stays as the record of its failure; a disrupted one lives on in its successor."""
    try:
        async with _python.timeout(_CLEAN_UP_SECONDS):
            for ref in refs:
                outcome = (await backend.read(ref)).outcome
                if outcome is None or outcome.will_restart:
                    await backend.delete(ref)
    except (ClusterError, asyncio.TimeoutError) as error:
        reporter.warn(f"Could not delete an earlier attempt of this job. {str(error) or 'It took too long.'}")
