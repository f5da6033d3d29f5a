"""``airflow-mpi run``."""

import asyncio
import contextlib
import json
import signal
from argparse import Namespace

from airflow_mpi_provider import _python
from airflow_mpi_provider.backends.base import Backend
from airflow_mpi_provider.cli import inputs
from airflow_mpi_provider.cli.main import INTERRUPTED
from airflow_mpi_provider.cli.terminal import live_audience, tell
from airflow_mpi_provider.exceptions import TrainingJobError
from airflow_mpi_provider.lifecycle.outcome import Status
from airflow_mpi_provider.runner import run as runner
from airflow_mpi_provider.runner.settle import stop_all
from airflow_mpi_provider.runner.start import start
from airflow_mpi_provider.spec.conduct import Conduct
from airflow_mpi_provider.spec.jobs import JobSpec
from airflow_mpi_provider.spec.tracking import Attempt, new_job_id

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_STOPPING = 20.0


async def run(arguments: Namespace) -> int:
    spec, conduct = inputs.job(arguments)
    attempt = Attempt(job_id=new_job_id(), supervised=conduct.wait)
    async with _backend(spec, arguments.conn_id or conduct.kubernetes_conn_id) as backend:
        job = asyncio.create_task(_attend(backend, spec, conduct, attempt, keep_stdout=arguments.json))
        for number in _STOP_SIGNALS:
            # nohup ignores SIGHUP, and means it.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, job.cancel)
        try:
            status = await job
        except asyncio.CancelledError:
            if conduct.delete_on_kill:
                await _stop(backend, spec, attempt)
            tell("Stopped the job." if conduct.delete_on_kill else "The job was left running.")
            return INTERRUPTED
        except Exception:
            # Nobody will come back for a job whose id dies with this process.
            with contextlib.suppress(TrainingJobError):
                await _stop(backend, spec, attempt)
            raise
    if arguments.json:
        print(json.dumps(status.summary(), indent=2))
    if conduct.wait and (error := status.error()):
        raise error
    return 0


def _backend(spec: JobSpec, conn_id: str | None) -> contextlib.AbstractAsyncContextManager[Backend]:
    if spec.backend != "local":
        return inputs.cluster(conn_id)
    from airflow_mpi_provider.backends.local.backend import LocalBackend

    return LocalBackend.open()


async def _attend(
    backend: Backend, spec: JobSpec, conduct: Conduct, attempt: Attempt, *, keep_stdout: bool
) -> Status:
    with live_audience(get_logs=conduct.get_logs, keep_stdout=keep_stdout) as audience:
        if conduct.wait:
            return await runner.run(backend, spec, attempt, audience)
        ref, _ = await start(backend, spec, attempt, audience)
        return Status.submitted(ref)


async def _stop(backend: Backend, spec: JobSpec, attempt: Attempt) -> None:
    try:
        async with _python.timeout(_STOPPING):
            await stop_all(backend, attempt.job_id, spec.namespace)
    except asyncio.TimeoutError:
        raise TrainingJobError(
            "The job could not be stopped. `airflow-mpi ls` shows whether it runs."
        ) from None
