"""Until when a job's pods were setting up. Their silence during that time is no stall.

The answer is read from the start of each pod's log, so it is the same for every supervisor.
"""

import asyncio
import contextlib

from airflow_mpi_provider import _python
from airflow_mpi_provider.agent import channel
from airflow_mpi_provider.agent.output.lines import BEGIN, PROGRAM_START
from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.job.backend_values import LogGoneError, LogQuery
from airflow_mpi_provider.job.spec.job import DEFAULT_START_LIMIT
from airflow_mpi_provider.job.stored.status import JobRef
from airflow_mpi_provider.kubernetes.states.snapshot import Pod, Snapshot
from airflow_mpi_provider.runner.backend import Backend
from airflow_mpi_provider.runner.logs.lines import LogLines, unix_time

_READ_SECONDS = 10.0
_MOST_ENTRYPOINT_LINES = 200
"""An image's ENTRYPOINT may print this many lines before our script does."""


class SetUp:
    def __init__(self, backend: Backend) -> None:
        self.lasted_until = 0.0
        """The latest time at which a pod is known to have been setting up."""
        self._backend = backend
        self._finished: set[str] = set()
        """The uids of the pods whose logs need not be read again."""

    async def look(self, snapshot: Snapshot) -> bool:
        """Bring `lasted_until` up to date, and return whether that worked."""
        now = self._backend.now()
        for pod in snapshot.pods:
            if pod.uid in self._finished or not _may_be_setting_up(pod, snapshot, now):
                continue
            try:
                async with _python.timeout(_READ_SECONDS):
                    ended_at = await self._ended_at(snapshot.ref, pod)
            except (ClusterError, LogGoneError, asyncio.TimeoutError):
                return False
            if ended_at is None:
                self.lasted_until = now
                break
            self.lasted_until = max(self.lasted_until, ended_at)
            self._finished.add(pod.uid)
        return True

    async def _ended_at(self, ref: JobRef, pod: Pod) -> float | None:
        """When the pod's set-up ended, or None if it goes on.

        A log that shows no set-up gives the pod's start. It has been rotated, or our script does not run.
        """
        # An agent that sends events keeps the stall limit itself, and tells when its ranks start.
        ends = (PROGRAM_START, channel.line_start(pod.name))
        lines = LogLines()
        has_begun = False
        earlier_lines = 0
        stream = self._backend.log(ref, pod, LogQuery())
        async with contextlib.aclosing(stream):
            async for chunk in stream:
                for line in lines.feed(chunk):
                    if line.text.startswith(ends):
                        return unix_time(line.timestamp)
                    has_begun |= line.text == BEGIN
                    earlier_lines += not has_begun
                if earlier_lines > _MOST_ENTRYPOINT_LINES:
                    return pod.main.started_at
        is_about_to_begin = pod.wrapped and not earlier_lines
        return None if has_begun or is_about_to_begin else pod.main.started_at


def _may_be_setting_up(pod: Pod, snapshot: Snapshot, now: float) -> bool:
    if pod.gone or pod.main.state != "running" or pod.main.started_at is None:
        return False
    if not pod.wrapped and pod.role not in snapshot.roles.deciding:
        return False  # Its lead waits for it, within the start limit.
    # A set-up that hangs has to end too, even if the job has no start limit.
    return now < pod.main.started_at + (snapshot.record.limits.start or DEFAULT_START_LIMIT)
