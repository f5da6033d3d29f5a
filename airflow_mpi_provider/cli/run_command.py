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
from airflow_mpi_provider.job.backend_values import JobPlan
from airflow_mpi_provider.job.spec.alternatives import Alternative, ParsedTask
from airflow_mpi_provider.job.stored.status import Outcome, Status, Whereabouts
from airflow_mpi_provider.job.stored.tracking import Attempt, new_job_id
from airflow_mpi_provider.runner.backend import Backend
from airflow_mpi_provider.runner.connect import Backends
from airflow_mpi_provider.runner.finalize import stop_all
from airflow_mpi_provider.runner.moves import Moves, first_whereabouts

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_STOP_TIMEOUT_SECONDS = 20.0


async def run(arguments: Namespace) -> int:
    task = inputs.job(arguments)
    conn_ids = {each.kubernetes_conn_id for each in task.alternatives if not each.spec.is_local}
    configs = {conn_id: await inputs.cluster_config(conn_id) for conn_id in conn_ids}
    backends = Backends(configs)
    async with backends:
        command = _Command(task, backends)
        job = asyncio.create_task(while_read(command.run(keep_stdout=arguments.json)))
        _cancel_on_signals(job)
        try:
            status = await job
        except (asyncio.CancelledError, BrokenPipeError) as interruption:
            if isinstance(interruption, BrokenPipeError):
                print_status("Nothing reads the output any more.")
            # A local job cannot outlive this process.
            if task.options.delete_on_kill or command.current.spec.is_local:
                await command.stop()
                print_status("Stopped the job.")
            else:
                print_status("The job was left running.")
            return INTERRUPTED
        except Exception:
            # Only this process knows the job's id, so no later run could adopt the job.
            with contextlib.suppress(TrainingJobError):
                await command.stop()
            raise
    if arguments.json:
        print_if_read(json.dumps(status.summary(), indent=2), sys.stdout)
    if task.options.wait and (error := status.error()):
        raise error
    return 0


def _cancel_on_signals(job: asyncio.Task[Status]) -> None:
    loop = asyncio.get_running_loop()
    for number in _STOP_SIGNALS:
        # Under nohup, SIGHUP is ignored and must stay so.
        if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
            continue
        loop.add_signal_handler(number, job.cancel)


class _Command:
    """The `moves.Owner` of a job without a task. It keeps the job's whereabouts in memory."""

    def __init__(self, task: ParsedTask, backends: Backends) -> None:
        self._task = task
        self._backends = backends
        self._job_id = new_job_id()
        self._whereabouts = first_whereabouts(task.alternatives)

    @property
    def current(self) -> Alternative:
        return self._task.alternatives[self._whereabouts.alternative]

    async def run(self, *, keep_stdout: bool) -> Status:
        alternatives = self._task.alternatives
        options = self._task.options
        # Only the last alternative can be a local one.
        local_volumes = inputs.local_volumes(alternatives[-1].spec)
        attempt = Attempt(job_id=self._job_id, supervised=options.wait, local_volumes=local_volumes)
        with live_reporter(get_logs=options.get_logs, keep_stdout=keep_stdout) as reporter:
            reporter = replace(reporter, code_store=inputs.code_store([each.spec for each in alternatives]))
            return await Moves(alternatives, self._whereabouts, attempt, self, reporter).run(
                wait=options.wait
            )

    async def stop(self) -> None:
        """A local job is stopped when its back end is closed."""
        if not self._whereabouts.may_exist:
            return
        backend = await self._backends.of(self.current)
        try:
            async with _python.timeout(_STOP_TIMEOUT_SECONDS):
                await stop_all(backend, self._job_id, self.current.spec.namespace)
        except asyncio.TimeoutError:
            raise TrainingJobError(
                "The job could not be stopped. `airflow-mpi ls` shows whether it runs."
            ) from None

    async def backend(self, alternative: Alternative, *, may_have_job: bool) -> Backend:
        return await self._backends.of(alternative)

    async def store(self, whereabouts: Whereabouts) -> None:
        self._whereabouts = whereabouts

    async def with_folders(self, attempt: Attempt, alternative: Alternative, *, is_restart: bool) -> Attempt:
        """The folder of a job without a task follows from its id."""
        return attempt

    def started(self, alternative: Alternative, plan: JobPlan) -> None:
        """The reporter has said so."""

    def ended(self, outcome: Outcome) -> None:
        """The reporter has said so."""
