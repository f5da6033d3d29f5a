"""The pod's Python processes, from their probes' reports: which are ranks, and what the lead must know."""

from __future__ import annotations

import functools
import math
import re
import time
from typing import Callable, Iterator, NamedTuple, Sequence

from .. import facts, hangs
from ..facts import Place, Rendezvous
from .activity import Activity
from .probe_reports import Report, pids_in, read_report, remove_report
from .process_table import read_process
from .stacks import KnownLines, Source

_FRESH_SECONDS = 2.0
"""A probe that has been silent for longer cannot run, because the GIL is held or the process is stopped."""
_STILL_SECONDS = 1.0
_BLOCKED_SECONDS = 3.0
_HANDLED_SECONDS = 5.0
"""A script that has outlived a Python's exception for this long has dealt with it."""
_STOPPED = r"[\w.]*(?:SignalException|KeyboardInterrupt)"


class Wrapper(NamedTuple):
    label: str
    program: int
    """The id of the process that it has started."""
    output: str
    """What that process's standard output is."""
    is_running: bool


class Probed:
    def __init__(
        self, pid: int, report: Report, wrapper: Wrapper, ancestor: Probed | None, lines: KnownLines
    ) -> None:
        self.pid = pid
        self.report = report
        self.wrapper = wrapper
        self.ancestor = ancestor
        self.source = Source(pid, report.folder)
        self.activity = Activity(functools.partial(lines.frames, self.source))
        self.activity.add(report)
        self.ended_at: float | None = None
        self.is_superseded = False
        """Its rank has gone on to another program."""
        self.told: facts.Process | None = None
        self.waits_at: tuple[float, bool] | None = None
        """When it last moved, and whether it waits where it has been since."""

    @property
    def is_first(self) -> bool:
        """No other Python stands between it and its wrapper."""
        return not self.report.ancestor

    @property
    def launched_as(self) -> tuple[int, int] | None:
        """Its rank and the local size, if a launcher has started this very process."""
        is_inherited = self.ancestor is not None and self.ancestor.report.launched_as is not None
        return None if is_inherited else self.report.launched_as

    @property
    def rank(self) -> int | None:
        if self.report.is_launcher:
            return None
        if self.launched_as:
            return self.launched_as[0]
        return int(self.wrapper.label) if self.is_first and self.wrapper.label.isdigit() else None

    @property
    def is_nested(self) -> bool:
        """If it is a rank, it has no wrapper of its own."""
        return self.rank is None or not self.is_first

    @property
    def may_be_step(self) -> bool:
        is_below_launcher = self.ancestor is not None and self.ancestor.report.is_launcher
        is_program = self.pid == self.wrapper.program
        return not (self.wrapper.label.isdigit() or self.launched_as or is_below_launcher or is_program)

    @property
    def has_trained(self) -> bool:
        return self.report.has_joined or self.report.steps > 0

    @property
    def has_failed_launch(self) -> bool:
        """A script may stop a launcher on purpose, as one that serves a model in the background."""
        exception = self.report.exception
        is_part = self.report.is_launcher or (self.launched_as is not None and not self.is_first)
        return is_part and bool(exception) and not re.match(_STOPPED, exception[-1])

    @property
    def group(self) -> Rendezvous | None:
        report = self.report
        if report.rendezvous:
            return Rendezvous(*report.rendezvous)
        return Rendezvous(report.group_rank, report.group_size or 0, "") if report.is_in_group else None

    @property
    def is_current(self) -> bool:
        if self.ended_at is None:
            return time.monotonic() < self.report.at + _FRESH_SECONDS
        return bool(self.report.stack) and self.report.at > self.report.moved_at + _STILL_SECONDS


