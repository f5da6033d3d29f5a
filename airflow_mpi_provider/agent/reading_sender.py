"""A pod's part in measuring: it sends the lead a reading every few seconds, for as long as a run lasts."""

from __future__ import annotations

import asyncio
from typing import Callable, Sequence

from . import frames
from .host import Host
from .job import Job, Role
from .messages import Measured
from .readings import GpuLoad
from .waiting import background, now

_FIRST_SECONDS = 1.0
_LONGEST_GPU_SECONDS = 10.0
"""Each call of nvidia-smi costs processor time, so a run's GPUs are read less often as it grows older."""
_GPU_READINGS_IN_IDLE_LIMIT = 10
_MAX_BYTES = frames.MAX_BYTES - 1024


class ReadingSender:
    def __init__(self, job: Job, role: Role, host: Host, send: Callable[[Measured], None]) -> None:
        self._job = job
        self._host = host
        self._send = send
        self._gpus: Sequence[GpuLoad] | None = None
        self._tasks = [background(self._repeat())]
        if job.reads_gpus(role):
            self._tasks.append(background(self._read_gpus()))

    def send_reading(self) -> None:
        reading = self._host.programs.measure()._replace(gpus=self._gpus)
        self._gpus = None
        self._send(Measured(reading.fitting(_MAX_BYTES)))

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _repeat(self) -> None:
        await asyncio.sleep(_FIRST_SECONDS)
        while True:
            self.send_reading()
            await asyncio.sleep(self._job.reading_seconds)

    async def _read_gpus(self) -> None:
        began_at = now()
        longest = _LONGEST_GPU_SECONDS
        if self._job.idle_limit:
            longest = min(longest, self._job.idle_limit / _GPU_READINGS_IN_IDLE_LIMIT)
        await asyncio.sleep(_FIRST_SECONDS / 2)
        while True:
            loads = await self._host.gpus.read_loads()
            self._gpus = loads if self._gpus is None else _busier(self._gpus, loads)
            await asyncio.sleep(max(_FIRST_SECONDS, min(longest, (now() - began_at) / 4)))


def _busier(first: Sequence[GpuLoad], second: Sequence[GpuLoad]) -> Sequence[GpuLoad]:
    """A reading that has not been sent yet must not be lost if it alone shows work."""
    is_second_idle = all(load.utilization == 0 for load in second)
    return first if is_second_idle and any(load.utilization for load in first) else second
