"""Asking ``nvidia-smi`` about the pod's GPUs. A call that fails or hangs counts as passed."""

from __future__ import annotations

import asyncio
import os
from typing import NamedTuple, Sequence

from .. import gpus
from ..readings import GpuLoad
from ..waiting import background, now
from . import streams
from .processes import Processes
from .search_path import find_program

_CALL_SECONDS = 10.0
_FREEING_SECONDS = 50.0
"""How long new ranks wait for the GPU memory of earlier ones."""
_POLL_SECONDS = 0.5


class _Answer(NamedTuple):
    output: bytes
    exit_code: int


class NvidiaSmi:
    def __init__(self, processes: Processes) -> None:
        environment = {os.fsdecode(name): os.fsdecode(text) for name, text in processes.environment.items()}
        self._processes = processes
        self._program = find_program("nvidia-smi", environment.get("PATH", os.defpath))
        self._history = gpus.History(environment.get("NVIDIA_VISIBLE_DEVICES"))
        self._refused: set[str] = set()
        """The fields that the driver does not know."""
        self._query: asyncio.Future[gpus.Reading] | None = None
        self._last_pid: int | None = None

    async def check_before_run(self, *, follows_other_ranks: bool) -> gpus.Health:
        """Wait for the GPU memory of earlier ranks to be freed, and judge the GPUs.

        :param follows_other_ranks: ranks of another pod may just have used these GPUs.
        """
        deadline = now() + _FREEING_SECONDS
        reading = await self._read()
        while self._history.must_wait(reading, follows_other_ranks=follows_other_ranks):
            if now() + _POLL_SECONDS > deadline:
                break
            await asyncio.sleep(_POLL_SECONDS)
            reading = await self._read()
        return self._history.before_run(reading, follows_other_ranks=follows_other_ranks)

    async def check_after_run(self) -> gpus.Health:
        return self._history.after_run(await self._read())

    async def read_loads(self) -> list[GpuLoad]:
        return (await self._read(gpus.LOAD_FIELDS)).loads

    async def _read(self, fields: Sequence[str] = gpus.FIELDS) -> gpus.Reading:
        """A query goes on when its caller is cancelled, and the next one starts after it.

        If it were killed instead, the next query would find its process still there and would be left out.
        """
        if not self._program:
            return gpus.Reading()
        while self._query and not self._query.done():
            await asyncio.wait([self._query])
        self._query = background(self._ask(self._program, fields))
        return await asyncio.shield(self._query)

    async def _ask(self, program: str, wanted: Sequence[str]) -> gpus.Reading:
        while True:
            fields = tuple(field for field in wanted if field not in self._refused)
            if self._last_pid and self._processes.has_helper(self._last_pid):
                return gpus.Reading()
            try:
                answer = await self._call([program, *gpus.arguments(fields)])
            except (OSError, asyncio.TimeoutError):
                return gpus.Reading()
            refused = set(fields).difference(gpus.without_refused(fields, answer.output))
            if not refused:
                return gpus.parse(fields, answer.output, answer.exit_code)
            self._refused |= refused

    async def _call(self, argv: Sequence[str]) -> _Answer:
        reader, writer = os.pipe()
        with open(reader, "rb", buffering=0):
            with open(writer, "wb", buffering=0):
                pid, ended = self._processes.start_helper(argv, (None, writer, writer))
            self._last_pid = pid
            try:
                return await asyncio.wait_for(_answer(reader, ended), _CALL_SECONDS)
            finally:
                # A process that is stuck in the driver outlives this, so nothing waits for its end.
                self._processes.kill_helper(pid)


async def _answer(reader: int, ended: asyncio.Future[int]) -> _Answer:
    output = b""
    while data := await streams.read(reader):
        output += data
        if len(output) > gpus.MAX_OUTPUT:
            return _Answer(output, exit_code=1)
    return _Answer(output, await asyncio.shield(ended))
