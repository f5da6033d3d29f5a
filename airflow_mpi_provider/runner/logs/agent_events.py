"""Reading the agent's events, from the lead's main log or from the log that holds nothing else."""

import asyncio
import contextlib
import zlib
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace
from typing import get_args

from pydantic import TypeAdapter, ValidationError

from airflow_mpi_provider import _python
from airflow_mpi_provider.agent import channel, events
from airflow_mpi_provider.agent.events import AgentState, Event, PackedOverview, ReturnValue
from airflow_mpi_provider.agent.measures import Overview
from airflow_mpi_provider.agent.output.reports import AGAIN
from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.job.backend_values import LogGoneError, LogQuery
from airflow_mpi_provider.job.stored.status import JobRef
from airflow_mpi_provider.kubernetes.states.snapshot import Pod, Snapshot
from airflow_mpi_provider.runner.backend import Backend
from airflow_mpi_provider.runner.logs.lines import LogLines

WHOLE_END = 1200
"""This many last lines hold the largest return value and the state after it."""
_READ_SECONDS = 10.0
_LAST_READ_TRIES = 5
_ADAPTERS: dict[str, TypeAdapter[Event]] = {kind.__name__: TypeAdapter(kind) for kind in get_args(Event)}
_OVERVIEW = TypeAdapter(Overview)


def unpacked(event: PackedOverview) -> Overview | None:
    """None if it is damaged."""
    try:
        return _OVERVIEW.validate_json(channel.unpack(event))
    except (ValueError, zlib.error):
        return None


class EventLines:
    """The events among the lines of one pod's log."""

    def __init__(self, pod: str) -> None:
        self._assembler = channel.Assembler(pod)
        self.line_start = self._assembler.line_start

    def feed(self, line: str) -> Event | None:
        """The event that this line completes. One of a kind that a later release has added is passed over."""
        received = self._assembler.feed(line)
        if received is None or received.kind not in _ADAPTERS:
            return None
        try:
            return _ADAPTERS[received.kind].validate_json(received.text)
        except ValidationError:
            return None


async def read_events(
    backend: Backend, ref: JobRef, lead: Pod, tail: int, *, follow: bool = False
) -> AsyncGenerator[Event | str, None]:
    """The events at the end of the second log. A lead without Python leaves lines of its output there.

    :raises ClusterError: or `LogGoneError`, if it cannot be read.
    """
    lines = LogLines()
    event_lines = EventLines(lead.name)
    stream = backend.log(ref, lead, LogQuery(channel.CONTAINER, tail=tail, follow=follow))
    async with contextlib.aclosing(stream):
        async for chunk in stream:
            for line in lines.feed(chunk):
                if line.text.startswith(AGAIN):
                    yield line.text
                elif line.text.startswith(event_lines.line_start) and (event := event_lines.feed(line.text)):
                    yield event


class AgentLog:
    """The log of the second container of one job's lead."""

    def __init__(self, backend: Backend, ref: JobRef, take: Callable[[Event | str], None]) -> None:
        self._backend = backend
        self._ref = ref
        self._take = take
        self._follower: asyncio.Task[None] | None = None
        self._followed_uid = ""

    async def read(self, lead: Pod) -> bool:
        """Take the current state, and return whether there was one."""
        if lead.events is None or lead.gone or not lead.main.started_at:
            return False
        has_ended = lead.main.state == "terminated"
        for tries in range(_LAST_READ_TRIES if has_ended else 1):
            try:
                async with _python.timeout(_READ_SECONDS):
                    return await self._read(lead, follow=has_ended and lead.events.state != "terminated")
            except asyncio.TimeoutError:
                return False
            except LogGoneError:
                # The kubelet starts this container after the main one, which may be quick to end.
                if lead.events.started_at:
                    return False
            except ClusterError:
                if not has_ended:
                    return False
            await asyncio.sleep(0.25 * 2**tries)
        return False

    async def _read(self, lead: Pod, *, follow: bool) -> bool:
        for tail in channel.STATE_TAILS:
            has_state = False
            async for event in read_events(self._backend, self._ref, lead, tail, follow=follow):
                if not isinstance(event, ReturnValue):
                    has_state |= isinstance(event, AgentState)
                    self._take(event)
            if has_state:
                return True
        return False

    def follow(self, lead: Pod) -> None:
        if lead.events is None or not lead.events.started_at or lead.uid == self._followed_uid:
            return
        if self._follower:
            self._follower.cancel()
        self._followed_uid = lead.uid
        self._follower = asyncio.create_task(self._follow(lead))

    async def _follow(self, lead: Pod) -> None:
        while True:
            with contextlib.suppress(ClusterError, LogGoneError):
                await self._read(lead, follow=True)
            await asyncio.sleep(5)

    async def close(self) -> None:
        if self._follower:
            self._follower.cancel()
            await asyncio.wait([self._follower])
        del self._take


async def with_agent_state(backend: Backend, snapshot: Snapshot) -> Snapshot:
    """The snapshot with what the agent knows, at the price of one short read."""
    states: list[AgentState] = []

    def take(event: Event | str) -> None:
        if isinstance(event, AgentState):
            states.append(event)

    lead = snapshot.lead
    if lead and not lead.node_lost_at:
        await AgentLog(backend, snapshot.ref, take).read(lead)
    return replace(snapshot, agent=states[-1]) if states else snapshot


def shows_trouble(snapshot: Snapshot) -> bool:
    """Whether the pods suggest that the agent has something to ask or to explain."""
    lead = snapshot.lead
    if lead is None or lead.main.state != "running":
        return False
    if lead.events and lead.events.state == "terminated":
        return True
    if snapshot.record.elasticity:
        return True  # The job's size can change while no pod does.
    return any(pod.node_lost_at or pod.deleted_at or _has_left_early(pod) for pod in snapshot.pods)


def _has_left_early(pod: Pod) -> bool:
    return (pod.finished or pod.main.state == "terminated") and pod.main.message != events.RELEASED
