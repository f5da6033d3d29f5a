"""The job's state as the lead tells it to Airflow.

Every state goes to the log of the pod's second container, whose last lines are thus enough for any reader.
A change of the job's course also goes to the main log, where a reader that follows the output finds it.
The overview of the ranks goes to the second log whole, for `airflow-mpi top`, and now and then to the main
log as a summary, for the page.
"""

from __future__ import annotations

import asyncio
import json
import math
from dataclasses import replace
from typing import Sequence

from . import channel, events
from .budget import Budget
from .console import Console
from .events import AgentState, Fault, Hang, LogEntry, ReturnValue, Saves, TrainerLog, Verdict, VolumeMark
from .host import LeadHost
from .job import Job
from .measures import Overview, with_new_stragglers
from .monitor import Monitor
from .output.lines import PROGRAM_START
from .output.progress import Progress
from .output.reports import AGAIN
from .readings import Logged
from .waiting import background, now

_FIRST_OVERVIEW_SECONDS = 1.25
"""By then the pods' first readings of a run have arrived."""
_SUMMARY_SECONDS = (5.0, 60.0)
"""The time between summaries grows with the lead's age, from the first of these to the second."""
_REPEAT_SECONDS = 15.0
"""The state is repeated this often, since the kubelet rotates the second log too."""
_MAX_FAULTS = 20
_MAX_LEFT = 256
_MAX_REASON = 700
_MAX_LOG_ENTRIES = 64
_HIDDEN_GPUS = "time_limits.idle cannot stop this job while nvidia-smi cannot read the use of all its GPUs."


