"""The processor time and the memory of a pod's program and of each of its ranks, from ``/proc``."""

from __future__ import annotations

import os
import time
from typing import Container, Iterator, NamedTuple, Sequence

from ..readings import RankReading, Reading
from .process_table import Memory, Process, ProcessTable
from .rank import WRAPPER_NAME

_SHORTEST_SECONDS = 0.5
"""The kernel counts processor time in ticks, which give no useful rate over less than this."""


class Root(NamedTuple):
    """The process at the top of a rank's own."""

    pid: int
    rank: int | None
    is_running: bool
    exit_memory_bytes: int = 0
    """The most that its largest process has held, which the kernel tells when that has ended."""


class _Count(NamedTuple):
    at: float
    cpu_seconds: float


class Meter:
    """It serves one run."""

    def __init__(self) -> None:
        self._began_at = time.monotonic()
        self._cpu_seconds = _cpu_seconds_of_ended_children()
        self._counts: dict[int, _Count] = {}
        self._readings: dict[int, RankReading] = {}
        self._inherited: dict[int, int] = {}
        """The bytes that each forked process shares with the one that it was forked from."""

    def read(self, table: ProcessTable, program: Sequence[Process], roots: Sequence[Root]) -> Reading:
        """The reading has a rank for each root, in their order."""
        total = _cpu_seconds_of_ended_children() + sum(process.cpu_seconds for process in program)
        used = max(0.0, total - self._cpu_seconds)
        self._cpu_seconds += used
        memory = self._read_memory([each for each in program if each.name != WRAPPER_NAME])
        pids = {root.pid for root in roots}
        ranks = []
        freed = 0
        for root in roots:
            earlier = self._readings.get(root.pid)
            rank = self._read_rank(root, list(_own_processes(table, root.pid, pids)), memory)
            if not rank.is_running and (earlier is None or earlier.is_running):
                freed = max(freed, rank.memory_bytes)
            self._readings[root.pid] = rank
            ranks.append(rank)
        held = _held(program, memory)
        return Reading(used, held, held + freed, ranks)

    def _read_memory(self, processes: Sequence[Process]) -> dict[int, Memory]:
        """A forked process, such as a loader worker, counts with what it has added to its parent's memory.

        The exact figure takes a walk through every page table, which would hold up a large rank.
        """
        memory = {process.pid: process.memory() for process in processes}
        inherited = {}
        for process in processes:
            if not process.has_executed:
                own = memory[process.pid].private
                of_parent = memory.get(process.parent, Memory()).private or own
                inherited[process.pid] = min(own, self._inherited.get(process.pid, of_parent))
        self._inherited = inherited
        return {
            pid: Memory(each.private - inherited.get(pid, 0), each.mapped) for pid, each in memory.items()
        }

    def _read_rank(self, root: Root, processes: Sequence[Process], memory: dict[int, Memory]) -> RankReading:
        earlier = self._readings.get(root.pid) or RankReading(root.rank, True, None, 0)
        if not root.is_running:
            held = max(earlier.memory_bytes, root.exit_memory_bytes)
            return earlier._replace(is_running=False, memory_bytes=held)
        count = _Count(time.monotonic(), sum(process.cpu_seconds for process in processes))
        before = self._counts.get(root.pid, _Count(self._began_at, 0))
        cpus = earlier.cpus
        if count.at >= before.at + _SHORTEST_SECONDS:
            self._counts[root.pid] = count
            cpus = round(max(0, count.cpu_seconds - before.cpu_seconds) / (count.at - before.at), 2)
        return RankReading(root.rank, True, cpus, _held(processes, memory) or earlier.memory_bytes)


def _own_processes(table: ProcessTable, root: int, roots: Container[int]) -> Iterator[Process]:
    """One rank may have started the others, as Lightning's first does."""
    pending = [table.by_pid[root]] if root in table.by_pid else []
    for process in pending:
        yield process
        pending += [child for child in table.children(process.pid) if child.pid not in roots]


def _held(processes: Sequence[Process], memory: dict[int, Memory]) -> int:
    """They mostly map the same files, so those count with the most that one process has."""
    known = [memory[process.pid] for process in processes if process.pid in memory]
    return sum(each.private for each in known) + max((each.mapped for each in known), default=0)


def _cpu_seconds_of_ended_children() -> float:
    times = os.times()
    return times.children_user + times.children_system
