"""Reading and writing descriptors that other processes share, and that so must stay blocking."""

from __future__ import annotations

import asyncio
import os
import select

CHUNK = 64 * 1024


async def ready(descriptor: int, event: int = select.POLLIN) -> None:
    loop = asyncio.get_running_loop()
    poll = select.poll()
    poll.register(descriptor, event)
    is_reading = event == select.POLLIN
    watch = loop.add_reader if is_reading else loop.add_writer
    unwatch = loop.remove_reader if is_reading else loop.remove_writer
    while not poll.poll(0):
        changed = asyncio.Event()
        watch(descriptor, changed.set)
        try:
            await changed.wait()
        finally:
            unwatch(descriptor)


async def read(descriptor: int) -> bytes:
    """Empty at the end, whatever has ended it."""
    await asyncio.sleep(0)
    while True:
        await ready(descriptor)
        try:
            return os.read(descriptor, CHUNK)
        except BlockingIOError:
            continue
        except OSError:
            return b""


async def write(descriptor: int, data: bytes) -> None:
    """What nobody reads any more is dropped."""
    rest = memoryview(data)
    # A pipe that is ready takes this much without making us wait.
    most = select.PIPE_BUF if os.get_blocking(descriptor) else len(data)
    while rest:
        await ready(descriptor, select.POLLOUT)
        try:
            rest = rest[os.write(descriptor, rest[:most]) :]
        except BlockingIOError:
            continue
        except OSError:
            return
