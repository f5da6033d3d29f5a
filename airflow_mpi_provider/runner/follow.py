"""Finding a job that someone else started, and following it through its restarts."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, Literal

from pydantic import ValidationError

from airflow_mpi_provider.backends.kubernetes.backend import KubernetesBackend
from airflow_mpi_provider.exceptions import InvalidJobError, JobFailedError
from airflow_mpi_provider.lifecycle.outcome import Status
from airflow_mpi_provider.lifecycle.snapshot import JobRef
from airflow_mpi_provider.runner.audience import Audience
from airflow_mpi_provider.runner.settle import stop
from airflow_mpi_provider.runner.supervise import supervise
from airflow_mpi_provider.spec import tracking
from airflow_mpi_provider.spec.kinds import KINDS, KindName
from airflow_mpi_provider.spec.values import spelled

_LOOK_AGAIN = 5.0


class Address(tracking.Stored):
    """A job as users name it: by its name, or by the task that makes it."""

    version: Literal[1] = 1
    name: str | None = None
    task: tracking.TaskKey | None = None
    namespace: str | None = None
    kind: KindName | None = None

    @classmethod
    def of(cls, job: Any, kind: KindName | None = None, **own_task: str) -> "Address":
        """From a task's return value, ``{name, namespace}``, a name, or ``{dag_id, task_id, run_id, …}``.

        :param own_task: the DAG and run that are meant where a task is named without them.
        """
        job = spelled(job)
        job = {"name": job} if isinstance(job, str) else job
        if not isinstance(job, dict) or not (job.get("name") or job.get("task_id")):
            raise InvalidJobError(
                "job: give a task's return value, {name, namespace}, or {dag_id, task_id, run_id, map_index}"
                f"; not {job!r:.100}"
            )
        if job.get("backend") == "local":
            raise InvalidJobError("job: a local job ends with its task, so there is nothing to follow.")
        check_kind(job, kind)
        where = {"task": own_task | job} if "task_id" in job else {"name": job["name"]}
        try:
            return cls.model_validate(where | {"namespace": job.get("namespace"), "kind": kind})
        except ValidationError as error:
            problems = "; ".join(f"job.{each['loc'][-1]}: {each['msg']}" for each in error.errors())
            raise InvalidJobError(problems) from None


def check_kind(job: dict[str, Any], kind: KindName | None) -> None:
    """Refuse a task's return value that is of another kind."""
    if kind and job.get("kind", kind) not in (kind, KINDS[kind].api_kind):
        raise InvalidJobError(f"job: it is of kind {job['kind']}, and a {KINDS[kind].api_kind} is wanted.")


async def locate(backend: KubernetesBackend, address: Address) -> JobRef | None:
    """The job's newest attempt; None if its task has not made one yet.

    :raises JobFailedError: if no job has that name.
    """
    namespace = await backend.namespace(address.namespace)
    if address.task:
        made = await backend.select(namespace, f"{tracking.TASK}={address.task.label}")
        found = [ref for ref, job in made if not job.deleting]
    else:
        found = await _called(backend, address.name or "", namespace)
    fitting = [ref for ref in found if address.kind in (None, ref.kind)]
    if found and not fitting:
        wanted = KINDS[address.kind or "mpi"].api_kind
        raise InvalidJobError(f"Job {found[-1].name} is of kind {found[-1].kind}, and a {wanted} is wanted.")
    if not fitting and address.name:
        raise JobFailedError(
            f"There is no job {address.name} in namespace {namespace}; it may have been deleted."
        )
    return fitting[-1] if fitting else None


async def locate_and_stop(backend: KubernetesBackend, address: Address) -> None:
    with contextlib.suppress(JobFailedError):
        if ref := await locate(backend, address):
            await stop(backend, ref)


async def _called(backend: KubernetesBackend, name: str, namespace: str) -> list[JobRef]:
    found = await backend.named(name, namespace)
    if not found and tracking.NAME_PATTERN.match(name):
        # A disrupted attempt goes once its successor exists.
        series = tracking.stem(name).rpartition("-")[0]
        found = [ref for ref, _ in await backend.select(namespace) if ref.name.startswith(f"{series}-")]
    return found


async def follow(
    backend: KubernetesBackend,
    address: Address,
    audience: Audience,
    *,
    once: bool = False,
    found: Callable[[JobRef], None] = lambda _: None,
) -> Status | None:
    """Wait for the job's last outcome, restarting nothing. With ``once``, None means "not yet"."""
    awaited = disrupted = None
    while True:
        ref = await locate(backend, address)
        if ref is None:
            assert address.task is not None
            wait = f"Waiting for task {address.task.task_id} of run {address.task.run_id} to make its job."
        else:
            if ref != disrupted:
                found(ref)
                status = await supervise(backend, ref, audience, once=once)
                if not status.will_restart:
                    return status if status.state.terminal else None
                disrupted = ref
            wait = f"Waiting for the task of job {ref.name} to restart it."
        if wait != awaited:
            audience.say(awaited := wait)
        if once:
            return None
        await asyncio.sleep(_LOOK_AGAIN)
