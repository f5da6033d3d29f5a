"""One real lead starts the ranks of many simulated workers, which dial it over TLS on loopback."""

import asyncio
import os
import socket
import ssl
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from airflow_mpi_provider.agent.job import PER_RANK, Job, Role
from airflow_mpi_provider.agent.link import Connection, Link
from airflow_mpi_provider.agent.messages import Answer, Ask, Begin, Envelope, Hello, Message, Welcome
from airflow_mpi_provider.agent.positions import worker_positions
from airflow_mpi_provider.agent.system import tls
from airflow_mpi_provider.job.agent_files import agent_archive, new_key
from benchmarks.table import Row, figure, mean_and_error
from benchmarks.testbed import Settings
from sandbox.layout import LOOPBACK

_ROUNDS = 20


async def measure(settings: Settings) -> AsyncIterator[Row]:
    few = []
    many = []
    for _ in range(max(2, settings.size(_ROUNDS))):
        few.append(await _start(settings, 32))
        many.append(await _start(settings, 256))
    ratio = sum(many) / sum(few)
    yield Row(
        "One lead starts 256 simulated workers",
        f"{mean_and_error(many)} s",
        f"{mean_and_error(few)} s for 32",
        figure(ratio),
        "≤ 8",
        ratio <= 8,
    )


class SimulatedWorker:
    """It dials the lead as a worker's agent does, and starts no rank."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.link = Link(self._receive, is_worker=True)
        self._has_begun = asyncio.Event()
        self._connection: Connection | None = None

    async def wait_for_begin(self, port: int, context: ssl.SSLContext) -> None:
        self._connection = await tls.dial(LOOPBACK, port, context)
        self._connection.receiver = self._receive_welcome
        hello = Hello(self._name, pod=self._name, node=self._name, worker_id=self._name, lead_id=None)
        self._connection.send(Envelope(hello))
        await self._has_begun.wait()

    def hang_up(self) -> None:
        if self._connection:
            self._connection.abort()

    def _receive_welcome(self, envelope: Envelope) -> None:
        if self._connection and isinstance(envelope.message, Welcome):
            self.link.attach(self._connection)

    def _receive(self, message: Message) -> None:
        if isinstance(message, Begin):
            self._has_begun.set()
        elif isinstance(message, Ask):
            # Before a start the lead asks only for a check of the GPUs, which finds no fault and no warning.
            self.link.send(Answer(message.task, ("", "")))


async def _start(settings: Settings, count: int) -> float:
    """Seconds from the first call to the last worker's order to start its ranks.

    `benchmarks.revisions.probe` calls this in every revision, so its name and parameters must stay.
    """
    async with lead_with_workers(settings, count, ranks_in_pod=1) as running:
        return running.start_seconds


class RunningLead(NamedTuple):
    pid: int
    folder: Path
    job: Job
    workers: Sequence[SimulatedWorker]
    start_seconds: float


@asynccontextmanager
async def lead_with_workers(settings: Settings, count: int, ranks_in_pod: int) -> AsyncIterator[RunningLead]:
    """A real lead that has told each of its workers to start its ranks. Its log is in its folder."""
    folder = settings.new_folder("lead")
    job = _write_job(folder, count, ranks_in_pod)
    context = tls.context(job.key_file, server=False)
    workers = [SimulatedWorker(position.name) for position in worker_positions(job)]
    with (folder / "log").open("wb") as log:
        lead = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", "-S", "agent.zip", "lead", "agent.json"),
            cwd=folder,
            env=os.environ | {"AIRFLOW_MPI_POD": "master", "AIRFLOW_MPI_POD_ADDRESS": LOOPBACK},
            stdout=log,
        )
    try:
        async with asyncio.timeout(120):
            # The lead writes its first state once it listens.
            while not (folder / "state").exists():
                await asyncio.sleep(0.05)
            began = time.monotonic()
            await asyncio.gather(*(worker.wait_for_begin(job.port, context) for worker in workers))
        yield RunningLead(lead.pid, folder, job, workers, time.monotonic() - began)
    finally:
        if lead.returncode is None:
            lead.kill()
        await lead.wait()
        for worker in workers:
            worker.hang_up()


def _write_job(folder: Path, workers: int, ranks_in_pod: int) -> Job:
    """Put the files there that the lead of such a job finds in its pod. The lead has no rank of its own."""
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    lead_role = Role("master", pods=1, ranks=0, start=PER_RANK)
    worker_role = Role("worker", pods=workers, ranks=ranks_in_pod, start=PER_RANK)
    job = Job(
        name="job",
        roles=[lead_role, worker_role],
        port=port,
        key_file=str(folder / "key"),
        in_cluster=False,
        scripts=str(folder),
        folder=str(folder),
        termination_log=str(folder / "ended"),
    )
    (folder / "key").write_bytes(new_key())
    (folder / "agent.zip").write_bytes(agent_archive())
    (folder / "agent.json").write_text(job.to_json())
    return job
