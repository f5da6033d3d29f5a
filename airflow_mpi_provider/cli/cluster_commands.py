"""The commands that look after the jobs in a cluster."""

import json
import sys
from argparse import Namespace
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from pydantic import TypeAdapter, ValidationError

from airflow_mpi_provider.cli import inputs
from airflow_mpi_provider.cli.pipes import while_read
from airflow_mpi_provider.cli.terminal import plain_reporter, print_status
from airflow_mpi_provider.exceptions import ClusterError, InvalidJobError, JobFailedError
from airflow_mpi_provider.job.backend_values import UnknownJob
from airflow_mpi_provider.job.spec.values import Seconds
from airflow_mpi_provider.job.stored.status import JobRef, State, Status
from airflow_mpi_provider.job.stored.tracking import TaskKey
from airflow_mpi_provider.kubernetes.backend.backend import KubernetesBackend
from airflow_mpi_provider.kubernetes.states.size import full_size
from airflow_mpi_provider.kubernetes.states.snapshot import JobObject
from airflow_mpi_provider.local.find import find_lead
from airflow_mpi_provider.runner import pause as pausing
from airflow_mpi_provider.runner.follow import Address, expired, list_jobs, locate
from airflow_mpi_provider.runner.reporter import Reporter
from airflow_mpi_provider.runner.supervise import current_status, supervise

_COLUMNS = ("NAME", "KIND", "BACKEND", "STATE", "PODS", "GPUS", "RESTARTS", "AGE", "DAG", "TASK", "RUN")


@dataclass(frozen=True)
class _ListedJob:
    """One job in the output of ``ls``."""

    status: Status | UnknownJob
    job: JobObject

    @property
    def task(self) -> TaskKey | None:
        return self.job.record.task if self.job.record else None

    @property
    def pods(self) -> int:
        record = self.job.record
        if record is None or self._is_paused:
            return 0
        if not isinstance(self.status, Status) or self.status.workers is None:
            return sum(record.pods.values())
        vacant = (full_size(self.status.job.kind, record) or 0) - self.status.workers
        return sum(record.pods.values()) - vacant

    @property
    def gpus(self) -> int:
        return self.status.gpus if isinstance(self.status, Status) and not self._is_paused else 0

    @property
    def _is_paused(self) -> bool:
        return isinstance(self.status, Status) and self.status.state is State.PAUSED

    def as_json(self) -> dict[str, Any]:
        return self.status.summary() | {
            "pods": self.pods,
            "gpus": self.gpus,
            "reason": self.status.reason,
            "task": self.task.model_dump() if self.task else None,
        }

    def cells(self, now: float) -> dict[str, object]:
        """The job's row in the table, by column."""
        summary = self.status.summary()
        task = self.task
        return {
            "NAMESPACE": summary["namespace"],
            "NAME": summary["name"],
            "KIND": summary["kind"],
            "BACKEND": summary["backend"],
            "STATE": summary["state"],
            "PODS": self.pods,
            "GPUS": self.gpus,
            "RESTARTS": summary["restarts"],
            "AGE": timedelta(seconds=max(0, int(now - self.job.created_at))),
            "DAG": task.dag_id if task else "-",
            "TASK": task.task_id if task else "-",
            "RUN": task.run_id if task else "-",
        }


async def ls(arguments: Namespace) -> int:
    async with inputs.cluster(arguments.conn_id) as backend:
        found = await list_jobs(backend, await _scope(backend, arguments))
        now = backend.now()
    jobs = [_ListedJob(status, job) for status, job in found]
    if arguments.json:
        print(json.dumps([job.as_json() for job in jobs], indent=2))
        return 0
    columns = list(_COLUMNS)
    if arguments.all_namespaces:
        columns.insert(0, "NAMESPACE")
    rows = [columns]
    for job in jobs:
        cells = job.cells(now)
        rows.append([str(cells[column]) for column in columns])
    _print_table(rows)
    return 0


def _print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        print("  ".join(cells).rstrip())


