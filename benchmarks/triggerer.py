"""The benchmark's hold on one `benchmarks.subject` process and the proxy by which it reaches the server."""

import asyncio
import json
import os
import sys
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE
from typing import Any, Literal

from benchmarks import fleet
from benchmarks.fleet import Waitable
from benchmarks.testbed import Testbed
from sandbox.layout import CHECKOUT
from sandbox.proxy import Proxy
from sandbox.system import log_tail

Side = Literal["ours", "peer"]

_BATCH = 50
"""Airflow's ``[triggerer] max_trigger_to_select_per_loop``."""
_PATIENCE = 400


@dataclass(frozen=True)
class Sample:
    at: float
    cpu: float
    memory: int
    messages: int
    """XCom writes and other messages to the triggerer's supervisor."""
    requests: int
    peak: int
    """Like the next two, the greatest since the last sample."""
    gap: float
    """What Airflow's watchdog compares with 0.2 s: the time that a sleep of 0.1 s took."""
    collection: float
    """The longest pause of Python's garbage collector."""


def airflow_environment(home: Path, kubeconfig: Path | None = None) -> dict[str, str]:
    connection = {"conn_type": "kubernetes", "extra": {"kube_config_path": str(kubeconfig)}}
    return {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")} | {
        "AIRFLOW_HOME": str(home),
        "AIRFLOW_CONN_KUBERNETES_DEFAULT": json.dumps(connection),
        "_AIRFLOW_PROCESS_CONTEXT": "client",
    }


class Triggerer:
    def __init__(self, testbed: Testbed, side: Side, proxy: Proxy, process: Any, folder: Path) -> None:
        self.proxy, self.logs, self.log_file = proxy, proxy.script_logs(), folder / "log"
        self._testbed, self._side, self._process, self._folder = testbed, side, process, folder
        self._started = 0

    async def call(self, method: str, *arguments: object) -> Any:
        self._process.stdin.write(json.dumps([method, arguments]).encode() + b"\n")
        if answer := await self._process.stdout.readline():
            return json.loads(answer)
        raise RuntimeError(f"The triggerer stopped. {log_tail(self._folder / 'stderr')}")

    async def sample(self) -> Sample:
        return Sample(**await self.call("sample"), requests=len(self.proxy.requests))

    async def warm_up(self) -> Sample:
        """See one job through in a namespace of its own, so that no import counts as a job's memory."""
        namespace = await self._testbed.namespace("warm-up")
        jobs = await (fleet.our_jobs if self._side == "ours" else fleet.peer_jobs)(
            self._testbed, namespace, 1
        )
        await self.sample()
        await self.start(jobs)
        if self._side == "ours":
            # The peer's would wait out its polling period. It gets to keep one trigger for free.
            await self.delays(await self.end(jobs, 0))
        return await self.sample()

    async def add(self, jobs: Sequence[Waitable], *, get_logs: bool = False) -> None:
        for first in range(0, len(jobs), _BATCH):
            await self.call(
                "start", [(job.name, *job.trigger(get_logs)) for job in jobs[first : first + _BATCH]]
            )
        self._started += len(jobs)

    async def start(self, jobs: Sequence[Waitable], *, get_logs: bool = False) -> None:
        """Run the jobs' triggers, and return once every one has seen its job run."""
        await self.add(jobs, get_logs=get_logs)
        await self.all_running()
        while get_logs and self.proxy.open_streams("/log") < len(jobs):
            await self._pause("the log streams")

    async def all_running(self) -> None:
        self._deadline = time.monotonic() + _PATIENCE
        while await self._running() < self._started:
            await self._pause("the triggers to see their jobs")

    async def end(
        self, jobs: Sequence[Waitable], seconds: float, like: Waitable | None = None
    ) -> dict[str, float]:
        """End the jobs over that many seconds, and return when each ended.

        :param like: the job of which they are copies, if that has ended.
        """
        for job in jobs:
            if isinstance(job, fleet.OurJob):
                # The proxy serves one log for all of a pod's containers.
                self.logs[job.launcher].write(*job.last_lines())
                self.logs[job.launcher].close()
        if like:
            return await fleet.end_like(self._testbed, like, jobs, seconds)
        return await fleet.end_evenly(self._testbed.admin, jobs, seconds)

    async def delays(self, ended: Mapping[str, float]) -> list[float]:
        """Wait for these jobs' events, and return how long after its job's end each came."""
        self._deadline = time.monotonic() + _PATIENCE
        while not ended.keys() <= (events := await self.call("events"))["fired"].keys():
            await self.call("progress")
            await self._pause("the triggers' events")
        if not events["outcomes"].keys() <= {"Succeeded", "success"}:
            raise RuntimeError(f"Not every trigger reported a success: {events['outcomes']}")
        return [events["fired"][name] - moment for name, moment in ended.items()]

    async def profile(self, finished_phase: str | None = None) -> None:
        """If profiles are wanted, save that of the phase which is over, and begin the next."""
        if (folder := self._testbed.settings.profiles) and self._side == "ours":
            await self.call("profile", finished_phase and str(folder / f"{finished_phase}.prof"))

    async def _running(self) -> int:
        progress = await self.call("progress")
        if self._side == "ours":
            return int(progress["running"])
        return len({request.path for request in self.proxy.seen("GET", "/jobs/")})

    async def _pause(self, what: str) -> None:
        if time.monotonic() > self._deadline:
            raise TimeoutError(f"Gave up waiting for {what}. {log_tail(self.log_file)}")
        await asyncio.sleep(0.25)


@asynccontextmanager
async def triggerer(testbed: Testbed, side: Side = "ours") -> AsyncIterator[Triggerer]:
    folder = testbed.settings.new_folder(side)
    with testbed.proxy() as proxy, (folder / "stderr").open("wb") as errors:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "benchmarks.subject", folder / "log"),
            cwd=CHECKOUT,
            env=airflow_environment(folder, proxy.kubeconfig),
            stdin=PIPE,
            stdout=PIPE,
            stderr=errors,
            limit=2**30,
        )
        try:
            yield Triggerer(testbed, side, proxy, process, folder)
        finally:
            if process.returncode is None:
                process.kill()
            await process.wait()
