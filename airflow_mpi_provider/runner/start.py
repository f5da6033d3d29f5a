"""Create a job, or adopt the one that an earlier try left."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection

from airflow_mpi_provider import _python
from airflow_mpi_provider.exceptions import ClusterError, InvalidJobError, JobTimeoutError
from airflow_mpi_provider.job.backend_values import JobPlan, Log
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.spec.stored_digest import is_unchanged
from airflow_mpi_provider.job.spec.summary import describe
from airflow_mpi_provider.job.stored.status import NOT_FAULTS, Cause, JobRef, Outcome, Progress, State
from airflow_mpi_provider.job.stored.tracking import TRY_NUMBER_VARIABLE, Attempt, stem
from airflow_mpi_provider.kubernetes.states.assess import assess
from airflow_mpi_provider.kubernetes.states.snapshot import Snapshot
from airflow_mpi_provider.runner.backend import Backend
from airflow_mpi_provider.runner.finalize import finalize, stop, stop_all
from airflow_mpi_provider.runner.logs import format_1
from airflow_mpi_provider.runner.logs.agent_events import with_agent_state
from airflow_mpi_provider.runner.reporter import Reporter
from airflow_mpi_provider.runner.stored_code import with_code_link
from airflow_mpi_provider.runner.supervise import supervise

_CLEAN_UP_SECONDS = 20.0
"""How long deleting earlier attempts may keep the live one from being watched."""
_MIN_STOP_SECONDS = 60.0
"""How long an earlier attempt may take to stop, however short ``time_limits.start`` is."""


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
    if snapshot and snapshot.root and not snapshot.root.deleting and not _is_from_before(after, snapshot):
        unchanged = is_unchanged(spec, snapshot.record.spec_hash, snapshot.record.digest_rule)
        outcome = await earlier_outcome(backend, snapshot, reporter)
        if unchanged and (outcome is None or outcome.state is State.SUCCEEDED):
            if plan := await _adopt(backend, spec, attempt, snapshot, reporter):
                info(f"Job {snapshot.ref.name} is this task's from an earlier try; adopting it.")
                await _remove_superseded(backend, earlier[:-1], reporter)
                return snapshot.ref, plan
            info(f"Job {snapshot.ref.name} was left half created by another release; replacing it.")
        if not unchanged:
            info(f"The parameters have changed since job {snapshot.ref.name} was made; replacing it.")
        after = outcome

    lost_nodes = after.nodes_not_to_wait_for if after and after.will_restart else ()
    ref, plan = await _create(
        backend, spec, _successor(attempt, earlier, after), earlier, lost_nodes, reporter
    )
    if after and after.will_restart:
        await _carry_over_progress(backend, ref, after)
    await _remove_superseded(backend, earlier, reporter)
    return ref, plan


def _is_from_before(after: Outcome | None, snapshot: Snapshot) -> bool:
    """An attempt that has moved on is deleted, so the newest that is left may be an earlier try's failure."""
    found = snapshot.outcome
    has_failed = found is not None and found.state is not State.SUCCEEDED and not found.will_restart
    return has_failed and after is not None and after.moves_on


async def _create(
    backend: Backend,
    spec: JobSpec,
    attempt: Attempt,
    earlier: list[JobRef],
    lost_nodes: Collection[str],
    reporter: Reporter,
) -> tuple[JobRef, JobPlan]:
    """Plan the attempt, stop the earlier ones, and create it. An invalid job therefore stops nothing."""
    info = reporter.info
    attempt = await with_code_link(spec, attempt, reporter)
    plan = await backend.plan(spec, attempt, info)
    info(describe(spec))
    for warning in dict.fromkeys((*spec.warnings, *plan.record.warnings)):
        reporter.warn(warning)
    for earlier_ref in earlier:
        await stop(backend, earlier_ref, stop_kept_pods=True)
    async with _within_start_limit(spec):
        await backend.wait_until_stopped(attempt.job_id, spec.namespace, info, lost_nodes)
    ref = await backend.create(plan)
    if ref.is_local:
        info(f"Created job {ref.name}.")
    else:
        info(f"Created job {ref.name} in namespace {ref.namespace}.")
    if attempt.avoid_nodes:
        info(f"It is kept off {', '.join(attempt.avoid_nodes)}, where it has met a fault.")
    if plan.record.tensorboard:
        info(plan.record.tensorboard)
    return ref, plan


async def _carry_over_progress(backend: Backend, ref: JobRef, after: Outcome) -> None:
    """Let the new attempt continue the timeline and the metrics of the one that it follows."""
    progress = Progress(
        status=after,
        banked_seconds=after.run_seconds,
        banked_idle_seconds=after.idle_seconds,
        banked_paused_seconds=after.paused_seconds,
    )
    # An error here must not keep the new job from being watched.
    with contextlib.suppress(ClusterError):
        await backend.save(ref, progress)


