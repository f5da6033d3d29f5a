"""A job's result, metrics and curves, from the lines that it prints and from the agent's state."""

import contextlib
from collections.abc import Mapping, Sequence

from pydantic import JsonValue

from airflow_mpi_provider.agent.events import AgentState, TrainerLog
from airflow_mpi_provider.agent.limits import broken_limit
from airflow_mpi_provider.agent.output.reports import MAX_METRIC_BYTES, MAX_METRICS, Reports, find_report
from airflow_mpi_provider.job.stored.status import Progress
from airflow_mpi_provider.runner.logs.curves import Curves
from airflow_mpi_provider.runner.logs.measurements import Measurements

_MAX_WARNINGS = 5
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")


class ResultsAndMetrics(Reports):
    def __init__(self, earlier: Progress | None = None) -> None:
        super().__init__()
        self.curves = Curves(earlier)
        self.measurements = Measurements(earlier)
        self.warnings: list[str] = []
        self.limits: Mapping[str, Sequence[float | None]] = {}
        self.broken_limit: str | None = None
        """What is wrong with the first value in the log that the limits do not allow."""
        if earlier:
            self.result = earlier.status.result
            self.metrics = dict(earlier.status.metrics)
            self.warnings = list(earlier.status.warnings)

    def read(self, line: str, at: float | None, matched: Mapping[str, JsonValue] = {}) -> str:
        """Take in what a line reports. Returns the line as people are to read it.

        :param at: when it was printed, or None if the curves already have its values.
        :param matched: what ``metric_patterns`` found in it. The line's own ``::metric::`` outweighs that.
        :raises ValueError: if it is a malformed report, or a metric is past a limit.
        """
        metrics = dict(matched)
        try:
            report = find_report(line)
            if report is None:
                return line
            if report.is_result:
                self.result = report.value
                return f"{report.before}Result: {report.text.strip()}"
            metrics.update(report.value)
            values = ", ".join(f"{name} = {value}" for name, value in report.value.items())
            return f"{report.before}Metrics: {values}"
        finally:
            self._measure(metrics, at)

    def take_from(self, state: AgentState) -> None:
        """The agent has seen every line, also those that log rotation has taken."""
        if state.result is not None:
            self.result = state.result
        self.add_metrics(state.metrics)
        self.measurements.take_usage(state.usage)
        self.measurements.take_stragglers(state.stragglers)
        for warning in state.warnings:
            self._warn(warning)

    def take_logged(self, log: TrainerLog) -> None:
        for entry in log.entries:
            with contextlib.suppress(ValueError):
                self._measure(entry.metrics, entry.at)

    def _measure(self, values: dict[str, JsonValue], at: float | None) -> None:
        """:raises ValueError: if one is past a limit. The others are taken."""
        self.broken_limit = self.broken_limit or broken_limit(self.limits, values)
        refused = self.add_metrics(values)
        for name, value in values.items():
            if name in refused:
                continue
            if value in _NOT_FINITE:
                self._warn(f"The metric {name} was {value}.")
            if at is not None and isinstance(value, int | float):
                self.curves.add(name, at, float(value))
        if refused:
            raise ValueError(
                f"{refused[0][:40]!r} is past the limit of "
                f"{MAX_METRICS} metrics of {MAX_METRIC_BYTES} bytes each"
            )

    def _warn(self, warning: str) -> None:
        if warning not in self.warnings and len(self.warnings) < _MAX_WARNINGS:
            self.warnings.append(warning)
