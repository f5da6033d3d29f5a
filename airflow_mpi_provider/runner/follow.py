"""Jobs that someone else started: listing them, finding one, and following it through its restarts."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, Literal

from pydantic import PositiveInt, ValidationError

from airflow_mpi_provider.exceptions import InvalidJobError, JobFailedError
from airflow_mpi_provider.job.backend_values import UnknownJob
from airflow_mpi_provider.job.spec.values import parse_literal
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.job.stored.status import JobRef, Outcome, Status
from airflow_mpi_provider.job.stored.tracking import Record
from airflow_mpi_provider.kubernetes.controllers import api_kinds
from airflow_mpi_provider.kubernetes.states.assess import assess
from airflow_mpi_provider.kubernetes.states.snapshot import JobObject
from airflow_mpi_provider.runner.backend import Cluster
from airflow_mpi_provider.runner.finalize import stop
from airflow_mpi_provider.runner.logs.agent_events import with_agent_state
from airflow_mpi_provider.runner.reporter import Reporter
from airflow_mpi_provider.runner.status_tracker import StatusTracker
from airflow_mpi_provider.runner.supervise import current_status, supervise

_POLL_SECONDS = 5.0
_READERS = 8


class Address(tracking.Stored):
    """A job as users name it: by its name, or by the task that makes it."""

    version: Literal[1] = 1
    name: str | None = None
    task: tracking.TaskKey | None = None
    iteration: PositiveInt | None = None
    """The pass, if the task is in a loop."""
    region_id: str | None = None
    """Tells that pass from one of the same number that a clear has replaced. None takes the newer job."""
    namespace: str | None = None
    kind: str | None = None

    @classmethod
    def of(cls, job: Any, kind: str | None = None, **own_task: str) -> "Address":
        """From a task's return value, ``{name, namespace}``, a name, or ``{dag_id, task_id, run_id, …}``.

        :param own_task: the DAG and run that are meant where a task is named without them.
        """
        job = parse_literal(job)
        job = {"name": job} if isinstance(job, str) else job
        if not isinstance(job, dict) or not (job.get("name") or job.get("task_id")):
            raise InvalidJobError(
                "job: give a task's return value, {name, namespace}, or {dag_id, task_id, run_id, map_index}"
                f"; not {job!r:.100}"
            )
        if job.get("backend") == "local":
            raise InvalidJobError("job: a local job ends with its task, so there is nothing to follow.")
        check_kind(job, kind)
        if "task_id" in job:
            where = {"task": own_task | job, "iteration": job.get("iteration")}
        else:
            where = {"name": job["name"]}
        try:
            return cls.model_validate(where | {"namespace": job.get("namespace"), "kind": kind})
        except ValidationError as error:
            problems = "; ".join(f"job.{each['loc'][-1]}: {each['msg']}" for each in error.errors())
            raise InvalidJobError(problems) from None

    def names_pass_of(self, task: tracking.TaskKey) -> bool:
        """Whether this instance of the named task is in the pass that is meant.

        :raises InvalidJobError: if only one of the two has a pass.
        """
        if task.loop_pass is None:
            if self.iteration is not None:
                raise InvalidJobError(f"job.iteration: task {task.task_id} is not in a loop.")
            return True
        if self.iteration is None:
            raise InvalidJobError(
                f"job: task {task.task_id} is in a loop, and each pass has a job of its own. "
                "Name a pass with job.iteration."
            )
        same_region = self.region_id in (None, task.loop_pass.region_id)
        return same_region and self.iteration == task.loop_pass.iteration


def check_kind(job: dict[str, Any], kind: str | None) -> None:
    """Refuse a task's return value that is of another kind."""
    if kind and job.get("kind", kind) not in (kind, *api_kinds(kind)):
        raise InvalidJobError(f"job: it is of kind {job['kind']}, and a {_title(kind)} is wanted.")


def _title(kind: str | None) -> str:
    return " or ".join(api_kinds(kind)) or f"{kind} job"


async def locate(backend: Cluster, address: Address) -> JobRef | None:
    """The job's newest attempt; None if its task has not made one yet.

    :raises JobFailedError: if no job has that name.
    """
    namespace = await backend.namespace(address.namespace)
    if address.task:
        found = await _find_by_task(backend, address, address.task, namespace)
    else:
        found = await _find_by_name(backend, address.name or "", namespace)
    fitting = [ref for ref in found if address.kind in (None, ref.kind)]
    if found and not fitting:
        wanted = _title(address.kind)
        raise InvalidJobError(f"Job {found[-1].name} is of kind {found[-1].kind}, and a {wanted} is wanted.")
    if not fitting and address.name:
        raise JobFailedError(
            f"There is no job {address.name} in namespace {namespace}; it may have been deleted."
        )
    return fitting[-1] if fitting else None


