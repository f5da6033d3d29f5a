"""Time and concurrency. All of the agent's times come from the event loop's clock."""

from __future__ import annotations

import asyncio
import math
from typing import Any, Awaitable, Callable

FAILED_PART = "a part of the agent has failed"
"""The message with which the loop's exception handler hears of an exception in `background`."""

_tasks: set[asyncio.Future[Any]] = set()


def now() -> float:
    return asyncio.get_running_loop().time()


def background(work: Awaitable[Any]) -> asyncio.Future[Any]:
    """Run it beside the caller."""
    task = asyncio.ensure_future(work)
    _tasks.add(task)
    task.add_done_callback(_ended)
    return task


def _ended(task: asyncio.Future[Any]) -> None:
    _tasks.discard(task)
    if not task.cancelled() and task.exception():
        task.get_loop().call_exception_handler({"message": FAILED_PART, "exception": task.exception()})


class Changes:
    """Lets tasks wait for conditions, which are checked again whenever something has happened."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def next(self, deadline: float = math.inf) -> None:
        """Return after the next change, or at the deadline."""
        if deadline == math.inf:
            await self._event.wait()
            return
        timer = asyncio.get_running_loop().call_at(deadline, self.notify)
        try:
            await self._event.wait()
        finally:
            timer.cancel()

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        """Return whether the condition came true in time."""
        deadline = math.inf if seconds is None else now() + seconds
        while not condition():
            if now() >= deadline:
                return False
            await self.next(deadline)
        return True
