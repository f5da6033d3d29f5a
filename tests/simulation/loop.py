"""An asyncio loop whose clock jumps to the next timer, and in which a process can be killed."""

import asyncio
import collections
import contextvars
import heapq
import itertools
from collections.abc import Callable
from typing import Any

from airflow_mpi_provider.agent import waiting

_MAX_CALLS_AT_ONE_TIME = 20_000


class Process:
    """The owner of tasks and timers. Once it has ended none of them runs, not even a ``finally`` block."""

    def __init__(self) -> None:
        self.is_alive = True
        self.context = contextvars.Context()
        self.context.run(_PROCESS.set, self)


_PROCESS: contextvars.ContextVar[Process] = contextvars.ContextVar("process")


class _Call:
    __slots__ = ("arguments", "callback", "context", "is_cancelled")

    def __init__(
        self, callback: Callable[..., object], arguments: tuple[Any, ...], context: contextvars.Context | None
    ) -> None:
        self.callback = callback
        self.arguments = arguments
        self.context = contextvars.copy_context() if context is None else context
        self.is_cancelled = False

    def cancel(self) -> None:
        self.is_cancelled = True


class BusyLoopError(Exception):
    """Callbacks follow one another without end, and no time passes."""


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self) -> None:
        super().__init__()
        self.errors: list[BaseException] = []
        """The exceptions that nothing has handled."""
        self._now = 0.0
        self._due: collections.deque[_Call] = collections.deque()
        self._timers: list[tuple[float, int, _Call]] = []
        self._numbers = itertools.count()
        self._world = Process()

    def time(self) -> float:
        return self._now

    def call_soon(self, callback: Any, *arguments: Any, context: Any = None) -> Any:  # type: ignore[override]
        call = _Call(callback, arguments, context)
        self._due.append(call)
        return call

    def call_at(  # type: ignore[override]
        self, when: float, callback: Any, *arguments: Any, context: Any = None
    ) -> Any:
        call = _Call(callback, arguments, context)
        heapq.heappush(self._timers, (when, next(self._numbers), call))
        return call

    def call_later(  # type: ignore[override]
        self, delay: float, callback: Any, *arguments: Any, context: Any = None
    ) -> Any:
        return self.call_at(self._now + delay, callback, *arguments, context=context)

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if "exception" in context:
            self.errors.append(context["exception"])

    def after(self, seconds: float, callback: Callable[..., object], *arguments: object) -> None:
        """Call it outside any process, so that it happens even if the caller is killed."""
        self.call_at(self._now + seconds, callback, *arguments, context=self._world.context)

    def within(self, process: Process, callback: Callable[..., object], *arguments: object) -> None:
        """Call it as a part of this process."""
        self.call_soon(callback, *arguments, context=process.context)

    def simulate(self, is_over: Callable[[], bool], limit: float) -> None:
        """Run until it is over, something has raised, or the clock would pass the limit."""
        asyncio._set_running_loop(self)
        try:
            while not (self.errors or is_over()) and self._advance(limit):
                self._run_due()
        except Exception as error:
            self.errors.append(error)
        finally:
            self._discard_tasks()
            asyncio._set_running_loop(None)
            self.close()

    def _advance(self, limit: float) -> bool:
        """Move the clock to the next timer, and return whether there was one."""
        while self._timers:
            when, _, call = heapq.heappop(self._timers)
            if not call.is_cancelled:
                self._now = max(self._now, min(when, limit))
                self._due.append(call)
                return when <= limit
        return False

    def _run_due(self) -> None:
        for _ in range(_MAX_CALLS_AT_ONE_TIME):
            if not self._due:
                return
            call = self._due.popleft()
            if not call.is_cancelled and call.context[_PROCESS].is_alive:
                call.context.run(call.callback, *call.arguments)
        raise BusyLoopError

    def _discard_tasks(self) -> None:
        for task in asyncio.all_tasks(self):
            task.get_coro().close()
        waiting._tasks.difference_update([task for task in waiting._tasks if task.get_loop() is self])
