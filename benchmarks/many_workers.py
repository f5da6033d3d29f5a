"""One real lead starts the ranks of many simulated workers, which dial it over TLS on loopback."""

import asyncio
import json
import os
import socket
import sys
import time
from collections.abc import AsyncIterator
from subprocess import DEVNULL

from airflow_mpi_provider.agent import tls
from airflow_mpi_provider.agent.job import Job
from airflow_mpi_provider.agent.link import Link
from airflow_mpi_provider.agent.messages import Fields, encode
from airflow_mpi_provider.kubernetes.transports.agent import new_key
from benchmarks.table import Row, figure, mean_and_error
from benchmarks.testbed import Settings

_ROUNDS = 20
_LEAD = "import os, sys; from airflow_mpi_provider.agent import lead; os._exit(lead.main(sys.argv[1]))"


async def measure(settings: Settings) -> AsyncIterator[Row]:
    rounds = [(await _start(settings, 32), await _start(settings, 256)) for _ in range(_ROUNDS)]
    few, many = zip(*rounds, strict=True)
    ratio = sum(many) / sum(few)
    times = f"{mean_and_error(many)} s", f"{mean_and_error(few)} s for 32", figure(ratio)
    yield Row("One lead starts 256 simulated workers", *times, "≤ 8", ratio <= 8)


async def _start(settings: Settings, count: int) -> float:
    """Seconds from the first call to the last worker's order to start its ranks."""
    folder = settings.new_folder("lead")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ranks = {"variables": {}, "defaults": {}, "once_per_pod": False}
    groups = [("master", 1, 0), ("worker", count, 1)]
    places = {"scripts": str(folder), "folder": str(folder), "termination_log": str(folder / "ended")}
    job = Job("job", "", port, groups, str(folder / "key"), ranks=ranks)._replace(**places)  # type: ignore[arg-type]
    (folder / "key").write_bytes(new_key())
    (folder / "output.sh").write_text("exec cat")
    (folder / "job.json").write_text(json.dumps(job._asdict()))
    lead = await asyncio.create_subprocess_exec(
        *("sh", "-c", 'echo $$ >top; exec "$@"', "sh", sys.executable, "-c", _LEAD, "job.json"),
        cwd=folder,
        env=os.environ | {"AIRFLOW_MPI_POD": "master", "AIRFLOW_MPI_POD_ADDRESS": "127.0.0.1"},
        stdout=DEVNULL,
    )
    context, links = tls.context(job.key_file, server=False), []

    async def worker(name: str) -> None:
        begun = asyncio.Event()

        def receive(fields: Fields, _: bytes) -> None:
            if fields["kind"] == "begin":
                begun.set()

        links.append(link := Link(receive))
        connection = await tls.dial("127.0.0.1", port, context, lambda *_: link.attach(connection))
        connection.write(encode({"kind": "hello", "name": name, "pod": name, "worker": name, "lead": None}))
        await begun.wait()

    try:
        async with asyncio.timeout(120):
            while not (folder / "rsh.socket").exists():
                await asyncio.sleep(0.05)
            began = time.monotonic()
            await asyncio.gather(*map(worker, job.workers))
            return time.monotonic() - began
    finally:
        lead.kill()
        await lead.wait()
        for link in links:
            if link.connection:
                link.connection.abort()
