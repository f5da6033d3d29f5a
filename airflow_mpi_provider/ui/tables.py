"""The rows of the list and of the comparison, and their order."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from airflow_mpi_provider.job.stored.status import Status
from airflow_mpi_provider.ui import words
from airflow_mpi_provider.ui.entries import Entry


@dataclass(frozen=True, slots=True)
class JobRow:
    entry: Entry
    status: Status | None
    """With its timers advanced."""
    parameters: Mapping[str, str] = field(default_factory=dict)
    position: int = 0
    """Its place before sorting. In a comparison that gives it its colour."""

    @property
    def main_metric(self) -> str | None:
        """``loss``, or else the first by name of those that have a curve, of the numbers, or of all."""
        if self.status is None:
            return None
        metrics = self.status.metrics
        history = self.status.history

        def precedence(name: str) -> tuple[bool, bool, bool, str]:
            has_curve = len(history.get(name, ())) > 1
            return name != "loss", not has_curve, not isinstance(metrics[name], int | float), name

        return min(metrics, key=precedence, default=None)

    def metric(self, name: str | None) -> object:
        return self.status.metrics.get(name) if self.status and name is not None else None

    def cell(self, column: str) -> object:
        """The value by which the row is sorted, or None if it has none."""
        kind, _, name = column.partition(":")
        if kind == "parameter":
            return self.parameters.get(name)
        if kind == "metric":
            return self.metric(name or self.main_metric)
        if kind == "task":
            return self.entry.task.dag_id, self.entry.task.task_id, self.entry.task.map_index
        if kind == "state":
            return str(self.entry.state)
        if kind == "progress":
            training = self.entry.training
            return training.steps / training.total_steps if training and training.total_steps else None
        return _STATUS_COLUMNS[kind](self.status) if self.status and kind in _STATUS_COLUMNS else None


_STATUS_COLUMNS: dict[str, Callable[[Status], object]] = {
    "job": lambda status: status.job.name,
    "result": lambda status: status.result,
    "started": lambda status: status.started_at,
    "run-time": lambda status: status.run_seconds,
    "pods": lambda status: status.pod_count,
    "gpu-hours": lambda status: status.gpu_seconds,
    "goodput": lambda status: status.goodput,
}


@dataclass(frozen=True, slots=True)
class Order:
    """The ``sort`` of a page's address: a column, with a minus before it for the descending order."""

    text: str = ""

    @property
    def column(self) -> str:
        return self.text.removeprefix("-")

    @property
    def is_descending(self) -> bool:
        return self.text.startswith("-")

    def after_click(self, column: str) -> "Order":
        """A column's heading gives the ascending order, then the descending one, and then none."""
        if column != self.column:
            return Order(column)
        return Order() if self.is_descending else Order(f"-{column}")

    def sorted(self, rows: Sequence[JobRow]) -> list[JobRow]:
        """In either direction numbers come first, then texts, and then the rows without a value."""
        numbers: list[tuple[float, JobRow]] = []
        texts: list[tuple[tuple[object, ...], JobRow]] = []
        empty: list[JobRow] = []
        for row in rows:
            cell = row.cell(self.column)
            if cell is None:
                empty.append(row)
            elif (number := _as_number(cell)) is not None:
                numbers.append((number, row))
            else:
                texts.append((cell if isinstance(cell, tuple) else (words.value(cell),), row))
        numbers.sort(key=lambda pair: pair[0], reverse=self.is_descending)
        texts.sort(key=lambda pair: pair[0], reverse=self.is_descending)
        return [row for _, row in numbers] + [row for _, row in texts] + empty


UNSORTED = Order()


def _as_number(cell: object) -> float | None:
    """Parameters are stored as text, and ``1e-05`` must come before ``0.001``."""
    if not isinstance(cell, int | float | str):
        return None
    try:
        number = float(cell)
    except (ValueError, OverflowError):
        return None
    return None if math.isnan(number) else number


def differing_parameters(rows: Sequence[JobRow]) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in row.parameters)
    return [name for name in names if len({row.parameters.get(name) for row in rows}) > 1]


def metric_words(rows: Iterable[JobRow]) -> dict[str, Callable[[object], str]]:
    """For each metric of these rows, by name, what writes its values so that they can be told apart."""
    values: dict[str, list[object]] = {}
    for row in rows:
        for name, value in row.status.metrics.items() if row.status else ():
            values.setdefault(name, []).append(value)
    return {name: words.telling_apart(values[name]) for name in sorted(values)}
