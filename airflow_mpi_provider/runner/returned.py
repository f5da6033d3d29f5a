"""A function's return value that is too large for an annotation, and waits in the lead's log."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from airflow_mpi_provider.backends.base import Backend
from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.lifecycle.outcome import Outcome
from airflow_mpi_provider.lifecycle.reports import PART, Reports
from airflow_mpi_provider.lifecycle.snapshot import JobRef
from airflow_mpi_provider.runner.audience import Audience
from airflow_mpi_provider.runner.logs import JobLogs

_MAX_PARTS = 1000
_MAX_PART_LENGTH = 4096


@dataclass(frozen=True, slots=True, kw_only=True)
class Caller(Audience):
    collect: Callable[[Backend, Outcome], Awaitable[None]]
    """Called after a success, while the job's pods still have their logs."""


class _Parts(JobLogs):
    found: dict[str, str]

    def read_report(self, text: str, timestamp: bytes) -> None:
        number, _, part = text.partition(PART)[2].partition(" ")
        if number in self.found:
            self.found[number] = part[:_MAX_PART_LENGTH]


async def read_parts(backend: Backend, ref: JobRef, count: int) -> str | None:
    """The parts put together, or None if the cluster no longer has them all.

    :raises ClusterError: if it may have them, but the log cannot be read now.
    """
    snapshot = await backend.read(ref)
    logs = _Parts(backend, ref, Audience(), Reports(), {}, lambda: None)
    logs.found = dict.fromkeys(map(str, range(min(count, _MAX_PARTS))), "")
    read = await logs.catch_up(snapshot, last=True)
    await logs.close()
    if all(logs.found.values()):
        return "".join(logs.found.values())
    if not read:
        raise ClusterError(f"Job {ref.name} succeeded, but the log with its return value cannot be read.")
    return None