class ProbedProcesses:
    def __init__(
        self,
        folder: str,
        secret_mounts: Sequence[str],
        wrapper_of: Callable[[int], Wrapper | None],
        tell: Callable[[facts.Process], None],
    ) -> None:
        """It serves one run, and removes the reports of earlier ones."""
        self.stepped_at: float | None = None
        """When an optimizer last made a step, in any process."""
        self.trainer: Probed | None = None
        """The process in which Hugging Face's Trainer runs or last ran as the first of its group."""
        self._folder = folder
        self._lines = KnownLines(secret_mounts)
        self._secret_mounts = secret_mounts
        self._wrapper_of = wrapper_of
        self._tell = tell
        self._processes: dict[int, Probed] = {}
        self._last_starts: dict[int, float] = {}
        """When each wrapper's program last started a Python."""
        self._failed_launches: dict[int, float] = {}
        """When the last launcher below a wrapper, or one of its ranks, died of an exception."""
        for pid in pids_in(folder):
            remove_report(folder, pid)

    def read(self) -> None:
        """Read all reports, and tell what has changed."""
        reports = {}
        ended = set()
        for pid in pids_in(self._folder):
            # A process writes its last report before it ends, so this order misses none.
            if read_process(pid) is None:
                ended.add(pid)
            if report := read_report(self._folder, pid):
                reports[pid] = report
        for pid in list(reports):
            self._take(pid, reports)
        for pid in ended:
            remove_report(self._folder, pid)
            if process := self._processes.get(pid):
                process.ended_at = time.monotonic()
                if process.has_failed_launch:
                    self._failed_launches[process.report.wrapper] = process.report.at
        for process in self._processes.values():
            self._note_start(process)
        for process in list(self._processes.values()):
            if process.is_first and process.ended_at is not None:
                process.is_superseded = process.report.at < self._last_starts[process.report.wrapper]
            self._tell_of(process)
            if process.ended_at is not None and not self._is_still_of_use(process):
                del self._processes[process.pid]

    def _take(self, pid: int, reports: dict[int, Report]) -> None:
        """A process is taken after its ancestor."""
        report = reports.pop(pid, None)
        if report is None:
            return
        self._take(report.ancestor, reports)
        known = self._processes.get(pid)
        if known and known.ended_at is None:
            known.report = report
            known.activity.add(report)
        elif wrapper := self._wrapper_of(report.wrapper):
            process = Probed(pid, report, wrapper, self._processes.get(report.ancestor), self._lines)
            self._processes[pid] = process
        if pid in self._processes:
            self._note_progress(self._processes[pid])

    def _note_progress(self, process: Probed) -> None:
        if process.report.steps:
            self.stepped_at = max(self.stepped_at or 0, process.report.stepped_at)
        if process.report.trainer and (self.trainer is None or self.trainer.ended_at is not None):
            self.trainer = process

    def _note_start(self, process: Probed) -> None:
        report = process.report
        if process.is_first:
            self._last_starts[report.wrapper] = max(
                report.started_at, self._last_starts.get(report.wrapper, 0)
            )
        is_new_launch = report.started_at > self._failed_launches.get(report.wrapper, math.inf)
        if is_new_launch and (report.is_launcher or process.launched_as):
            del self._failed_launches[report.wrapper]

    def _first_below(self, wrapper: int) -> list[Probed]:
        return [each for each in self._processes.values() if each.report.wrapper == wrapper and each.is_first]

    @staticmethod
    def _is_still_of_use(ended: Probed) -> bool:
        """A rank's last Python may yet explain that rank's exit, or a time-out."""
        if ended.is_first:
            return not ended.is_superseded
        return ended.report.is_in_group or ended.launched_as is not None

    def _tell_of(self, process: Probed) -> None:
        report = process.report
        fact = facts.Process(
            pid=process.pid,
            label=process.wrapper.label,
            rank=process.rank,
            family=report.ancestor or process.pid,
            program=report.program,
            is_launcher=report.is_launcher,
            launched_ranks=process.launched_as[1] if process.launched_as else None,
            may_be_step=process.may_be_step,
            has_joined=report.has_joined,
            is_in_group=report.is_in_group,
            group_rank=report.group_rank,
            group_size=report.group_size,
            largest_group=report.largest_group,
            has_stepped=report.steps > 0,
            alone=report.alone,
            has_other_collectives=report.has_other_collectives,
            is_blocked=self._is_blocked(process),
            exception=report.exception if self._may_explain_exit(process) else (),
            has_ended=process.ended_at is not None,
        )
        has_facts = process.has_trained or report.alone or report.has_other_collectives
        is_notable = has_facts or fact.is_launcher or fact.is_blocked or fact.exception
        if fact != process.told and (process.told or is_notable):
            process.told = fact
            self._tell(fact)

    def _may_explain_exit(self, process: Probed) -> bool:
        if process.is_superseded or not (process.is_first or process.launched_as):
            return False
        wrapper = self._wrapper_of(process.report.wrapper)
        is_outlived = process.ended_at is not None and time.monotonic() > process.ended_at + _HANDLED_SECONDS
        return not (is_outlived and wrapper and wrapper.is_running)

    def _is_blocked(self, process: Probed) -> bool:
        report = process.report
        if process.ended_at is not None:
            return False
        if report.rendezvous:
            return True
        is_rank = process.rank is not None or report.is_in_group
        if not (is_rank and report.stack) or report.at < report.moved_at + _BLOCKED_SECONDS:
            return False
        if process.waits_at is None or process.waits_at[0] != report.moved_at:
            process.waits_at = (report.moved_at, hangs.may_wait(process.source.frames(report.stack, None)))
        return process.waits_at[1]

    def hides_crash(self, wrapper: int) -> bool:
        """Whether a script has gone on after its last launch had failed, or its last Python in a pipeline."""
        if wrapper in self._failed_launches:
            return True
        for process in self._first_below(wrapper):
            report = process.report
            if process.is_superseded or process.ended_at is None or not report.exception:
                continue
            is_piped = report.output.startswith("pipe:") and report.output != process.wrapper.output
            lost_its_reader = any(each.startswith("BrokenPipeError") for each in report.exception)
            # A script may try a line of Python inside $(…), and do without it.
            is_program = process.has_trained or (self._may_explain_exit(process) and report.program != "-c")
            if is_piped and is_program and not lost_its_reader:
                return True
        return False

    def launched_without_wrapper(self) -> list[int]:
        return [each.pid for each in self._running() if each.launched_as and not each.is_first]

    def at_rendezvous(self) -> list[int]:
        """The processes that wait for a group, or have joined one."""
        return [each.pid for each in self._running() if each.group]

    def waiting_for_children(self) -> list[int]:
        return [each.pid for each in self._running() if _waits_for_children(each.report)]

    def places(self, pod: str) -> list[Place]:
        from .secret_files import SecretFiles

        secret_files = SecretFiles(self._secret_mounts)
        return [
            Place(
                pod=pod,
                rank=rank,
                is_launcher=process.report.is_launcher,
                is_nested=process.is_nested,
                is_running=process.ended_at is None,
                is_current=process.is_current,
                frames=process.source.frames(process.report.stack, secret_files),
                collectives=process.report.collectives,
                backend=process.report.backend,
                group=process.group,
                is_joining=process.report.rendezvous is not None,
            )
            for rank, process in self._ranks_and_launchers()
        ]

    def ranks(self) -> dict[Probed, int]:
        return {process: rank for rank, process in self._ranks_and_launchers() if rank is not None}

    def program_below(self, wrapper: int) -> Probed | None:
        """The last Python that a wrapper's program has started, unless that is a launcher."""
        programs = (each for each in self._first_below(wrapper) if not each.report.is_launcher)
        return max(programs, key=lambda each: each.report.started_at, default=None)

    def _running(self) -> list[Probed]:
        return [process for process in self._processes.values() if process.ended_at is None]

    def _ranks_and_launchers(self) -> Iterator[tuple[int | None, Probed]]:
        """A rank that has handed its work to other processes, as with ``spawn``, gives way to those."""
        running_first = sorted(self._processes.values(), key=lambda each: each.ended_at is not None)
        members = [each for each in running_first if each.group and not each.report.is_launcher]
        parents = {each.report.ancestor for each in members if each.ended_at is None}
        seen: set[int] = set()
        for process in running_first:
            group = process.group
            rank = process.rank
            if rank is None and group and not process.report.is_launcher:
                rank = group.rank
            has_handed_over = group is None and process.pid in parents
            if process.report.is_launcher and group and process.ended_at is None:
                yield None, process
            elif rank is not None and not has_handed_over and (process.ended_at is None or rank not in seen):
                seen.add(rank)
                yield rank, process


def _waits_for_children(report: Report) -> bool:
    if report.is_launcher:
        return True
    waits = (("/subprocess.py", "wait"), ("/subprocess.py", "communicate"), ("/spawn.py", "join"))
    return any(path.endswith(end) and name == wait for path, _, name in report.stack for end, wait in waits)
