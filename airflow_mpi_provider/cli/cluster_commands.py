"""The commands that look after the jobs in a cluster."""

import json
import sys
from argparse import Namespace
from datetime import timedelta

from pydantic import TypeAdapter, ValidationError

from airflow_mpi_provider.cli import inputs
from airflow_mpi_provider.cli.pipes import while_read
from airflow_mpi_provider.cli.terminal import plain_reporter, print_status
from airflow_mpi_provider.exceptions import ClusterError, InvalidJobError, JobFailedError
from airflow_mpi_provider.job.backend_values import UnknownJob
from airflow_mpi_provider.job.spec.values import Seconds
from airflow_mpi_provider.job.stored.status import JobRef, Status
from airflow_mpi_provider.kubernetes.backend.backend import KubernetesBackend
from airflow_mpi_provider.kubernetes.states.snapshot import JobObject
from airflow_mpi_provider.runner.follow import Address, expired, list_jobs, locate
from airflow_mpi_provider.runner.reporter import Reporter
from airflow_mpi_provider.runner.supervise import current_status, supervise


async def ls(arguments: Namespace) -> int:
    async with inputs.cluster(arguments.conn_id) as backend:
        jobs, now = await list_jobs(backend, await _scope(backend, arguments)), backend.now()
    tasks = [job.record.task if job.record else None for _, job in jobs]
    if arguments.json:
        entries = [
            status.summary()
            | _size(status, job)
            | {"reason": status.reason, "task": task and task.model_dump()}
            for (status, job), task in zip(jobs, tasks, strict=True)
        ]
        print(json.dumps(entries, indent=2))
        return 0
    rows: list[tuple[str, ...]] = [
        (
            "NAMESPACE",
            "NAME",
            "KIND",
            "BACKEND",
            "STATE",
            "PODS",
            "GPUS",
            "RESTARTS",
            "AGE",
            "DAG",
            "TASK",
            "RUN",
        )
    ]
    for (status, job), task in zip(jobs, tasks, strict=True):
        summary, age = status.summary(), str(timedelta(seconds=max(0, int(now - job.created_at))))
        made_by = (task.dag_id, task.task_id, task.run_id) if task else ("-",) * 3
        keys = ("namespace", "name", "kind", "backend", "state", "pods", "gpus", "restarts")
        rows.append((*(str((summary | _size(status, job))[key]) for key in keys), age, *made_by))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        print("  ".join(cells if arguments.all_namespaces else cells[1:]).rstrip())
    return 0


def _size(status: Status | UnknownJob, job: JobObject) -> dict[str, int]:
    pods = sum(job.record.pods.values()) if job.record else 0
    return {"pods": pods, "gpus": status.gpus if isinstance(status, Status) else 0}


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
        status = await current_status(backend, await named(backend, arguments.name, arguments), Reporter())
    if arguments.json:
        details = status.model_dump(mode="json", include={"reason", "cause", "report"})
        print(json.dumps(status.summary() | details, indent=2))
    else:
        print(status.report.text() if status.report else status.headline())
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
        try:
            if not arguments.dry_run:
                await backend.delete(ref)
        except ClusterError as error:
            failures.append(f"Could not delete {ref.namespace}/{ref.name}. {error}")
        else:
            print(f"{'Would delete' if arguments.dry_run else 'Deleted'} {ref.namespace}/{ref.name}")
    if failures:
        raise ClusterError("\n".join(failures))
