"""The lead's standard output, which is the job's log, and the signs of life in it."""

from __future__ import annotations

import asyncio
import json
import os
import re
import signal
import time
from typing import Callable

from . import patterns, streams
from .job import Job
from .lines import CONTROL, FILLER
from .processes import Processes, background

_TAG = re.compile(f"(?m)^{patterns.TAG}+")
_STALL_WARNING = re.compile(patterns.STALL_WARNING)
_REPEAT_BYTES = 2 * 1024 * 1024
"""The kubelet keeps the last 10 MiB of a log at least, and so the job's state."""
_PATTERN_SECONDS = 0.5


class _TooSlowError(Exception):
    pass


def _too_slow(*_: object) -> None:
    raise _TooSlowError


class Console:
    def __init__(self, job: Job, processes: Processes) -> None:
        self.alive_at = time.monotonic()
        self.line_count = 0
        self._patterns = [re.compile(each) for each in job.progress_patterns]
        self._queue: asyncio.Queue[tuple[bytes, Callable[[], None] | None]] = asyncio.Queue()
        self._state, self._since_state = b"", 0
        reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        pid, self._copied = processes.start(["/bin/sh", f"{job.scripts}/output.sh"], (reader, 1, 2))
        processes.spared.add(pid)
        os.close(reader)
        self._processes = processes
        signal.signal(signal.SIGVTALRM, _too_slow)
        background(self._write())

    def say(self, text: str) -> None:
        self._queue.put_nowait((f"airflow-mpi: {text}\n".encode(), None))

    def control(self, text: str) -> None:
        self._queue.put_nowait((CONTROL + text.encode() + b"\n", None))

    def state(self, state: object) -> None:
        self._state, self._since_state = CONTROL + b"state " + json.dumps(state).encode() + b"\n", 0
        self._queue.put_nowait((self._state, None))

    def output(self, text: bytes, written: Callable[[], None] | None = None) -> None:
        """Whole lines of the program's."""
        self.line_count += text.count(b"\n")
        if time.monotonic() > self.alive_at + 0.1 and self._shows_life(text):
            self.alive_at = time.monotonic()
        # The reader takes this ending for lead.sh's.
        self._queue.put_nowait((text.replace(CONTROL + b"end\n", CONTROL + b"end" + FILLER + b"\n"), written))
        self._since_state += len(text)
        if self._since_state > _REPEAT_BYTES:
            self._since_state = 0
            self._queue.put_nowait((self._state, None))

    async def written(self) -> None:
        await self._queue.join()

    async def close(self, code: int) -> None:
        await self.written()
        os.close(self._writer)
        await self._copied
        await self._processes.script(f"repeat_result {code}")[1]

    async def _write(self) -> None:
        while True:
            text, written = await self._queue.get()
            await streams.write(self._writer, text)
            if written:
                written()
            self._queue.task_done()

    def _shows_life(self, text: bytes) -> bool:
        lines = _TAG.sub("", text.decode(errors="replace")).splitlines()
        if not self._patterns:
            return not all(not line.strip() or _STALL_WARNING.search(line) for line in lines) or not any(
                lines
            )
        if b"::metric::" in text:
            return True
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, _PATTERN_SECONDS)
            try:
                return any(pattern.search(line) for pattern in self._patterns for line in lines)
            finally:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        except _TooSlowError:
            self._patterns = []
            self.say(
                "progress_pattern or metric_patterns takes too long to match, so any line counts as progress"
            )
            return True
