"""Schedules in which the pool lacks room, or the job is paused. Other faults strike at the same times."""

import random
from dataclasses import replace

from airflow_mpi_provider.agent.sizing import FIRST_HOLD_SECONDS
from tests.simulation import schedules
from tests.simulation.cluster import POD_START_SECONDS
from tests.simulation.schedules import FOR_GOOD, Fault, Flap, Pause, Reclaim, Room, RoomAtMove, Schedule


def from_seed(seed: int) -> Schedule:
    chance = random.Random(f"scarce {seed}")
    calm = _calm(chance, seed)
    changes = _capacity_changes(chance, calm)
    faults = list(changes)
    at = _tense_moment(chance, calm, changes)
    for _ in range(chance.choice((0, 1, 1, 2, 2))):
        faults.append(schedules.any_fault(chance, calm, at))
        at = _soon_after(chance, at)
    if chance.random() < 0.3:
        # The pause may also come a moment before one of the faults.
        near = chance.choice([at, *(fault.at for fault in faults[len(changes) :])])
        pause_at = _soon_after(chance, max(1, near - 1))
        faults.append(Pause(pause_at, chance.choice((0, 0, 60))))
    return replace(calm, faults=tuple(faults))


def _calm(chance: random.Random, seed: int) -> Schedule:
    """The job of the other schedule with this seed, in a small pool, and with a program that runs longer."""
    calm = replace(schedules.from_seed(seed), faults=(), steps=chance.choice((6, 10, 20, 20, 40)))
    if len(calm.nodes) < 3 and chance.random() < 0.7:
        calm = replace(calm, nodes=(*calm.nodes, 3, 4))
    pods = len(calm.nodes)
    most_optional = pods - 1 if calm.lead_has_ranks else pods - 2
    if most_optional and chance.random() < 0.8:
        calm = replace(
            calm,
            optional_workers=chance.randint(1, most_optional),
            replaces_workers=True,
            renumbers=calm.has_launcher or (not calm.prints_in_pods and chance.random() < 0.8),
            max_restarts=chance.choice((calm.max_restarts, 3, 6)),
        )
    is_too_small = chance.random() < 0.15
    room = chance.randint(1, calm.needed_pods) if is_too_small else chance.randint(calm.needed_pods, pods)
    return replace(calm, room=room, capacity_limit=chance.choice((None, 20, 60)))


def _capacity_changes(chance: random.Random, calm: Schedule) -> list[Fault]:
    assert calm.room is not None
    changes: list[Fault] = []
    missing = len(calm.nodes) - calm.room
    at = round(chance.uniform(0, 30), 2)
    for _ in range(chance.choice((1, 1, 2, 3))):
        pod = chance.randrange(len(calm.nodes))
        flap = Flap(at, chance.choice((5, 14, 16, 30, 50)), chance.choice((2, 10, 20, 35)), times=6)
        weights: dict[Fault, float] = {
            Room(at, chance.randint(1, max(1, missing))): 6 if missing else 0,
            Reclaim(at, pod, chance.choice((2, 12, 30, 45, FOR_GOOD))): 3,
            flap: 2 if missing else 0,
        }
        changes += chance.choices(list(weights), list(weights.values()))
        at = _soon_after(chance, at)
    if calm.capacity_limit and chance.random() < 0.3:
        changes.append(RoomAtMove(0, chance.choice((-0.1, 0, 0.01, POD_START_SECONDS))))
    return changes


def _tense_moment(chance: random.Random, calm: Schedule, changes: list[Fault]) -> float:
    """A time at which the job deals with one of these changes. It is often that of the growth."""
    change = chance.choice(changes)
    if isinstance(change, RoomAtMove):
        return _soon_after(chance, (calm.capacity_limit or 0) - 5)
    returns_at = change.at
    if isinstance(change, Reclaim) and change.seconds < FOR_GOOD:
        returns_at += change.seconds
    grows_at = returns_at + POD_START_SECONDS + FIRST_HOLD_SECONDS
    moments = (_soon_after(chance, change.at), _soon_after(chance, grows_at - 5), grows_at - chance.random())
    return round(chance.choice(moments), 2)


def _soon_after(chance: random.Random, at: float) -> float:
    return round(at + chance.uniform(0, chance.choice((1, 5, 10, 30))), 2)
