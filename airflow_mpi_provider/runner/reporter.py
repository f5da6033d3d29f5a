"""Who is told about a job while it is supervised, and how often."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from airflow_mpi_provider.job.backend_values import Log
from airflow_mpi_provider.job.stored.status import Outcome, Status
from airflow_mpi_provider.runner.backend import Backend

_SLOWEST = 30.0


def _nothing(_: str) -> None:
    pass


@dataclass(frozen=True, slots=True)
class Reporter:
    info: Log = _nothing
    warn: Log = _nothing
    output: Callable[[list[str]], None] | None = None
    """Takes the job's output. Without it, the log is read only for results, silence and diagnosis."""
    traceback: Callable[[list[str]], None] | None = None
    """Takes the lines of the output that are a Python traceback, if they are to stand out."""
    fold: Callable[[str | None], None] | None = None
    """Begins a group of lines with this title, or with None ends it, where groups can be folded."""
    publish: Callable[[Status], Awaitable[None]] | None = None
    """Takes the status at every change of state, and at a limited rate in between."""
    on_success: Callable[[Backend, Outcome], Awaitable[None]] | None = None
    """Called while the job's pods still have their logs."""
    redact: Callable[[str], str] = str
    """Hides secrets in output that goes into a failure report."""
    reader: str | None = None
    """Names the log being written, so that a successor can continue it. With None, nothing is saved."""


class Throttle:
    """The pause grows with the job's age, so a short job looks live and a long one costs little."""

    __slots__ = ("_began", "_done", "_done_at", "_quickest", "due_in")

    def __init__(self, quickest: float) -> None:
        self._quickest = quickest
        self._began = self._done_at = time.monotonic()
        self._done: object = None
        self.due_in: float | None = None
        """Seconds until a change that is being held back is due."""

    def is_due(self, value: object) -> bool:
        pause = min(_SLOWEST, max(self._quickest, (self._done_at - self._began) / 4))
        self.due_in = max(0, self._done_at + pause - time.monotonic()) if self.differs(value) else None
        return self.due_in == 0

    def differs(self, value: object) -> bool:
        return value != self._done

    def done(self, value: object) -> None:
        self._done, self._done_at, self.due_in = value, time.monotonic(), None
