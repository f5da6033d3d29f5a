"""``airflow-mpi run``."""

import asyncio
import contextlib
import json
import signal
import sys
from argparse import Namespace
from dataclasses import replace

from airflow_mpi_provider import _python
from airflow_mpi_provider.cli import inputs
from airflow_mpi_provider.cli.main import INTERRUPTED
from airflow_mpi_provider.cli.pipes import print_if_read, while_read
from airflow_mpi_provider.cli.terminal import live_reporter, print_status
from airflow_mpi_provider.exceptions import TrainingJobError
from airflow_mpi_provider.job.spec.job import JobSpec, TaskOptions
from airflow_mpi_provider.job.stored.status import Status
from airflow_mpi_provider.job.stored.tracking import Attempt, new_job_id
from airflow_mpi_provider.runner import run as runner
from airflow_mpi_provider.runner.backend import Backend
from airflow_mpi_provider.runner.finalize import stop_all

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_STOP_TIMEOUT_SECONDS = 20.0


async def run(arguments: Namespace) -> int:
    spec, options = inputs.job(arguments)
    attempt = Attempt(job_id=new_job_id(), supervised=options.wait, local_volumes=inputs.local_volumes(spec))
    async with _backend(spec, arguments.conn_id or options.kubernetes_conn_id) as backend:
        job = asyncio.create_task(
            while_read(_run_job(backend, spec, options, attempt, keep_stdout=arguments.json))
        )
        _cancel_on_signals(job)
        try:
            status = await job
        except (asyncio.CancelledError, BrokenPipeError) as interruption:
            if isinstance(interruption, BrokenPipeError):
                print_status("Nothing reads the output any more.")
            # A local job cannot outlive this process.
            if options.delete_on_kill or spec.is_local:
                await _stop(backend, spec, attempt)
                print_status("Stopped the job.")
            else:
                print_status("The job was left running.")
            return INTERRUPTED
        except Exception:
            # Only this process knows the job's id, so no later run could adopt the job.
            with contextlib.suppress(TrainingJobError):
                await _stop(backend, spec, attempt)
            raise
    if arguments.json:
        print_if_read(json.dumps(status.summary(), indent=2), sys.stdout)
    if options.wait and (error := status.error()):
        raise error
    return 0


def _cancel_on_signals(job: asyncio.Task[Status]) -> None:
    loop = asyncio.get_running_loop()
    for number in _STOP_SIGNALS:
        # Under nohup, SIGHUP is ignored and must stay so.
        if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
            continue
        loop.add_signal_handler(number, job.cancel)


def _backend(spec: JobSpec, conn_id: str | None) -> contextlib.AbstractAsyncContextManager[Backend]:
    if not spec.is_local:
        return inputs.cluster(conn_id)
    from airflow_mpi_provider.local.backend import LocalBackend

    return LocalBackend.open()


async def _run_job(
    backend: Backend, spec: JobSpec, options: TaskOptions, attempt: Attempt, *, keep_stdout: bool
) -> Status:
    with live_reporter(get_logs=options.get_logs, keep_stdout=keep_stdout) as reporter:
        reporter = replace(reporter, code_store=inputs.code_store(spec))
        return await runner.run(backend, spec, attempt, reporter, wait=options.wait)


async def _stop(backend: Backend, spec: JobSpec, attempt: Attempt) -> None:
    try:
        async with _python.timeout(_STOP_TIMEOUT_SECONDS):
            await stop_all(backend, attempt.job_id, spec.namespace)
    except asyncio.TimeoutError:
        raise TrainingJobError(
            "The job could not be stopped. `airflow-mpi ls` shows whether it runs."
        ) from None
