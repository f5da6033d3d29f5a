"""What a trigger needs of the triggerer, alike in every version."""

import asyncio
import contextlib
import fcntl
import termios
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import structlog
from airflow.triggers.base import BaseTrigger
from asgiref.sync import sync_to_async

T = TypeVar("T")
_SHIELDED: set[asyncio.Task[Any]] = set()
"""The shielded tasks that still run. The event loop holds only weak references to its tasks."""
_FLUSH_TIMEOUT = 15
"""Seconds after which `flush_log` gives up. Other triggers may keep the log socket from ever being empty."""


class KillableTrigger(BaseTrigger):
    """A trigger whose ``on_kill`` is called in every version. It may also be called without a kill."""

    if not hasattr(BaseTrigger, "on_kill"):

        async def cleanup(self) -> None:
            timeout = getattr(self, "timeout_after", None)
            if timeout is None or timeout.timestamp() > time.time():
                await self.on_kill()


async def shielded(work: Coroutine[Any, Any, T]) -> T:
    """Let the work run to its end even if the caller is cancelled."""
    task = asyncio.create_task(work)
    _SHIELDED.add(task)
    task.add_done_callback(_SHIELDED.discard)
    return await asyncio.shield(task)


async def call_airflow(call: Callable[[], T]) -> T:
    """Make a blocking call to Airflow from a trigger.

    Before Airflow 3.3, all triggers share a channel that works only from asgiref's threads, and that a
    cancelled request breaks for good.
    """
    return await shielded(sync_to_async(call, thread_sensitive=False)())


async def flush_log() -> None:
    """Wait until the triggerer's supervisor has read what was logged.

    It reads 4 KiB of records at a time, and hears on another socket that a trigger has ended. Then it closes
    the task's log, and the records that it has yet to read go to its own.
    """
    deadline = time.monotonic() + _FLUSH_TIMEOUT
    # Only Linux tells how much of a socket's output is unread, and a later Airflow may have another logger.
    with contextlib.suppress(OSError, AttributeError):
        channel = structlog.get_config()["logger_factory"]()._file
        while _has_unread_output(channel) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)


def _has_unread_output(channel: Any) -> bool:
    zero = bytes(4)
    return fcntl.ioctl(channel, termios.TIOCOUTQ, zero) != zero
