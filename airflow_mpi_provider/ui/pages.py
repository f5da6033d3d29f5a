"""Entries to HTML. The templates escape every value, so a job's text stays text."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from urllib.parse import urlencode

import jinja2

from airflow_mpi_provider import __version__
from airflow_mpi_provider._airflow.compat.xcom import MAX_TRIES
from airflow_mpi_provider.agent import units
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.job.stored.status import EarlierTry
from airflow_mpi_provider.ui import figures, tables, words
from airflow_mpi_provider.ui.entries import Entry
from airflow_mpi_provider.ui.rank_columns import measured_columns
from airflow_mpi_provider.ui.tables import UNSORTED, JobRow, Order

MAX_COMPARED = 12
MAX_SORTED = 500
"""How many jobs the list sorts. The values are inside the XComs, so each of those has to be read."""


@dataclass(frozen=True, slots=True)
class Listing:
    entries: list[Entry]
    search: str = ""
    active: bool = False
    page: int = 1
    more: bool = False
    order: Order = UNSORTED
    is_sorted_in_part: bool = False
    """More jobs match than were sorted."""

    def link(self, page: int) -> str:
        query = {"search": self.search, "active": self.active, "sort": self.order.text, "page": page}
        return f"jobs?{urlencode(query)}"

    def sort_link(self, column: str) -> str:
        return replace(self, order=self.order.after_click(column)).link(1)


@dataclass(frozen=True, slots=True)
class Comparison:
    chosen: Sequence[tuple[Entry, Mapping[str, str]]]
    """Each job with its parameters."""
    asked: int
    """How many jobs the user has selected."""
    order: Order = UNSORTED

    def sort_link(self, column: str) -> str:
        jobs = [entry.task.model_dump_json() for entry, _ in self.chosen]
        return f"compare?{urlencode({'job': jobs, 'sort': self.order.after_click(column).text}, doseq=True)}"


@dataclass(frozen=True, slots=True)
class Details:
    manifest: str | None = None
    tries: Sequence[Entry] = ()
    operator: str | None = None
    has_task_failed: bool = False

    @property
    def is_foreign(self) -> bool:
        """Whether the operator is not one of ours, judging by its name. A subclass may have any name."""
        return self.operator is not None and not re.search("MPI|Torch|Chainer|MXNet|Training", self.operator)


def job(entry: Entry | None, details: Details, now: float) -> str:
    tries = {each.number: each for each in details.tries}
    if entry:
        # A try of which nothing was kept is listed too.
        numbers = range(max(1, entry.number - MAX_TRIES), entry.number)
        unknown = {number: Entry.of_earlier(entry.task, EarlierTry(number=number)) for number in numbers}
        tries = unknown | tries
    newest_first = [tries[number] for number in sorted(tries, reverse=True)]
    template = _templates.get_template("job.html")
    return template.render(entry=entry, details=details, tries=newest_first, now=now)


def compare(comparison: Comparison, now: float) -> str:
    rows: list[JobRow] = []
    for entry, parameters in comparison.chosen:
        if status := entry.at(now):
            rows.append(JobRow(entry, status, _with_arguments(parameters, entry), position=len(rows)))
    statuses = [row.status for row in rows if row.status]
    return _templates.get_template("compare.html").render(
        comparison=comparison,
        rows=comparison.order.sorted(rows),
        differing=tables.differing_parameters(rows),
        metrics=tables.metric_words(rows),
        has_results=any(status.result is not None for status in statuses),
        result_words=words.telling_apart(status.result for status in statuses),
        charts=figures.charts(statuses),
        left_out=comparison.asked - len(rows),
        most=MAX_COMPARED,
    )


def _with_arguments(parameters: Mapping[str, str], entry: Entry) -> dict[str, str]:
    """A function's argument may have the name of one of the job's parameters."""
    arguments = {
        f"{name} (argument)" if name in parameters else name: text for name, text in entry.arguments.items()
    }
    return arguments | dict(parameters)


def jobs(listing: Listing, now: float) -> str:
    rows = [JobRow(entry, entry.at(now)) for entry in listing.entries]
    return _templates.get_template("jobs.html").render(
        listing=listing,
        rows=rows,
        metrics=tables.metric_words(rows),
        has_progress=any(entry.training for entry in listing.entries),
        most_sorted=MAX_SORTED,
        now=now,
    )


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("airflow_mpi_provider.ui"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(
    version=__version__,
    timeline=figures.timeline,
    curve=figures.metric_curve,
    metric_plots=figures.metric_plots,
    usage_plots=figures.usage_plots,
    measured_columns=measured_columns,
)
_templates.filters.update(
    duration=words.duration,
    estimate=words.estimate,
    value=words.value,
    rate=words.rate,
    cores=words.cores,
    percent=words.percent,
    moment=words.moment,
    size=units.size,
    stem=tracking.stem,
    json=lambda value: json.dumps(value, indent=2, ensure_ascii=False),
)
