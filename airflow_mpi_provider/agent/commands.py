"""A command that the lead runs on a worker in place of ssh. Each end copies its three streams."""

from __future__ import annotations

import asyncio
import contextlib
import os
from typing import Awaitable, Callable, Mapping

from . import streams
from .link import Link
from .processes import background


class Streams:
    """One end. Each descriptor is ours to close, and is given by the number of its stream."""

    def __init__(self, link: Link, name: str, sources: Mapping[int, int], sinks: Mapping[int, int]) -> None:
        self._link, self._name = link, name
        self._queues: dict[int, asyncio.Queue[bytes]] = {number: asyncio.Queue() for number in sinks}
        self._sending = [_with_descriptor(self._send, *each) for each in sources.items()]
        self._writing = [_with_descriptor(self._write, *each) for each in sinks.items()]

    def received(self, number: int, data: bytes) -> None:
        self._queues[number].put_nowait(data)

    async def sent(self) -> None:
        await asyncio.wait(self._sending)

    async def written(self) -> None:
        await asyncio.wait(self._writing)

    def close(self) -> None:
        for task in (*self._sending, *self._writing):
            task.cancel()

    async def _send(self, number: int, descriptor: int) -> None:
        data = b"first"
        while data:
            data = await streams.read(descriptor)
            await self._link.push(f"{self._name}.{number}", data)

    async def _write(self, number: int, descriptor: int) -> None:
        while data := await self._queues[number].get():
            await streams.write(descriptor, data)
            self._link.credit(f"{self._name}.{number}", len(data))


def _with_descriptor(
    copy: Callable[[int, int], Awaitable[None]], number: int, descriptor: int
) -> asyncio.Future[None]:
    task = background(copy(number, descriptor))
    task.add_done_callback(lambda _: os.close(descriptor))
    return task


def deliver(running: Mapping[str, Streams], stream: str, data: bytes) -> None:
    name, _, number = stream.partition(".")
    with contextlib.suppress(KeyError):
        running[name].received(int(number), data)
