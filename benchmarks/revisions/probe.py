"""``python probe.py ROW SCALE``: measures with the `benchmarks` package of the revision on its path.

It prints an empty line when it is ready. Each line of input then asks for one round, whose readings are
printed as one line of JSON. This file is always the checkout's, so it uses only what every revision has.
"""

import asyncio
import json
import resource
import sys
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks import fleet, logs, many_workers
from benchmarks.testbed import Settings, bare_testbed
from benchmarks.triggerer import Triggerer, triggerer

Readings = list[tuple[str, float]]
Meter = Callable[[], Awaitable[Readings]]

_BEGIN = "::airflow-mpi::begin"
_LINE = "[rank 0] epoch 12 step 34567 loss 0.123456 accuracy 0.987654 learning rate 0.000125 samples 12345.6"
_LINES_PER_STAMP = 100
_CHAT_SECONDS = 10


@asynccontextmanager
async def simulated_workers(settings: Settings) -> AsyncIterator[Meter]:
    async def measure() -> Readings:
        return [("One lead starts 256 simulated workers (s)", await many_workers._start(settings, 256))]

    yield measure


@asynccontextmanager
async def reader(settings: Settings) -> AsyncIterator[Meter]:
    stamps = settings.size(3000)
    async with bare_testbed(settings) as testbed, triggerer(testbed) as subject:
        await subject.warm_up()
        (job,) = await fleet.our_jobs(testbed, await testbed.namespace("flood"), 1)
        log = subject.logs[job.launcher]
        log.write(_BEGIN)
        await subject.start([job], get_logs=True)

        async def measure() -> Readings:
            last_line = uuid.uuid4().hex
            began = time.monotonic()
            for _ in range(stamps):
                log.write(_LINE, repeat=_LINES_PER_STAMP)
            log.write(last_line)
            await _wait_until_logged(subject, last_line)
            rate = stamps * _LINES_PER_STAMP / (time.monotonic() - began)
            return [("Lines a second, the reader alone, in a triggerer", rate)]

        yield measure


async def _wait_until_logged(subject: Triggerer, line: str) -> None:
    async with asyncio.timeout(600):
        with subject.log_file.open("rb") as file:
            while True:
                file.seek(max(0, subject.log_file.stat().st_size - 100_000))
                if line.encode() in file.read():
                    return
                await asyncio.sleep(0.02)


@asynccontextmanager
async def talkative(settings: Settings) -> AsyncIterator[Meter]:
    count = settings.size(1000)
    load = f"{count:,} jobs printing a line every {_CHAT_SECONDS} s"
    async with bare_testbed(settings) as testbed:
        jobs = await fleet.our_jobs(testbed, await testbed.namespace("fleet"), count)
        async with logs.quiet(testbed, jobs) as followed:
            subject = followed.subject

            async def measure() -> Readings:
                first = await subject.sample()
                for number, job in enumerate(jobs, 1):
                    subject.logs[job.launcher].write(_LINE)
                    await asyncio.sleep(first.at + number * _CHAT_SECONDS / count - time.monotonic())
                last = await subject.sample()
                minutes = (last.at - first.at) / 60
                added_bytes = last.memory - followed.base.memory
                return [
                    (f"{load}: triggerer CPU a minute (s)", (last.cpu - first.cpu) / minutes),
                    (f"{load}: requests a minute", (last.requests - first.requests) / minutes),
                    (f"{load}: added memory per job (kB)", added_bytes / count / 1000),
                ]

            yield measure


_ROWS = {"many-workers": simulated_workers, "reader": reader, "talkative": talkative}


async def _serve(row: str, settings: Settings) -> None:
    async with _ROWS[row](settings) as measure:
        print(flush=True)
        while await asyncio.to_thread(sys.stdin.readline):
            print(json.dumps(await measure()), flush=True)


if __name__ == "__main__":
    # Every log stream holds a socket.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with tempfile.TemporaryDirectory(prefix="airflow-mpi-bench-") as folder:
        asyncio.run(_serve(sys.argv[1], Settings(Path(folder), float(sys.argv[2]))))
