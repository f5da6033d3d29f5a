"""Standard output and error as pipes whose reader may close them early, as ``head`` does."""

import asyncio
import contextlib
import os
import select
import stat
import sys
from collections.abc import Coroutine
from typing import Any, TextIO, TypeVar

T = TypeVar("T")
_POLL_SECONDS = 0.2


async def while_read(work: Coroutine[Any, Any, T]) -> T:
    """Do the work, but cancel it when a reader closes its pipe, even if nothing more is printed.

    :raises BrokenPipeError: once the work has been cancelled for that reason.
    """
    task = asyncio.create_task(work)
    try:
        while not task.done():
            if _broken_pipes():
                raise BrokenPipeError
            await asyncio.wait([task], timeout=_POLL_SECONDS)
    finally:
        task.cancel()
        await asyncio.wait([task])
    return task.result()


def print_if_read(text: str, file: TextIO) -> None:
    """Print, and ignore a broken pipe.

    An error here would end only the asyncio task that prints. `while_read` cancels all of the work instead.
    """
    with contextlib.suppress(BrokenPipeError):
        print(text, file=file, flush=True)


def discard_unread() -> None:
    """Redirect broken pipes to the null device.

    Python flushes both streams as it exits. If that fails, it prints an error and exits with 120.
    """
    for descriptor in _broken_pipes():
        null = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null, descriptor)
        os.close(null)


def _broken_pipes() -> list[int]:
    poll = select.poll()
    for stream in (sys.stdout, sys.stderr):
        # A stream may be missing, or have no descriptor.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            mode = os.fstat(stream.fileno()).st_mode
            if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
                poll.register(stream, select.POLLOUT)
    return [descriptor for descriptor, events in poll.poll(0) if events & (select.POLLERR | select.POLLHUP)]
