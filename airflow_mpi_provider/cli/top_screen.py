"""The lines of ``airflow-mpi top``."""

import textwrap
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from airflow_mpi_provider.agent import units
from airflow_mpi_provider.agent.measures import Overview, Rank, Stack
from airflow_mpi_provider.job.stored.tracking import stem
from airflow_mpi_provider.runner.watch_ranks import View

_FEWEST_RANKS = 4
_MOST_STRAGGLERS = 3
_STALE_SECONDS = 60


class _Column(NamedTuple):
    title: str
    cell: Callable[[Rank], str | None]
    is_number: bool = True
    yields_to_line: bool = False
    """A narrow terminal leaves it out, so that the user's line is seen."""


def fitting(view: View, width: int, height: int) -> list[str]:
    """The stacks may take two thirds of the screen, or more if the ranks leave more."""
    head = _head(view, width)
    overview = view.overview
    if overview is None:
        return head
    room = height - len(head) - 5
    stack_room = min(len(_stack_lines(overview.stacks, None)), max(2 * room // 3, room - len(overview.ranks)))
    table = _table(view.name, overview, max(_FEWEST_RANKS, room - stack_room), width)
    return [_printable(line) for line in (*head, *table, *_stack_lines(overview.stacks, stack_room))][:height]


def lines(view: View, most_ranks: int | None) -> list[str]:
    found = _head(view, None)
    if view.overview:
        found += _table(view.name, view.overview, most_ranks or len(view.overview.ranks), None)
        found += _stack_lines(view.overview.stacks, None if most_ranks is None else 2 * most_ranks)
    return [_printable(line) for line in found]


def _printable(line: str) -> str:
    """A file's name or a line of source must not steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in line)


def _head(view: View, width: int | None) -> list[str]:
    overview = view.overview
    parts = [f"Job {view.name}: {view.state}"]
    if view.restarts:
        parts.append(f"restart {view.restarts}")
    if overview:
        parts.append(f"{overview.rank_count:,} {'rank' if overview.rank_count == 1 else 'ranks'}")
        if overview.training:
            parts.append(overview.training.description)
        if view.is_final or time.time() > overview.at + _STALE_SECONDS:
            parts.append(f"as last seen at {time.strftime('%H:%M:%S', time.localtime(overview.at))}")
    stragglers = overview.stragglers if overview else ()
    sentences = [", ".join(parts), *(each.description for each in stragglers[:_MOST_STRAGGLERS])]
    if others := stragglers[_MOST_STRAGGLERS:]:
        sentences.append(f"Further stragglers: {', '.join(str(each.rank) for each in others)}")
    return [
        line for each in sentences for line in (textwrap.wrap(f"{each}.", width) if width else [f"{each}."])
    ]


def _table(job: str, overview: Overview, most_ranks: int, width: int | None) -> list[str]:
    shown = overview.with_ranks(most_ranks, most_ranks)
    pod_prefix = f"{stem(job)}-" if width else ""
    columns = [
        each
        for each in _columns(pod_prefix, shown)
        if any(each.cell(rank) is not None for rank in shown.ranks)
    ]
    rows = _rows(columns, shown.ranks)
    while (
        width and max(map(len, rows)) > width and (spare := [each for each in columns if each.yields_to_line])
    ):
        columns.remove(spare[0])
        rows = _rows(columns, shown.ranks)
    if len(shown.ranks) < overview.rank_count:
        rows.append(_range_of_all(overview, hidden=overview.rank_count - len(shown.ranks)))
    return ["", *rows]


def _columns(pod_prefix: str, overview: Overview) -> list[_Column]:
    stragglers = {each.rank for each in overview.stragglers}

    def line(rank: Rank) -> str | None:
        if not rank.is_running:
            return "(ended)"
        return None if rank.stack is None else overview.stacks[rank.stack].line

    return [
        _Column("RANK", lambda rank: f"{'*' if rank.rank in stragglers else ''}{rank.rank}"),
        _Column("POD", lambda rank: rank.pod.removeprefix(pod_prefix), is_number=False),
        _Column("NODE", lambda rank: rank.node or None, is_number=False, yields_to_line=True),
        _Column("STEPS", lambda rank: f"{rank.steps:,}" if rank.steps else None),
        _Column("STEPS/S", lambda rank: _formatted(rank.steps_per_second, "{:g}"), yields_to_line=True),
        _Column("CPU", lambda rank: _formatted(rank.cpus, "{:.0%}")),
        _Column("MEM", lambda rank: units.size(rank.memory_bytes)),
        _Column("GPU", lambda rank: _formatted(rank.gpu_utilization, "{:.0f}%")),
        _Column("GPU MEM", lambda rank: _size(rank.gpu_memory_bytes), yields_to_line=True),
        _Column("WAITS", lambda rank: _formatted(rank.waiting_share, "{:.0%}")),
        _Column("LINE", line, is_number=False),
    ]


def _formatted(value: float | None, form: str) -> str | None:
    return None if value is None else form.format(value)


def _size(count: int | None) -> str | None:
    return None if count is None else units.size(count)


def _rows(columns: Sequence[_Column], ranks: Sequence[Rank]) -> list[str]:
    aligned = []
    for column in columns:
        cells = [column.title, *(column.cell(rank) or "-" for rank in ranks)]
        width = max(map(len, cells))
        aligned.append([cell.rjust(width) if column.is_number else cell.ljust(width) for cell in cells])
    return ["  ".join(row).rstrip() for row in zip(*aligned, strict=True)]


def _range_of_all(overview: Overview, hidden: int) -> str:
    """A rank that is not shown may be the one with the most memory, or with an idle GPU."""
    fullest = max(overview.ranks, key=lambda rank: rank.memory_bytes)
    text = f"{hidden:,} more (--all). Most memory: rank {fullest.rank}, {units.size(fullest.memory_bytes)}."
    with_gpus = [rank for rank in overview.ranks if rank.gpu_utilization is not None]
    if with_gpus:
        idlest = min(with_gpus, key=lambda rank: rank.gpu_utilization or 0)
        text += f" Least GPU use: rank {idlest.rank}, {idlest.gpu_utilization:.0f}%."
    return text


def _stack_lines(stacks: Sequence[Stack], room: int | None) -> list[str]:
    """Short of room, it shows the stacks of the fewest ranks and that of the most, with fewer frames."""
    if not stacks or (room is not None and room < 3):
        return []
    most_frames = None
    shown = list(stacks)
    if room is not None and sum(1 + len(stack.frames) for stack in stacks) >= room:
        count = max(1, (room - 2) // 3)
        shown = [*stacks[: count - 1], stacks[-1]] if len(stacks) > count else shown
        most_frames = max(1, (room - 2) // len(shown) - 1)
    found = [""]
    for stack in shown:
        found.append(f"{stack.ranks[0].upper()}{stack.ranks[1:]}, at {stack.line}:")
        found += [f"  {frame}" for frame in stack.frames[:most_frames]]
    if len(shown) < len(stacks):
        found.append(f"And {len(stacks) - len(shown)} more stacks (--all).")
    return found