async def logs(arguments: Namespace) -> int:
    printed = False
    terminal = plain_reporter(sys.stdout)

    def output(lines: list[str]) -> None:
        nonlocal printed
        printed = True
        assert terminal.output is not None
        terminal.output(lines)

    async with inputs.cluster(arguments.conn_id) as backend:
        ref = await named(backend, arguments.name, arguments)
        reporter = Reporter(warn=terminal.warn, output=output)
        read = supervise if arguments.follow else current_status
        status = await while_read(read(backend, ref, reporter))
    if not printed:
        print_status(
            f"The cluster has no output of job {ref.name}, which is {status.state}. Try `airflow-mpi why`."
        )
    return 0


async def why(arguments: Namespace) -> int:
    async with inputs.cluster(arguments.conn_id) as backend:
        ref = await named(backend, arguments.name, arguments)
        status = await current_status(backend, ref, Reporter())
    if arguments.json:
        details = status.model_dump(mode="json", include={"reason", "cause", "report"})
        print(json.dumps(status.summary() | details, indent=2))
    else:
        print(status.report.text() if status.report else status.headline())
    return 0


async def pause(arguments: Namespace) -> int:
    if find_lead(arguments.name):
        raise InvalidJobError(f"Job {arguments.name} is a local one, which holds no pods to free.")
    async with inputs.cluster(arguments.conn_id) as backend:
        ref = await named(backend, arguments.name, arguments)
        await pausing.pause(backend, ref, print_status)
    print(f"Paused {ref.namespace}/{ref.name}")
    return 0


async def resume(arguments: Namespace) -> int:
    async with inputs.cluster(arguments.conn_id) as backend:
        ref = await named(backend, arguments.name, arguments)
        was_paused = await pausing.resume(backend, ref)
    print(f"Resumed {ref.namespace}/{ref.name}" if was_paused else f"Job {ref.name} is not paused.")
    return 0


async def delete(arguments: Namespace) -> int:
    async with inputs.cluster(arguments.conn_id) as backend:
        refs = [await named(backend, name, arguments) for name in arguments.names]
        for name, ref in zip(arguments.names, refs, strict=True):
            if not ref.ours:
                raise InvalidJobError(f"Job {name} was not made by airflow-mpi, so nothing was deleted.")
            if ref.name != name:
                raise InvalidJobError(
                    f"There is no job {name}; did you mean {ref.name}? Nothing was deleted."
                )
        await _delete(backend, refs, arguments)
    return 0


async def gc(arguments: Namespace) -> int:
    try:
        keep = TypeAdapter[float | None](Seconds).validate_python(arguments.older_than)
    except ValidationError as error:
        raise InvalidJobError(f"--older-than: {error.errors()[0]['ctx']['error']}") from None
    async with inputs.cluster(arguments.conn_id) as backend:
        refs = await expired(backend, await _scope(backend, arguments), keep)
        await _delete(backend, refs, arguments)
    if not refs:
        print_status("No job has expired.")
    return 0


async def doctor(arguments: Namespace) -> int:
    from airflow_mpi_provider.cli.doctor import doctor

    async with inputs.cluster(arguments.conn_id) as backend:
        return await while_read(
            doctor(backend, arguments.namespace, arguments.image, sys.stdout, arguments.backend)
        )


async def _scope(backend: KubernetesBackend, arguments: Namespace) -> str | None:
    return None if arguments.all_namespaces else await backend.namespace(arguments.namespace)


async def named(backend: KubernetesBackend, name: str, arguments: Namespace) -> JobRef:
    try:
        ref = await locate(backend, Address.of({"name": name, "namespace": arguments.namespace}))
    except JobFailedError as error:
        raise InvalidJobError(f"{error} `airflow-mpi ls` lists the jobs.") from None
    assert ref is not None
    return ref


async def _delete(backend: KubernetesBackend, refs: list[JobRef], arguments: Namespace) -> None:
    failures = []
    for ref in refs:
        if arguments.dry_run:
            print(f"Would delete {ref.namespace}/{ref.name}")
            continue
        try:
            await backend.delete(ref)
        except ClusterError as error:
            failures.append(f"Could not delete {ref.namespace}/{ref.name}. {error}")
        else:
            print(f"Deleted {ref.namespace}/{ref.name}")
    if failures:
        raise ClusterError("\n".join(failures))
