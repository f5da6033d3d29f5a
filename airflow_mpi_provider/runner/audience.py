"""Who is told about a job while it is supervised."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from airflow_mpi_provider.backends.base import Say
from airflow_mpi_provider.lifecycle.outcome import Status


def _nothing(_: str) -> None:
    pass


@dataclass(frozen=True, slots=True)
class Audience:
    say: Say = _nothing
    warn: Say = _nothing
    output: Callable[[list[str]], None] | None = None
    """Takes the job's output. Without it, the log is read only for results, silence and diagnosis."""
    publish: Callable[[Status], Awaitable[None]] | None = None
    """Takes the status at every change of state, and at a measured pace in between."""
    redact: Callable[[str], str] = str
    """Hides secrets in output that goes into a failure report."""
    reader: str | None = None
    """Names the log being written, so that a successor can continue it. With None, nothing is saved."""
