"""A job's positions, and how they are dealt out to the workers at each start of the ranks. No I/O."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence

from .job import Job


class Position(NamedTuple):
    """A place for one pod, which fixes the numbers of its ranks."""

    name: str
    """The end of the host name of the pod that is made for it, such as ``worker-0``."""
    role: int
    """An index into the job's roles."""
    index: int  # type: ignore[assignment]
    """Its number within that role."""

    @property
    def group(self) -> str:
        return group_of(self.name)


def group_of(name: str) -> str:
    """Pods whose names differ only in their numbers are alike."""
    return name.rpartition("-")[0]


def worker_positions(job: Job) -> list[Position]:
    return [
        Position(f"{role.name}-{role.first_number + offset}", number, role.first_index + offset)
        for number, role in enumerate(job.roles)
        for offset in range(role.pods if number else 0)
    ]


def deal(
    positions: Sequence[Position],
    workers: Mapping[str, Position],
    held: Mapping[Position, str],
    *,
    is_flexible: bool = True,
) -> dict[Position, str]:
    """Give each position a worker, as far as there are workers. The others are spares.

    >>> first, second = Position("worker-0", 1, 0), Position("worker-1", 1, 1)
    >>> deal([first, second], {"old": first, "new": first}, {first: "old"}) == {first: "old", second: "new"}
    True

    :param workers: the position for which each worker's pod was made, by the worker's id. That of a pod
        with a new index is none of the job's.
    :param held: the workers' ids in the last run.
    :param is_flexible: a worker may take another position than its own.
    """
    dealt = {position: worker for position, worker in held.items() if worker in workers}
    placed = set(dealt.values())
    known = set(positions)
    spares = []
    for worker, own in workers.items():
        if worker in placed:
            continue
        if own in dealt or own not in known:
            spares.append(worker)
        else:
            dealt[own] = worker
    for worker in spares if is_flexible else ():
        vacant = (each for each in positions if each not in dealt and each.group == workers[worker].group)
        if position := next(vacant, None):
            dealt[position] = worker
    return dealt
