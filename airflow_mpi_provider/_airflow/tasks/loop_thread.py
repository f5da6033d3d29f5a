"""An event loop beside a task's main thread.

Airflow delivers kills and timeouts as signals to the main thread, and wants its own calls made there. So the
loop gets a thread of its own, and the main thread waits and makes those calls for it.
"""

import asyncio
import contextlib
import contextvars
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from airflow_mpi_provider._airflow.compat.names import airflow_errors
from airflow_mpi_provider.exceptions import TrainingJobError

T = TypeVar("T")
_SECONDS_TO_REPORT = 90.0
"""Seconds past ``execution_timeout`` in which a coroutine that knows the deadline may finish its report."""
_SECONDS_TO_UNWIND = 10.0
"""Seconds for which the main thread waits for a coroutine that it has cancelled."""


class TaskKilledError(TrainingJobError):
    """The task was told to stop. Returning normally after that would report a success."""


class LoopThread:
    def __init__(self) -> None:
        self.killed = False
        self._main_thread_calls: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._cancel: Callable[[], object] = lambda: None

    def call_on_main_thread(self, call: Callable[[], object]) -> None:
        """Have the main thread call this."""
        self._main_thread_calls.put(call)

    async def ask_main_thread(self, call: Callable[[], T]) -> T:
        """Have the main thread call this, and return its answer. If cancelled early, no call is made."""
        answer: Future[T] = Future()

        def serve() -> None:
            if answer.set_running_or_notify_cancel():
                try:
                    answer.set_result(call())
                except Exception as error:
                    answer.set_exception(error)

        self.call_on_main_thread(serve)
        return await asyncio.wrap_future(answer)

    def kill(self) -> None:
        """Cancel the coroutine. This is safe to call in a signal handler."""
        self.killed = True
        self._interrupt()

    def check(self) -> None:
        if self.killed:
            raise TaskKilledError("The task was stopped before its job had ended.")

    def run(self, work: Coroutine[Any, Any, T], *, knows_deadline: bool = False) -> T:
        """Run the coroutine to its end.

        :param knows_deadline: it enforces ``execution_timeout`` itself, and may finish its report.
        :raises TaskKilledError: after `kill`, once the coroutine has unwound.
        """
        result: Future[T] = Future()

        async def main() -> T:
            loop = asyncio.get_running_loop()
            task = asyncio.current_task()
            assert task is not None
            self._cancel = lambda: loop.call_soon_threadsafe(task.cancel)
            if self.killed:
                task.cancel()
            return await work

        def serve() -> None:
            try:
                result.set_result(asyncio.run(main()))
            except BaseException as error:
                result.set_exception(error)
            # This wakes the main thread.
            self.call_on_main_thread(lambda: None)

        thread = threading.Thread(target=contextvars.copy_context().run, args=(serve,), daemon=True)
        thread.start()
        try:
            self._wait_for(result, knows_deadline=knows_deadline)
        except BaseException:
            self._interrupt()
            thread.join(_SECONDS_TO_UNWIND)
            raise
        self.check()
        return result.result()

    def _wait_for(self, result: Future[T], *, knows_deadline: bool) -> None:
        try:
            self._serve_calls(result, until=None)
        except airflow_errors.AirflowTaskTimeout:
            if not knows_deadline:
                raise
            has_ended = self._serve_calls(result, until=time.monotonic() + _SECONDS_TO_REPORT)
            if not has_ended:
                raise

    def _serve_calls(self, result: Future[T], until: float | None) -> bool:
        """Make the coroutine's calls until it has ended. Returns False if the time is up before that."""
        while not (result.done() and self._main_thread_calls.empty()):
            if until is not None and time.monotonic() > until:
                return False
            # A signal that lands on another thread is handled only once this one wakes.
            with contextlib.suppress(Empty):
                call = self._main_thread_calls.get(timeout=0.25)
                call()
        return True

    def _interrupt(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._cancel()
