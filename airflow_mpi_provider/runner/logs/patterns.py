"""``metric_patterns`` and ``progress_pattern``, matched so that neither can hold up the event loop."""

import re
import time
from collections.abc import Callable, Sequence

import regex
from pydantic import JsonValue

from airflow_mpi_provider.agent.output import patterns
from airflow_mpi_provider.agent.output.reports import metric_value
from airflow_mpi_provider.job.stored.tracking import Record

_SECONDS = 0.25
"""The processor time that one pattern may take for the lines that arrive together."""
_MAX_TIMEOUTS = 3
_TAG = re.compile(patterns.TAG)
_STALL_WARNING = re.compile(patterns.STALL_WARNING)


class Patterns:
    def __init__(self, record: Record, warn: Callable[[str], None]) -> None:
        self._metrics = record.metric_patterns
        self._progress = record.progress_pattern
        self._warn = warn
        self._timeouts: dict[str, int] = {}

    def metrics(self, lines: Sequence[str]) -> dict[int, dict[str, JsonValue]]:
        """By the position of the line."""
        found: dict[int, dict[str, JsonValue]] = {}
        for name, pattern in self._metrics.items():
            for position, groups in (self._matches(pattern, lines) or {}).items():
                if groups[0] is not None:
                    found.setdefault(position, {})[name] = metric_value(groups[0])
        return found

    def show_life(self, lines: Sequence[str]) -> bool:
        """Whether these lines, which hold no metric, keep ``time_limits.stall`` from passing."""
        if self._progress and (found := self._matches(self._progress, lines)) is not None:
            return bool(found)
        texts = (_untagged(line) for line in lines)
        return not all(_STALL_WARNING.search(text) for text in texts)

    def _matches(self, pattern: str, lines: Sequence[str]) -> dict[int, tuple[str | None, ...]] | None:
        """None if the pattern is too slow."""
        if self._timeouts.get(pattern, 0) >= _MAX_TIMEOUTS:
            return None
        compiled = regex.compile(pattern)
        until = time.thread_time() + _SECONDS
        found = {}
        try:
            for position, line in enumerate(lines):
                if (left := until - time.thread_time()) <= 0:
                    raise TimeoutError
                if match := compiled.search(_untagged(line), timeout=left):
                    found[position] = match.groups()
        except TimeoutError:
            self._timeouts[pattern] = self._timeouts.get(pattern, 0) + 1
            if self._timeouts[pattern] == _MAX_TIMEOUTS:
                self._warn(f"The pattern {pattern:.100} takes too long to match, and is ignored from now on.")
            return found or None
        return found


def _untagged(line: str) -> str:
    return line[tag.end() :] if (tag := _TAG.match(line)) else line
