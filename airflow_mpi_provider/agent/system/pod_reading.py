"""Puts a pod's reading together: which processes are its ranks, what they use, and what their probes show."""

from __future__ import annotations

import time
from typing import Mapping, NamedTuple, Sequence

from ..readings import RankReading, Reading
from .meter import Meter, Root
from .probed import Probed, ProbedProcesses
from .process_table import Process, ProcessTable


class Wrapped(NamedTuple):
    """A program that has been started under a wrapper in this run."""

    label: str
    is_running: bool
    exit_memory_bytes: int
    has_printed: bool
    """Since the last reading."""


class _Rank(NamedTuple):
    root: Root
    probed: Probed | None
    has_printed: bool = False


class PodReader:
    """It serves one run."""

    def __init__(self, probed: ProbedProcesses) -> None:
        self._probed = probed
        self._meter = Meter()
        self._nested: dict[int, Probed] = {}
        """The ranks that have no wrappers of their own, also when they have ended."""

    def read(
        self, wrapped: Mapping[int, Wrapped], table: ProcessTable, program: Sequence[Process]
    ) -> Reading:
        """:param wrapped: by the wrappers' process ids, the earliest first."""
        ranks = self._ranks(wrapped)
        reading = self._meter.read(table, program, [rank.root for rank in ranks])
        stepped_at = self._probed.stepped_at
        trainer = self._probed.trainer
        return reading._replace(
            ranks=[_with_probe(rank, usage) for rank, usage in zip(ranks, reading.ranks)],
            seconds_since_step=None if stepped_at is None else time.monotonic() - stepped_at,
            trainer=trainer.activity.take_trainer(trainer.report, trainer.rank) if trainer else None,
        )

    def _ranks(self, wrapped: Mapping[int, Wrapped]) -> list[_Rank]:
        """A wrapper stands for a rank, unless ranks without wrappers run below it."""
        probed = self._probed
        numbers = probed.ranks()
        self._nested.update({number: each for each, number in numbers.items() if each.is_nested})
        self._nested = {number: each for number, each in self._nested.items() if not self._is_past(each)}
        above_nested = {each.report.wrapper for each in self._nested.values()}
        found = []
        for pid, program in wrapped.items():
            process = probed.program_below(pid)
            # Lightning's first rank starts the others, and goes on training.
            if pid not in above_nested or (process in numbers and process and not process.is_nested):
                number = int(program.label) if program.label.isdigit() else None
                root = Root(pid, number, program.is_running, program.exit_memory_bytes)
                found.append(_Rank(root, process, program.has_printed))
        for number, process in self._nested.items():
            found.append(_Rank(Root(process.pid, number, process.ended_at is None), process))
        return _one_for_each_number(found)

    def _is_past(self, nested: Probed) -> bool:
        """Whether the script above this rank has gone on to another program."""
        later = self._probed.program_below(nested.report.wrapper)
        return later is not None and later.report.started_at > nested.report.started_at


def _one_for_each_number(ranks: Sequence[_Rank]) -> list[_Rank]:
    """A launcher may start a rank again, and a pod's program is no rank beside those that it has started."""
    latest = {rank.root.rank: rank for rank in sorted(ranks, key=lambda rank: rank.root.is_running)}
    if len(latest) > 1:
        latest.pop(None, None)
    return sorted(latest.values(), key=lambda rank: rank.root.rank or 0)


def _with_probe(rank: _Rank, usage: RankReading) -> RankReading:
    probed = rank.probed
    if probed is None:
        return usage
    if usage.is_running and probed.ended_at is not None:
        return usage._replace(steps=probed.report.steps)
    return probed.activity.take(probed.report, usage, has_printed=rank.has_printed)
