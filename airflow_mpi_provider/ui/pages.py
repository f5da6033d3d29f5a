"""Entries to HTML. The templates escape every value, so a job's text stays text."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import NamedTuple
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
        """The state to show. If the task ended before its job did, the stored state is out of date."""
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
        """The path of the job's tab, below Airflow's base URL."""
        return self.task.page_path

    def at(self, now: float) -> Status | None:
        """The status with its timers advanced to ``now``. A status is stored only when the job changes."""
        status = self.status
        if status is None:
            return None
        if self.state == "Stopped":
            now = self.ended_at or status.updated_at
            pods = (pod.model_copy(update={"state": "Stopped"}) for pod in status.pods)
            status = status.model_copy(update={"pods": tuple(pods)})
        elif not self.live:
            return status
        if now <= status.updated_at:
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
        """Whether the operator is not one of ours, judging by its name. A subclass may have any name."""
        return self.operator is not None and not re.search("MPI|Torch|Chainer|MXNet|Training", self.operator)


def job(entry: Entry | None, details: Details, now: float) -> str:
    status = entry.at(now) if entry else None
    return _templates.get_template("job.html").render(entry=entry, status=status, details=details)


class _ComparedJob(NamedTuple):
    entry: Entry
    status: Status
    parameters: dict[str, str]


def compare(chosen: Sequence[tuple[Entry, dict[str, str]]], asked: int, now: float) -> str:
    """The page that compares jobs.

    :param chosen: each job with its parameters.
    :param asked: how many jobs the user has selected.
    """
    readable = []
    for entry, parameters in chosen:
        if status := entry.at(now):
            readable.append(_ComparedJob(entry, status, parameters))
    return _templates.get_template("compare.html").render(
        jobs=readable,
        differing=_differing_parameters(readable),
        charts=figures.charts([each.status for each in readable]),
        left_out=asked - len(readable),
        most=MAX_COMPARED,
    )


def _differing_parameters(compared: Sequence[_ComparedJob]) -> list[str]:
    names = dict.fromkeys(name for each in compared for name in each.parameters)
    differing = []
    for name in names:
        values = {each.parameters.get(name) for each in compared}
        if len(values) > 1:
            differing.append(name)
    return differing


def jobs(listing: Listing, now: float) -> str:
    return _templates.get_template("jobs.html").render(listing=listing, now=now)


def _duration(seconds: float) -> str:
    if 0 < seconds < 1:
        return f"{seconds:.2g} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "min"), (rest, "s")]
    for index, (largest, _) in enumerate(parts):
        if largest:
            # Only the largest unit and the one after it are shown.
            return " ".join(f"{count} {unit}" for count, unit in parts[index : index + 2] if count)
    return "0 s"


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
