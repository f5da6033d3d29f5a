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


def worker_positions(job: Job) -> list[Position]:
    return [
        Position(f"{role.name}-{role.first_number + offset}", number, role.first_index + offset)
        for number, role in enumerate(job.roles)
        for offset in range(role.pods if number else 0)
    ]


def deal(
    positions: Sequence[Position], workers: Mapping[str, Position], held: Mapping[Position, str]
) -> dict[Position, str]:
    """Give each position a worker, as far as there are workers. The others are spares.

    >>> first, second = Position("worker-0", 1, 0), Position("worker-1", 1, 1)
    >>> deal([first, second], {"old": first, "new": first}, {first: "old"}) == {first: "old", second: "new"}
    True

    :param workers: the position for which each worker's pod was made, by the worker's id.
    :param held: the workers' ids in the last run.
    """
    dealt = {position: worker for position, worker in held.items() if worker in workers}
    placed = set(dealt.values())
    spares = []
    for worker, own in workers.items():
        if worker in placed:
            continue
        if own in dealt:
            spares.append(worker)
        else:
            dealt[own] = worker
    for worker in spares:
        vacant = (each for each in positions if each not in dealt and each.role == workers[worker].role)
        if position := next(vacant, None):
            dealt[position] = worker
    return dealt
