"""Fixtures that call the runner as Airflow's layers do, each call with a client of its own."""

import asyncio
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

import pytest

from airflow_mpi_provider.job.stored.tracking import Attempt, new_job_id
from airflow_mpi_provider.kubernetes.backend.backend import KubernetesBackend
from airflow_mpi_provider.kubernetes.client.credentials import ClusterConfig
from airflow_mpi_provider.runner.finalize import finalize
from airflow_mpi_provider.runner.parsing.parse import parse_job
from airflow_mpi_provider.runner.reporter import Reporter
from airflow_mpi_provider.runner.run import run
from airflow_mpi_provider.runner.start import start
from airflow_mpi_provider.runner.supervise import current_status, supervise
from tests.support.jobs import IMAGE
from tests.support.kube import wait_for


class Call:
    """``work(backend, reporter)`` on a thread and loop of its own."""

    def __init__(self, kubeconfig, work, get_logs=True, reader="test"):
        self.said, self.warned, self.lines = [], [], []
        output = self.lines.extend if get_logs else None
        reporter = Reporter(self.said.append, self.warned.append, output, reader=reader)
        self._result, self._loop = Future(), asyncio.new_event_loop()

        async def connected():
            async with KubernetesBackend.open(ClusterConfig(kube_config_path=str(kubeconfig))) as backend:
                return await work(backend, reporter)

        self._task = self._loop.create_task(connected())
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def _serve(self):
        try:
            self._result.set_result(self._loop.run_until_complete(self._task))
        except BaseException as error:
            self._result.set_exception(error)
        finally:
            self._loop.run_until_complete(self._loop.shutdown_asyncgens())
            self._loop.close()

    @property
    def log(self):
        return "\n".join((*self.said, *self.warned, *self.lines))

    @property
    def done(self):
        return self._result.done()

    def result(self):
        return self._result.result(timeout=300)

    def wait_for(self, text):
        wait_for(lambda: self.done or text in self.log, repr(text))
        assert text in self.log, f"It ended without {text!r}: {self._result.exception()!r}\n{self.log}"
        return self

    def interrupt(self):
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join()


class Runner:
    """One task instance's calls: all of them share a job id."""

    def __init__(self, kubeconfig):
        self.kubeconfig, self.calls = kubeconfig, []
        self.attempt = Attempt(job_id=new_job_id())

    def call(self, work, **options):
        self.calls.append(Call(self.kubeconfig, work, **options))
        return self.calls[-1]

    def starting(self, **params):
        spec, attempt = _spec(params), self.attempt

        async def work(backend, reporter):
            return (await start(backend, spec, attempt, reporter))[0]

        return self.call(work)

    def start(self, **params):
        return self.starting(**params).result()

    def supervise(self, ref, deadline=None, once=False, **options):
        return self.call(
            lambda backend, reporter: (
                current_status(backend, ref, reporter)
                if once
                else supervise(backend, ref, reporter, deadline=deadline)
            ),
            **options,
        )

    def finalize(self, outcome, **options):
        return self.call(lambda backend, _: finalize(backend, outcome, **options)).result()

    def run(self, **params):
        spec = _spec(params)
        return self.call(lambda backend, reporter: run(backend, spec, self.attempt, reporter))


def _spec(params):
    return parse_job(
        None, {"kind": "mpi", "image": IMAGE, "command": "true", "backend": "native"} | params, Path()
    )


@pytest.fixture
def runner(route):
    running = Runner(route)
    yield running
    for call in running.calls:
        call.interrupt()
        print(call.log[-5000:])