class Publisher:
    def __init__(
        self, job: Job, host: LeadHost, console: Console, progress: Progress, monitor: Monitor
    ) -> None:
        self.state = AgentState(
            events.WAITING,
            pod=host.identity.pod,
            restarts=job.budget.restarts,
            uncounted=job.budget.uncounted,
        )
        self._job = job
        self._host = host
        self._console = console
        self._progress = progress
        self._repeating: asyncio.Future[None] | None = None
        self._published_at = now()
        self._monitor = monitor
        self._encoded_overview = b""
        self._overview: Overview | None = None
        self._has_new_overview = False
        """The main log has no summary of it."""
        self._began_at = now()
        self._summary_due_at = now()

    @property
    def budget(self) -> Budget:
        return self._job.budget._replace(restarts=self.state.restarts, uncounted=self.state.uncounted)

    def inherit(self, state: AgentState) -> None:
        self.state = replace(state, pod=self.state.pod, number=max(state.number, self.state.number))
        self._monitor.log.usage = state.usage
        self.publish()

    def start(self) -> None:
        self.publish()
        self._start_repeating()

    def _start_repeating(self) -> None:
        if self._repeating:
            self._repeating.cancel()
        self._repeating = background(self._repeat())

    def resume(self, saves: Saves, vacant: int) -> None:
        """The ranks start, for the first time or after a fault.

        :param vacant: how many positions the run goes without.
        """
        self._note_vacancies(vacant)
        state = replace(self.state, phase=events.RUNNING, hang=None, failed_checks=0, saves=saves)
        # While a position is vacant, Airflow may still have to ask for a pod's successor.
        state = replace(state, vacant_in_run=vacant, replace=state.replace if vacant else ())
        moment = self._host.unix_time()
        if state.started_at is None:
            state = replace(state, started_at=moment)
        else:
            fault = replace(state.faults[-1], resumed_at=moment)
            state = replace(
                state,
                restarts=state.restarts + 1,
                uncounted=state.uncounted + (not fault.is_counted),
                faults=(*state.faults[:-1], fault),
                lost_seconds=state.lost_seconds + moment - fault.began_at,
            )
        self.state = state
        if self._job.alone:
            self._console.write(f"{PROGRAM_START}\n".encode())
        self.publish()
        self._start_repeating()

    def fail(self, verdict: Verdict, failed_at: float) -> None:
        """The ranks are about to be stopped, and will not start again."""
        self.state = replace(
            self.state, verdict=self._in_unix_time(verdict), failed_at=self._unix_time(failed_at)
        )
        self.publish()

    def withdraw_failure(self) -> None:
        """The failure that was told has turned out to allow a restart."""
        if self.state.verdict:
            self.state = replace(self.state, verdict=None, failed_at=None)
            self.publish()

    def fault(self, verdict: Verdict, noticed_at: float) -> Fault:
        """The record of a verdict on the current run, in case the ranks start again."""
        resumed_at = self.state.tally.resumed_at
        began_at = self._unix_time(
            noticed_at if verdict.began_at is None else min(verdict.began_at, noticed_at)
        )
        return Fault(
            cause=verdict.cause,
            reason=verdict.reason[:_MAX_REASON],
            restart=self.state.restarts,
            began_at=max(began_at, resumed_at),
            at=self._unix_time(noticed_at),
            is_counted=self.budget.counts(verdict.cause, began_at - resumed_at, self.state.saves),
            uncounted=self.state.uncounted,
            vacant_in_run=self.state.vacant_in_run,
        )

    def resize(self, vacant: int) -> None:
        """The run that has begun starts its ranks a second time, without this many positions."""
        if vacant != self.state.vacant_in_run:
            self._note_vacancies(vacant)
            self.state = replace(self.state, vacant_in_run=vacant)
            self.publish()

    def _note_vacancies(self, count: int) -> None:
        if self._job.optional_workers:
            vacancies = self.state.vacancies.changed_to(count, self._host.unix_time())
            self.state = replace(self.state, vacancies=vacancies)

    def restart(self, fault: Fault, vacant: int) -> None:
        """The ranks have been stopped, and will start again.

        :param vacant: how many positions have no worker now.
        """
        self._note_vacancies(vacant)
        faults = (*self.state.faults, fault)[-_MAX_FAULTS:]
        self.state = replace(self.state, phase=events.RESTARTING, faults=faults, verdict=None, failed_at=None)
        self.publish()

    def note_left(self, pod: str, *, needs_successor: bool) -> None:
        self.state = replace(self.state, left=(*self.state.left, pod)[-_MAX_LEFT:])
        if needs_successor:
            self.state = replace(self.state, replace=(*self.state.replace, pod)[-_MAX_LEFT:])

    def note_faulty(self, nodes: Sequence[str], *, is_failed_check: bool) -> None:
        """:param is_failed_check: this delays the start of the ranks, which may happen only so often."""
        self.state = replace(
            self.state,
            faulty_nodes=tuple(dict.fromkeys((*self.state.faulty_nodes, *nodes)))[-_MAX_LEFT:],
            failed_checks=self.state.failed_checks + is_failed_check,
        )

    def note_hang(self, hang: Hang | None) -> None:
        if hang != self.state.hang:
            self.state = replace(self.state, hang=hang)
            self.publish()

    def note_new_checkpoint(self) -> None:
        self.state = replace(self.state, saves=Saves.NEW)
        self.publish()

    def note_volume_mark(self, mark: VolumeMark) -> None:
        self.state = replace(self.state, volume_mark=mark)

    def note_stuck(self, pods: Sequence[str]) -> None:
        self.state = replace(self.state, stuck=tuple(pods[:_MAX_LEFT]))

    def add_logged(self, logged: Sequence[Logged]) -> None:
        """Take what Hugging Face's Trainer has logged. The program prints no line that would make a curve."""
        moment = self._host.unix_time()
        entries = [
            LogEntry(moment - each.seconds_ago, self._progress.add_logged(each.values)) for each in logged
        ]
        entries = [entry for entry in entries if entry.metrics]
        if entries and not self._job.alone:
            stride = math.ceil(len(entries) / _MAX_LOG_ENTRIES)
            self._console.write(self._encoded(TrainerLog(tuple(entries[::-stride][::-1]))))

    def end(self, verdict: Verdict | None) -> None:
        if self._repeating:
            self._repeating.cancel()
        if verdict:
            verdict = self._in_unix_time(verdict)
        if verdict and verdict.cause == events.DISRUPTION:
            # A worker has turned out to be lost since before the failure.
            self.state = replace(self.state, failed_at=None)
        self.state = replace(self.state, phase=events.ENDED, replace=(), verdict=verdict)
        if self._job.alone:
            self._repeat_result()
            return
        self._take_overview()
        text = self._encoded_summary() + self._encoded_state()
        self._console.write(text)
        packed = self._progress.reports.return_value()
        if packed and verdict and verdict.cause == events.SUCCESS:
            text = self._encoded(ReturnValue(packed)) + text
        self._host.write_state(text)

    def _repeat_result(self) -> None:
        """A pod that is alone sends no events, and log rotation may have taken its result."""
        result = self._progress.reports.result
        if result is not None:
            text = json.dumps(result, ensure_ascii=False, separators=(",", ":"))
            self._console.write(f"{AGAIN}::result::{text}\n".encode())

    def publish(self) -> None:
        if self._job.alone:
            return
        text = self._encoded_state()
        self._host.write_state(self._encoded_overview + text)
        self._console.write(self._encoded_summary() + text if self._has_new_overview else text)

    def _encoded(self, event: events.Event) -> bytes:
        return channel.encode(event, self._host.identity.pod)

    def _encoded_summary(self) -> bytes:
        if self._overview is None:
            return b""
        self._has_new_overview = False
        shortest, longest = _SUMMARY_SECONDS
        self._summary_due_at = now() + max(shortest, min(longest, (now() - self._began_at) / 4))
        summary = replace(self._overview.summary(), history=self._monitor.log.history)
        return self._encoded(channel.pack(summary))

    def _take_overview(self) -> bool:
        """Returns whether there is a new one."""
        overview = self._monitor.take_overview()
        if overview is None:
            return False
        self._overview = overview
        self._has_new_overview = True
        self._encoded_overview = self._encoded(channel.pack(overview))
        stragglers = with_new_stragglers(self.state.stragglers, overview.stragglers)
        self.state = replace(self.state, stragglers=stragglers)
        return True

    def _encoded_state(self) -> bytes:
        reports = self._progress.reports
        verdict = self.state.verdict
        self._progress.has_new_reports = False
        self._published_at = now()
        self.state = replace(
            self.state,
            number=self.state.number + 1,
            at=max(self._host.unix_time(), self.state.at),
            result=reports.result,
            metrics=dict(reports.metrics),
            usage=self._monitor.log.usage,
            memory_peaks=self._monitor.memory_peaks(verdict.nodes if verdict else ()),
        )
        return self._encoded(self.state)

    async def _repeat(self) -> None:
        await asyncio.sleep(_FIRST_OVERVIEW_SECONDS)
        while not self._job.alone:
            self._publish_news()
            await asyncio.sleep(self._job.reading_seconds)

    def _publish_news(self) -> None:
        earlier = self.state
        has_overview = self._take_overview()
        if self._job.idle_limit and self._monitor.hides_idleness:
            self.state = replace(self.state, warnings=(_HIDDEN_GPUS,))
        if (self.state.stragglers, self.state.warnings) != (earlier.stragglers, earlier.warnings):
            self.publish()
        elif has_overview or self._progress.has_new_reports or now() > self._published_at + _REPEAT_SECONDS:
            self._host.write_state(self._encoded_overview + self._encoded_state())
        if self._has_new_overview and now() >= self._summary_due_at:
            self._console.write(self._encoded_summary())

    def _in_unix_time(self, verdict: Verdict) -> Verdict:
        if verdict.began_at is None:
            return verdict
        return replace(verdict, began_at=self._unix_time(verdict.began_at))

    def _unix_time(self, moment: float) -> float:
        return self._host.unix_time() - (now() - moment)
