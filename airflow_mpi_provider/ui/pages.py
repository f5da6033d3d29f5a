"""Entries to HTML. The templates escape every value, so a job's text stays text."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from itertools import dropwhile, islice
from urllib.parse import urlencode

import jinja2

from airflow_mpi_provider import __version__
from airflow_mpi_provider.job.stored.status import EarlierTry, State, Status
from airflow_mpi_provider.job.stored.tracking import TaskKey
from airflow_mpi_provider.ui import figures

MAX_COMPARED = 12


@dataclass(frozen=True, slots=True)
class Entry:
    task: TaskKey
    watched: bool
    """The task has not ended, so it keeps the status current."""
    status: Status | None
    """None if the XCom holds something that this release cannot read."""

    ended_at: float | None = None

    @property
    def state(self) -> str:
        """A job whose task has ended before it is no longer in the state that Airflow last saw."""
        if self.status is None:
            return "Unknown"
        if self.watched or self.status.state.terminal:
            return self.status.state
        return "Unwatched" if self.status.outlives_task else "Stopped"

    @property
    def live(self) -> bool:
        return self.watched and self.status is not None and not self.status.state.terminal

    @property
    def path(self) -> str:
        """Of the job's tab, below Airflow's base URL."""
        return self.task.page_path

    def at(self, now: float) -> Status | None:
        """The status with its clocks moved on, since a quiet job is not written again."""
        status = self.status
        if status and self.state == "Stopped":
            now = self.ended_at or status.updated_at
            pods = (pod.model_copy(update={"state": "Stopped"}) for pod in status.pods)
            status = status.model_copy(update={"pods": tuple(pods)})
        if status is None or not (self.live or self.state == "Stopped") or now <= status.updated_at:
            return status
        ran = now - status.updated_at if status.state is State.RUNNING else 0
        timers = {
            "updated_at": now,
            "run_seconds": status.run_seconds + ran,
            "gpu_seconds": status.gpu_seconds + ran * status.gpus,
        }
        return status.model_copy(update=timers)


@dataclass(frozen=True, slots=True)
class Listing:
    entries: list[Entry]
    search: str = ""
    active: bool = False
    page: int = 1
    more: bool = False

    def link(self, page: int) -> str:
        return "jobs?" + urlencode({"search": self.search, "active": self.active, "page": page})


@dataclass(frozen=True, slots=True)
class Details:
    manifest: str | None = None
    tries: Sequence[EarlierTry] = ()
    operator: str | None = None

    @property
    def is_foreign(self) -> bool:
        """As far as the name of its class tells. Anyone may derive one of another name."""
        return self.operator is not None and not re.search("MPI|Torch|Chainer|MXNet|Training", self.operator)


def job(entry: Entry | None, details: Details, now: float) -> str:
    status = entry.at(now) if entry else None
    return _templates.get_template("job.html").render(entry=entry, status=status, details=details)


def compare(chosen: Sequence[tuple[Entry, dict[str, str]]], asked: int, now: float) -> str:
    """:param chosen: each job with its parameters."""
    readable = [(entry, status, own) for entry, own in chosen if (status := entry.at(now))]
    names = dict.fromkeys(name for *_, own in readable for name in own)
    differing = [name for name in names if len({own.get(name) for *_, own in readable}) > 1]
    charts = figures.charts([status for _, status, _ in readable])
    template = _templates.get_template("compare.html")
    return template.render(
        jobs=readable, differing=differing, charts=charts, left_out=asked - len(readable), most=MAX_COMPARED
    )


def jobs(listing: Listing, now: float) -> str:
    return _templates.get_template("jobs.html").render(listing=listing, now=now)


def _duration(seconds: float) -> str:
    if 0 < seconds < 1:
        return f"{seconds:.2g} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = dropwhile(lambda part: not part[0], [(days, "d"), (hours, "h"), (minutes, "min"), (rest, "s")])
    return " ".join(f"{count} {unit}" for count, unit in islice(parts, 2) if count) or "0 s"


def _value(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
    if type(value) is int:
        return f"{value:,}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("airflow_mpi_provider.ui"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(version=__version__, timeline=figures.timeline, curves=figures.curves)
_templates.filters.update(
    duration=_duration,
    value=_value,
    moment=lambda at: datetime.fromtimestamp(at, timezone.utc).isoformat(timespec="seconds"),
    json=lambda value: json.dumps(value, indent=2, ensure_ascii=False),
)
