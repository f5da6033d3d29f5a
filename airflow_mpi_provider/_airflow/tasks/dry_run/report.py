"""What a check has found, as values and in words."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.kubernetes.render.plan import Manifest, Plan


class Unknown(NamedTuple):
    """Something that only a run knows, and that was therefore not checked."""

    parameter: str
    source: str

    def __str__(self) -> str:
        return f"{self.parameter}: {self.source}"


@dataclass(frozen=True)
class CheckedJob:
    """The job of one task instance."""

    map_index: int | None
    """-1 if the task is not mapped. None if an upstream output decides the index."""
    mistakes: Sequence[str] = ()
    unknown: Sequence[Unknown] = ()
    warnings: Sequence[str] = ()
    summary: str | None = None
    plan: Plan | None = None
    """None for a local job, and for one that has mistakes or cannot be rendered without what is unknown."""

    @property
    def manifests(self) -> list[Manifest]:
        return self.plan.shown() if self.plan else []


Jobs = Mapping[str, Sequence[CheckedJob]]
"""Each task's jobs, by the task's id."""


class CheckedDag(dict[str, list[Manifest]]):
    """Each training task's manifests, by task id. A mapped task has those of all its jobs, in order.

    ``jobs`` has them for each map index, and ``unknown`` has what only a run knows. Both are by task id.
    """

    def __init__(self, jobs: Jobs) -> None:
        super().__init__()
        for task_id, of_task in jobs.items():
            self[task_id] = [manifest for job in of_task for manifest in job.manifests]
        self.jobs = jobs
        self.unknown = _unknown_by_task(jobs)


class InvalidDagError(InvalidJobError):
    """The mistakes of all of a DAG's training tasks."""

    mistakes: Mapping[str, Sequence[str]] = {}
    """By task id. Values of the DAG's own params that their schemas refuse are under ``params``."""
    unknown: Mapping[str, Sequence[Unknown]] = {}
    """What only a run knows, by task id."""


def refuse_mistakes(subject: str, of_params: Sequence[str], jobs: Jobs) -> None:
    """:raises InvalidDagError: if there is any mistake."""
    by_heading = _by_heading(jobs, lambda job: job.mistakes)
    sections = [*([("params", of_params)] if of_params else []), *by_heading.items()]
    count = sum(len(lines) for _, lines in sections)
    if not count:
        return
    title = f"{subject} has {count} mistake{'' if count == 1 else 's'}:"
    error = InvalidDagError("\n".join([*_section(title, sections), *_unknown_section(jobs)]))
    mistakes = defaultdict(list, {"params": list(of_params)} if of_params else {})
    for task_id, of_task in jobs.items():
        for line in dict.fromkeys(line for job in of_task for line in job.mistakes):
            mistakes[task_id].append(line)
    error.mistakes = dict(mistakes)
    error.unknown = _unknown_by_task(jobs)
    raise error


def remarks(jobs: Jobs) -> list[str]:
    """The lines about a DAG that has no mistake."""
    warnings = _by_heading(jobs, lambda job: job.warnings)
    return [*_section("Warnings:", list(warnings.items())), *_unknown_section(jobs)]


def _unknown_by_task(jobs: Jobs) -> dict[str, list[Unknown]]:
    return {
        task_id: list(dict.fromkeys(each for job in of_task for each in job.unknown))
        for task_id, of_task in jobs.items()
        if any(job.unknown for job in of_task)
    }


def _unknown_section(jobs: Jobs) -> list[str]:
    unknown = _by_heading(jobs, lambda job: map(str, job.unknown))
    return _section("Not checked, since only a run knows it:", list(unknown.items()))


def _section(title: str, parts: Sequence[tuple[str, Sequence[str]]]) -> list[str]:
    text = [title] if parts else []
    for heading, lines in parts:
        text.append(f"  {heading}")
        text += [f"    {line}" for line in lines]
    return text


def _by_heading(jobs: Jobs, lines_of: Callable[[CheckedJob], Iterable[str]]) -> dict[str, list[str]]:
    """Each line once, under its task. If only some instances have it, the heading has their indexes."""
    by_heading = defaultdict(list)
    for task_id, of_task in jobs.items():
        indexes = defaultdict(list)
        for job in of_task:
            for line in dict.fromkeys(lines_of(job)):
                indexes[line].append(job.map_index)
        for line, having in indexes.items():
            is_general = len(having) == len(of_task) or None in having
            by_heading[task_id if is_general else f"{task_id}{having}"].append(line)
    return dict(by_heading)