async def locate_and_stop(backend: Cluster, address: Address) -> None:
    with contextlib.suppress(JobFailedError):
        if ref := await locate(backend, address):
            await stop(backend, ref)


async def _find_by_task(
    backend: Cluster, address: Address, task: tracking.TaskKey, namespace: str
) -> list[JobRef]:
    found = []
    for ref, job in await backend.select(namespace, f"{tracking.TASK}={task.label}"):
        maker = job.record.task if job.record else None
        if not job.deleting and address.names_pass_of(maker or task):
            found.append(ref)
    return found


async def _find_by_name(backend: Cluster, name: str, namespace: str) -> list[JobRef]:
    found = await backend.named(name, namespace)
    if not found and tracking.NAME_PATTERN.match(name):
        # A disrupted attempt goes once its successor exists.
        series = tracking.stem(name).rpartition("-")[0]
        found = [ref for ref, _ in await backend.select(namespace) if ref.name.startswith(f"{series}-")]
    return found


async def follow(
    backend: Cluster,
    address: Address,
    reporter: Reporter,
    *,
    once: bool = False,
    found: Callable[[JobRef], None] = lambda _: None,
) -> Outcome | None:
    """Wait for the job's last outcome, restarting nothing. With ``once``, None means "not yet"."""
    awaited = disrupted = None
    has_moved = False
    while True:
        try:
            ref = await locate(backend, address)
        except JobFailedError:
            if not has_moved:
                raise
            # It is deleted before its next alternative is made.
            ref = disrupted
        if ref is None:
            assert address.task is not None
            task = address.task
            in_pass = f" in pass {address.iteration}" if address.iteration else ""
            wait = f"Waiting for task {task.task_id} of run {task.run_id} to make its job{in_pass}."
        else:
            if ref != disrupted:
                found(ref)
                status = await (current_status if once else supervise)(backend, ref, reporter)
                if not status.will_restart:
                    return status if isinstance(status, Outcome) else None
                disrupted = ref
                has_moved = status.moves_on
            wait = f"Waiting for the task of job {ref.name} to restart it."
        if wait != awaited:
            reporter.info(awaited := wait)
        if once:
            return None
        await asyncio.sleep(_POLL_SECONDS)


async def list_jobs(backend: Cluster, namespace: str | None) -> list[tuple[Status | UnknownJob, JobObject]]:
    """Our jobs, oldest first, without reading their output; with no namespace, in the whole cluster."""
    found = await backend.all_jobs(namespace)
    readers = asyncio.Semaphore(_READERS)

    async def status_of(ref: JobRef | UnknownJob, job: JobObject) -> Status | UnknownJob:
        async with readers:
            return await _status_without_output(backend, ref, job) if isinstance(ref, JobRef) else ref

    statuses = await asyncio.gather(*(status_of(ref, job) for ref, job in found))
    return [(status, job) for status, (_, job) in zip(statuses, found, strict=True)]


async def _status_without_output(backend: Cluster, ref: JobRef, job: JobObject) -> Status:
    if job.outcome:
        return Outcome.model_validate_json(job.outcome)
    snapshot = await with_agent_state(backend, await backend.read(ref))
    now = backend.now()
    verdict = assess(snapshot, now)
    tracker = StatusTracker(snapshot)
    if snapshot.agent:
        tracker.results.take_from(snapshot.agent)
    tracker.note(snapshot, verdict, now)
    return tracker.status(snapshot, verdict, now)


async def expired(backend: Cluster, namespace: str | None, keep: float | None = None) -> list[JobRef]:
    """Our jobs that ended, or ran out of time, more than ``keep`` seconds ago: by default their own."""
    found = []
    for ref, job in await backend.all_jobs(namespace):
        if isinstance(ref, UnknownJob):
            continue
        then = backend.now() - ((job.record or Record()).limits.keep if keep is None else keep)
        if job.outcome:
            outcome = Outcome.model_validate_json(job.outcome)
            ended_at: float | None = outcome.finished_at or outcome.updated_at
        else:
            ended_at = assess(await with_agent_state(backend, await backend.read(ref)), then).finished_at
        if ended_at is not None and ended_at <= then and not job.deleting:
            found.append(ref)
    return found
