"""`host.Volume` for a real folder. Each task has a thread, since a call to a volume may never return."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from pathlib import Path
from typing import Callable

from .. import messages
from .answers import Outcome
from .training_folder import COPY_SECONDS, TrainingFolder

ANSWER_SECONDS = 90.0
"""A volume that takes longer for one task is taken to hang. An NFS server's restart can take this long."""


class RealVolume:
    def __init__(self, training_folder: str) -> None:
        self._path = Path(training_folder)
        self._cancellations: set[threading.Event] = set()
        """One for each task that is under way."""

    async def do(self, task: str, argument: str) -> Outcome:
        cancelled = threading.Event()
        folder = TrainingFolder(self._path, cancelled)
        work: dict[str, Callable[[], Outcome]] = {
            messages.WRITE_MARK: lambda: folder.write_mark(argument),
            messages.FIND_MARK: lambda: folder.find_mark(argument),
            messages.NOTE_TRAINER: folder.note_trainer,
            messages.SET_ASIDE: folder.set_aside,
            messages.SURVEY: folder.survey,
            messages.SURVEY_AFTER_RUN: folder.survey,
        }
        seconds = ANSWER_SECONDS + (COPY_SECONDS if task == messages.SET_ASIDE else 0)
        self._cancellations.add(cancelled)
        try:
            return await asyncio.wait_for(_in_thread(work[task]), seconds)
        except asyncio.TimeoutError:
            return Outcome(has_timed_out=True)
        finally:
            cancelled.set()
            self._cancellations.discard(cancelled)

    def cancel(self) -> None:
        for cancelled in self._cancellations:
            cancelled.set()


async def _in_thread(work: Callable[[], Outcome]) -> Outcome:
    """The loop's own executor writes the log, so none of its threads may be left waiting for a volume."""
    loop = asyncio.get_running_loop()
    result: asyncio.Future[Outcome] = loop.create_future()

    def finish(outcome: Outcome) -> None:
        if not result.done():
            result.set_result(outcome)

    def run() -> None:
        try:
            outcome = work()
        except Exception as error:  # Nothing that the program has left on the volume may end the agent.
            outcome = Outcome(error=f"{type(error).__name__}: {error}")
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(finish, outcome)

    threading.Thread(target=run, daemon=True).start()
    return await result
