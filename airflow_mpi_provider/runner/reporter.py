"""Who is told about a job while it is supervised, and how often."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from airflow_mpi_provider.job.backend_values import CodeStore, Log
from airflow_mpi_provider.job.stored.status import Outcome, Status
from airflow_mpi_provider.runner.backend import Backend

_LONGEST_PAUSE = 30.0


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
    code_store: CodeStore | None = None
    """Is given large code before a job is created, and is asked for new links to that."""
    redact: Callable[[str], str] = str
    """Hides secrets in output that goes into a failure report."""
    reader: str | None = None
    """Names the log being written, so that a successor can continue it. With None, nothing is saved."""


class Throttle:
    """Limits how often a changing value is written.

    The pause grows with the job's age, so that a short job is shown promptly and a long one costs little.
    """

    __slots__ = ("_began_at", "_shortest_pause", "_written", "_written_at", "due_in")

    def __init__(self, quickest: float) -> None:
        """:param quickest: the shortest pause, in seconds."""
        self._shortest_pause = quickest
        self._began_at = time.monotonic()
        self._written: object = None
        self._written_at = self._began_at
        self.due_in: float | None = None
        """Seconds until a change that is being held back is due."""

    def is_due(self, value: object) -> bool:
        """Whether this value should be written now. This also sets `due_in`."""
        if not self.differs(value):
            self.due_in = None
            return False
        age = self._written_at - self._began_at
        pause = min(_LONGEST_PAUSE, max(self._shortest_pause, age / 4))
        self.due_in = max(0, self._written_at + pause - time.monotonic())
        return self.due_in == 0

    def differs(self, value: object) -> bool:
        return value != self._written

    def done(self, value: object) -> None:
        """Note that this value has been written."""
        self._written = value
        self._written_at = time.monotonic()
        self.due_in = None
