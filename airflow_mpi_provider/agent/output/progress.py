"""What the lead learns from the program's output while it runs: signs of life, results and metrics."""

from __future__ import annotations

import contextlib
import re
import signal
from typing import Any, Callable, Iterable, Iterator, Mapping

from ..job import Job
from ..limits import broken_limit
from . import patterns
from .reports import PART, Reports, find_report, metric_value, storable

_TAG = re.compile(f"(?m)^{patterns.TAG}")
_STALL_WARNING = re.compile(patterns.STALL_WARNING)
_MARKERS = (b"::result::", b"::metric::", PART.encode())
_PATTERN_SECONDS = 0.5
"""The processor time that the user's patterns may take for the lines that arrive together."""
_LIFE_CHECK_SECONDS = 0.1
"""Output is not searched for signs of life more often than this."""


class _TooSlowError(Exception):
    pass


class Progress:
    def __init__(self, job: Job, say: Callable[[str], None]) -> None:
        self.alive_at = 0.0
        """When the program last showed progress."""
        self.reports = Reports()
        self.has_new_reports = False
        self._say = say
        self._limits = job.metric_limits
        self._broken_limit: str | None = None
        self._printed_names = set(job.metric_patterns)
        self._counts_steps = job.progress_pattern is None
        self._progress_pattern: re.Pattern[str] | None = None
        self._metric_patterns: dict[str, re.Pattern[str]] = {}
        try:
            self._progress_pattern = re.compile(job.progress_pattern) if job.progress_pattern else None
            self._metric_patterns = {name: re.compile(text) for name, text in job.metric_patterns.items()}
        except re.error:
            self._give_up_patterns("needs a later Python than the image has")

    def read(self, text: bytes, now: float) -> None:
        """Take whole lines. Empty text stands for a line that grows and does not end."""
        has_marker = b"::" in text and any(marker in text for marker in _MARKERS)
        checks_life = now > self.alive_at + _LIFE_CHECK_SECONDS
        if not (has_marker or checks_life or self._metric_patterns):
            return
        lines = _TAG.sub("", text.decode(errors="replace")).split("\n")[:-1]
        try:
            with self._time_limit():
                has_metric = self._match_metrics(lines) or b"::metric::" in text
                shows_life = has_metric or (checks_life and self._shows_life(lines))
        except _TooSlowError:
            self._give_up_patterns("takes too long to match")
            shows_life = True
        if shows_life:
            self.alive_at = now
        if has_marker:
            self._read_reports(lines)

    def note_step(self, at: float) -> None:
        if self._counts_steps:
            self.alive_at = max(self.alive_at, at)

    def add_logged(self, values: Mapping[str, float]) -> dict[str, Any]:
        """Take an entry of the Trainer's log, and return those metrics that the program does not print."""
        metrics = {name: storable(value) for name, value in values.items() if name not in self._printed_names}
        self._check(metrics)
        refused = self.reports.add_metrics(metrics)
        self.has_new_reports |= bool(metrics)
        return {name: value for name, value in metrics.items() if name not in refused}

    def take_broken_limit(self) -> str | None:
        """What is wrong with the first value since the last call that ``metric_limits`` does not allow."""
        broken = self._broken_limit
        self._broken_limit = None
        return broken

    def _check(self, values: Mapping[str, Any]) -> None:
        self._broken_limit = self._broken_limit or broken_limit(self._limits, values)

    def _shows_life(self, lines: list[str]) -> bool:
        if self._progress_pattern:
            return any(map(self._progress_pattern.search, lines))
        texts = [line for line in lines if line.strip()]
        return not texts or not all(map(_STALL_WARNING.search, texts))

    def _match_metrics(self, lines: list[str]) -> bool:
        values: dict[str, Any] = {}
        for name, pattern in self._metric_patterns.items():
            if name in self._limits:
                for text in _groups(pattern, lines):
                    values[name] = metric_value(text)
                    self._check(values)
            elif (last := next(_groups(pattern, reversed(lines)), None)) is not None:
                values[name] = metric_value(last)
        self.reports.add_metrics(values)
        self.has_new_reports |= bool(values)
        return bool(values)

    def _read_reports(self, lines: list[str]) -> None:
        """Malformed reports are passed over. Airflow warns of them when it reads the log."""
        self.has_new_reports = True
        for line in lines:
            if line.startswith(PART):
                self.reports.add_part(line)
            elif "::" in line:
                with contextlib.suppress(ValueError):
                    self._read_report(line)

    def _read_report(self, line: str) -> None:
        report = find_report(line)
        if report and report.is_result:
            self.reports.result = report.value
        elif report:
            self._check(report.value)
            refused = self.reports.add_metrics(report.value)
            self._printed_names.update(name for name in report.value if name not in refused)

    @contextlib.contextmanager
    def _time_limit(self) -> Iterator[None]:
        """Only a signal interrupts a match."""
        if not (self._progress_pattern or self._metric_patterns):
            yield
            return
        signal.signal(signal.SIGVTALRM, _raise_too_slow)
        signal.setitimer(signal.ITIMER_VIRTUAL, _PATTERN_SECONDS)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    def _give_up_patterns(self, why: str) -> None:
        self._progress_pattern = None
        self._metric_patterns = {}
        self._say(f"progress_pattern or metric_patterns {why}, so any line counts as progress")


def _groups(pattern: re.Pattern[str], lines: Iterable[str]) -> Iterator[str]:
    return (match[1] for match in map(pattern.search, lines) if match and match[1] is not None)


def _raise_too_slow(*_: object) -> None:
    raise _TooSlowError
