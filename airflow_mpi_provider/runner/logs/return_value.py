"""Reading a function's return value that was too large for a result."""

import asyncio
import contextlib

from airflow_mpi_provider import _python
from airflow_mpi_provider.agent.events import ReturnValue
from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.job.backend_values import LogGoneError
from airflow_mpi_provider.job.stored.status import JobRef
from airflow_mpi_provider.kubernetes.states.snapshot import Pod
from airflow_mpi_provider.runner.backend import Backend
from airflow_mpi_provider.runner.logs.agent_events import WHOLE_END, read_events
from airflow_mpi_provider.runner.logs.reader import JobLogs
from airflow_mpi_provider.runner.logs.results import ResultsAndMetrics
from airflow_mpi_provider.runner.reporter import Reporter

_READ_SECONDS = 60.0


class _Parts(JobLogs):
    def read_part(self, text: str) -> None:
        self.results.add_part(text)


async def read_return_value(backend: Backend, ref: JobRef, count: int) -> str | None:
    """The packed value, or None if the cluster no longer has it.

    :param count: the number of parts in which the function has printed it.
    :raises ClusterError: if the cluster may have it, but the log cannot be read now.
    """
    snapshot = await backend.read(ref)
    lead = snapshot.lead
    logs = _Parts(backend, snapshot, Reporter(), ResultsAndMetrics(), {}, lambda _: None)
    are_events_read = True
    try:
        if lead and lead.events:
            try:
                async with _python.timeout(_READ_SECONDS):
                    if packed := await _from_events(backend, ref, lead, logs):
                        return packed
            except (ClusterError, asyncio.TimeoutError):
                are_events_read = False
        is_read = await logs.catch_up(snapshot, last=True) and are_events_read
    finally:
        await logs.close()
    packed = logs.results.joined_parts(count)
    if packed is None and not is_read:
        raise ClusterError(f"Job {ref.name} succeeded, but the log with its return value cannot be read.")
    return packed


async def _from_events(backend: Backend, ref: JobRef, lead: Pod, logs: JobLogs) -> str | None:
    """The value that the agent has sent. A lead without Python leaves its parts, which ``logs`` then gets."""
    is_still_written = lead.events is not None and lead.events.state == "running"
    with contextlib.suppress(LogGoneError):
        async for event in read_events(backend, ref, lead, WHOLE_END, follow=is_still_written):
            if isinstance(event, ReturnValue):
                return event.packed
            logs.take_event(event)
    return None
