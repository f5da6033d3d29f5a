"""The agent's standard output, which is its container's log."""

from __future__ import annotations

import asyncio
from typing import Callable

from .host import Host
from .output.lines import escaped
from .waiting import background


class Console:
    def __init__(self, host: Host) -> None:
        self.bytes_printed = 0
        self._host = host
        self._texts: list[bytes] = []
        self._callbacks: list[Callable[[], None]] = []
        self._writer: asyncio.Future[None] | None = None

    def say(self, text: str) -> None:
        """Print a line of our own for people."""
        self.write(f"airflow-mpi: {text}\n".encode(errors="replace"))

    def print(self, text: bytes, written: Callable[[], None] | None = None) -> None:
        """Print whole lines of the program's, so that no reader takes one for a line of ours."""
        self.bytes_printed += len(text)
        if written:
            self._callbacks.append(written)
        self.write(escaped(text))

    def write(self, text: bytes) -> None:
        self._texts.append(text)
        if self._writer is None:
            self._writer = background(self._write_all())

    async def flush(self) -> None:
        """Return when all that was given so far has been written."""
        written = asyncio.Event()
        self._callbacks.append(written.set)
        self.write(b"")
        await written.wait()

    async def close(self, *, in_cluster: bool) -> None:
        """containerd drops what it has not read when a container ends, and does not say how far it is."""
        await self.flush()
        if in_cluster and self.bytes_printed > 16 * 1024:
            await asyncio.sleep(1)

    async def _write_all(self) -> None:
        while self._texts:
            text = b"".join(self._texts)
            callbacks = self._callbacks
            self._texts = []
            self._callbacks = []
            if text:
                await self._host.write_log(text)
            for written in callbacks:
                written()
        self._writer = None