async def stop_replaced(
    backend: Backend,
    spec: JobSpec,
    job_id: str,
    namespace: str | None,
    info: Log,
    lost_nodes: Collection[str] = (),
) -> None:
    """Stop a job whose place that of ``spec`` takes, and wait: it may still write a checkpoint."""
    await stop_all(backend, job_id, namespace, stop_kept_pods=True)
    async with _within_start_limit(spec):
        await backend.wait_until_stopped(job_id, namespace, info, lost_nodes)


async def earlier_outcome(backend: Backend, snapshot: Snapshot, reporter: Reporter) -> Outcome | None:
    """The job's recorded outcome. One that failed while nobody watched is given its outcome, and cleaned."""
    if snapshot.outcome or (snapshot.root and snapshot.root.incomplete):
        return snapshot.outcome
    verdict = assess(await with_agent_state(backend, snapshot), backend.now())
    if not verdict.state.terminal or verdict.state is State.SUCCEEDED:
        return None
    reporter.info(f"Job {snapshot.ref.name} ended while no task was watching it.")
    outcome = await supervise(backend, snapshot.ref, reporter)
    return await finalize(backend, outcome)


async def _adopt(
    backend: Backend, spec: JobSpec, attempt: Attempt, snapshot: Snapshot, reporter: Reporter
) -> JobPlan | None:
    """Return the plan of an existing attempt, and create whatever part of it is missing.

    Returns None if an earlier release has left objects missing, since ours would not work with its pods.
    """
    record = snapshot.record
    creating_try = {TRY_NUMBER_VARIABLE: record.try_number} if record.try_number else {}
    existing_attempt = attempt.model_copy(
        update={
            "number": record.attempt,
            "context": attempt.context | creating_try,
            "restarts": record.restarts,
            "uncounted_restarts": record.uncounted_restarts,
            "run_seconds": record.run_seconds,
            "gpu_seconds": record.gpu_seconds or 0,
            "avoid_nodes": record.avoid_nodes,
            "checkpoints": record.checkpoints,
        }
    )
    existing_spec = spec.model_copy(update={"backend": snapshot.ref.backend})
    silent = Reporter()
    is_incomplete = snapshot.root is not None and snapshot.root.incomplete
    if is_incomplete:
        existing_attempt = await with_code_link(spec, existing_attempt, reporter)
    plan = await backend.plan(existing_spec, existing_attempt, silent.info)
    if is_incomplete:
        if format_1.is_used_by(record):
            return plan if _have_all_pods_started(snapshot) else None
        await backend.create(plan)
    return plan


def _have_all_pods_started(snapshot: Snapshot) -> bool:
    started = [pod for pod in snapshot.pods if pod.main.started_at]
    return len(started) >= sum(snapshot.record.pods.values())


def _successor(attempt: Attempt, earlier: list[JobRef], after: Outcome | None) -> Attempt:
    """The attempt that comes after the earlier ones. A restart inherits the counts of the one it follows."""
    numbers = [_attempt_number(ref) for ref in earlier]
    if after:
        numbers.append(_attempt_number(after.job))
    attempt = attempt.model_copy(update={"number": max(numbers, default=-1) + 1})
    if after is None or not after.will_restart:
        return attempt
    is_suspension = after.cause is Cause.SUSPENSION
    has_run = any(step.state is State.RUNNING and step.restart == after.restarts for step in after.timeline)
    # Ranks that have not started do not start again.
    is_restart = has_run or after.cause not in NOT_FAULTS
    is_uncounted = is_restart and (is_suspension or not after.is_restart_counted)
    inherited = {
        "restarts": after.restarts + is_restart,
        "uncounted_restarts": after.uncounted_restarts + is_uncounted,
        "run_seconds": after.run_seconds,
        "gpu_seconds": after.gpu_seconds,
        "avoid_nodes": after.avoid_nodes,
    }
    return attempt.model_copy(update=inherited)


def _attempt_number(ref: JobRef) -> int:
    return int(stem(ref.name).rpartition("-")[2])


@contextlib.asynccontextmanager
async def _within_start_limit(spec: JobSpec) -> AsyncIterator[None]:
    seconds = spec.limits.start
    if seconds:
        seconds = max(seconds, _MIN_STOP_SECONDS)
    try:
        async with _python.timeout(seconds):
            yield
    except asyncio.TimeoutError:
        raise JobTimeoutError(
            "An earlier attempt of this job is still being deleted, so a new one could not start within "
            "time_limits.start. Look for a finalizer on it, or a node that does not answer."
        ) from None


async def _remove_superseded(backend: Backend, refs: list[JobRef], reporter: Reporter) -> None:
    """Delete earlier attempts, except those that failed, which are kept as the record of their failure."""
    try:
        async with _python.timeout(_CLEAN_UP_SECONDS):
            for ref in refs:
                outcome = (await backend.read(ref)).outcome
                if outcome is None or outcome.will_restart:
                    await backend.delete(ref)
    except (ClusterError, asyncio.TimeoutError) as error:
        reason = str(error) or "It took too long."
        reporter.warn(f"Could not delete an earlier attempt of this job. {reason}")
