"""The overviews of a job's ranks as they come, for anyone who may read its logs. Nothing is changed."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from airflow_mpi_provider.agent import events
from airflow_mpi_provider.agent.events import AgentState, Event, PackedOverview
from airflow_mpi_provider.agent.measures import Overview
from airflow_mpi_provider.exceptions import ClusterError, InvalidJobError, JobFailedError
from airflow_mpi_provider.job.backend_values import LogGoneError
from airflow_mpi_provider.job.stored.status import JobRef, State, Status
from airflow_mpi_provider.kubernetes.states.snapshot import Pod, Snapshot
from airflow_mpi_provider.local.find import LocalLead
from airflow_mpi_provider.runner.backend import Cluster
from airflow_mpi_provider.runner.follow import Address, locate
from airflow_mpi_provider.runner.logs import format_1
from airflow_mpi_provider.runner.logs.agent_events import EventLines, read_events, unpacked
from airflow_mpi_provider.runner.reporter import Reporter
from airflow_mpi_provider.runner.supervise import current_status

_TAILS = (8, 128)
"""The first number of last lines holds a usual overview with its state, and the second the largest."""
_SILENT_SECONDS = 45.0
"""A lead repeats its state well within this time."""
_RETRY_SECONDS = 2.0
_FILE_SECONDS = 0.2
_PHASES = {
    events.WAITING: "waiting for its workers",
    events.RUNNING: "running",
    events.RESTARTING: "restarting",
    events.ENDED: "ended",
}


@dataclass(frozen=True)
class View:
    name: str
    state: str
    """In words."""
    overview: Overview | None = None
    restarts: int = 0
    is_final: bool = False
    """The job has ended, and no other view follows."""
    is_about_to_change: bool = False
    """The ranks have just started, and their first overview is on its way."""


class _Lead:
    """What one lead's events have shown. It writes its state after each overview."""

    def __init__(self, name: str) -> None:
        self.overview: Overview | None = None
        self.state: AgentState | None = None
        self._name = name

    def take(self, event: Event | str | None) -> View | None:
        if isinstance(event, PackedOverview):
            self.overview = unpacked(event) or self.overview
        elif isinstance(event, AgentState):
            self.state = event
            return self.view
        return None

    @property
    def view(self) -> View | None:
        state = self.state
        if state is None:
            return None
        started_at = state.tally.resumed_at
        is_running = state.phase == events.RUNNING
        is_of_this_run = self.overview is not None and self.overview.at >= started_at
        overview = self.overview if is_of_this_run else None
        phase = "stopping" if is_running and state.verdict else _PHASES.get(state.phase, state.phase)
        is_about_to_change = is_running and overview is None and state.at < started_at + 10
        return View(self._name, phase, overview, state.restarts, is_about_to_change=is_about_to_change)


async def watch_locally(name: str, lead: LocalLead) -> AsyncGenerator[View, None]:
    known = _Lead(name)
    last_text = None
    while lead.folder.path.exists():
        text = ""
        with contextlib.suppress(FileNotFoundError):
            text = lead.folder.events.read_text()
        if text != last_text:
            last_text = text
            lines = EventLines(lead.pod)
            for line in text.splitlines():
                known.take(lines.feed(line))
            if known.state and known.state.phase == events.ENDED:
                break
            yield known.view or View(name, "starting")
        await asyncio.sleep(_FILE_SECONDS)
    yield View(name, "ended", known.overview, known.state.restarts if known.state else 0, is_final=True)


async def watch_in_cluster(backend: Cluster, ref: JobRef) -> AsyncGenerator[View, None]:
    """It follows the job through new leads and new attempts.

    :raises InvalidJobError: if no agent measures this job.
    """
    while True:
        snapshot = await backend.read(ref)
        _check_agent(snapshot)
        lead = snapshot.lead
        last = None
        if lead and lead.main.state == "running" and not snapshot.outcome:
            async for last in _views_of_lead(backend, ref, lead):
                yield last
        if (newest := await _newest_attempt(backend, ref)) != ref:
            ref = newest
            continue
        status = await current_status(backend, ref, Reporter())
        yield _view_of_status(status, last)
        if status.state.terminal and not status.will_restart:
            return
        await asyncio.sleep(_RETRY_SECONDS)


async def _newest_attempt(backend: Cluster, ref: JobRef) -> JobRef:
    with contextlib.suppress(JobFailedError):
        return await locate(backend, Address(name=ref.name, namespace=ref.namespace)) or ref
    return ref


def _check_agent(snapshot: Snapshot) -> None:
    if snapshot.root and (not snapshot.record.agent or format_1.is_used_by(snapshot.record)):
        raise InvalidJobError(
            f"No agent measures the ranks of job {snapshot.ref.name}. It is a manifest that runs as written, "
            "its pods have different images, or an earlier release has made it."
        )


def _view_of_status(status: Status, last: View | None) -> View:
    words = status.state.value.lower()
    if status.reason:
        words += f": {status.reason}"
    elif status.state is State.RUNNING and last is None:
        words += ", and no agent has reported; one starts after setup, if the image has Python 3.8 or later"
    is_final = status.state.terminal and not status.will_restart
    overview = None
    if is_final:
        overview = last.overview if last and last.overview else status.overview
    return View(status.job.name, words, overview, status.restarts, is_final)


async def _views_of_lead(backend: Cluster, ref: JobRef, lead: Pod) -> AsyncGenerator[View, None]:
    """Ends when the lead does, or can no longer be heard."""
    known = _Lead(ref.name)
    with contextlib.suppress(ClusterError, LogGoneError, asyncio.TimeoutError):
        for tail in _TAILS:
            await asyncio.wait_for(_read_tail(backend, ref, lead, tail, known), _SILENT_SECONDS)
            if known.overview:
                break
        if known.view is None or known.state is None or known.state.phase == events.ENDED:
            return
        yield known.view
        shown = known.state.number
        async with contextlib.aclosing(read_events(backend, ref, lead, tail, follow=True)) as stream:
            while event := await asyncio.wait_for(anext(stream, None), _SILENT_SECONDS):
                view = known.take(event)
                if view and known.state.number > shown:
                    yield view


async def _read_tail(backend: Cluster, ref: JobRef, lead: Pod, tail: int, known: _Lead) -> None:
    async for event in read_events(backend, ref, lead, tail):
        known.take(event)
