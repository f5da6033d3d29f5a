"""Jobs with ``min_workers``, pauses and moves, under seeded schedules and under those that once failed."""

from dataclasses import replace

import pytest

from airflow_mpi_provider.agent import events
from tests.simulation import scarcity
from tests.simulation.checking import check
from tests.simulation.containers import EPOCH
from tests.simulation.schedules import (
    FOR_GOOD,
    FROM_THE_START,
    RESTARTED_CODE,
    Break,
    BreakGpu,
    Cut,
    Evict,
    Flap,
    Pause,
    Raise,
    Reclaim,
    Room,
    RoomAtMove,
    Schedule,
)
from tests.simulation.simulation import Simulation

SCHEDULES = 100
BATCH = 50

SMALL = Schedule(steps=20, renumbers=True, optional_workers=1, room=2)
"""Its ranks start on two of its three pods after 11 s."""
ARRIVAL = Room(15)
"""The third pod starts 3 s later, and the ranks are stopped for it after 28 s."""

REGRESSIONS = {
    "a rank has raised and has not exited when a growth is due": (
        replace(SMALL, faults=(ARRIVAL, Raise(27.5, 1, exit_seconds=1.5)), victims_fail=False),
        "exit",
        [2],
    ),
    "a cut holds up the report of a failure when a growth is due": (
        replace(SMALL, faults=(ARRIVAL, Cut(26, (1,), 5), Raise(27, 1)), victims_fail=False),
        "exit",
        [2],
    ),
    "a broken connection holds up the report of a rank's success when a growth is due": (
        replace(SMALL, faults=(ARRIVAL, Break(26, 1, "neither")), steps=4, upload_steps=3),
        "success",
        [2],
    ),
    "a newcomer arrives while a worker's connection is half open": (
        replace(SMALL, faults=(ARRIVAL, Break(16, 1, "lead"))),
        "success after a restart",
        [2, 3],
    ),
    "a newcomer has a faulty GPU": (
        replace(SMALL, faults=(ARRIVAL, BreakGpu(FROM_THE_START, 2)), restart_on=()),
        "success after a restart",
        [2, 3],
    ),
    "a newcomer with a faulty GPU arrives between two runs": (
        replace(
            SMALL,
            faults=(ARRIVAL, BreakGpu(FROM_THE_START, 2), Raise(16, 0, RESTARTED_CODE)),
            restart_on=(RESTARTED_CODE,),
            save_seconds=3,
            victims_fail=False,
        ),
        "success after a restart",
        [2, 2, 3],
    ),
    "each newcomer leaves while the ranks save for it": (
        replace(SMALL, faults=(Flap(15, 14, 10, times=6),), save_seconds=3),
        "success after a restart",
        [2, 2],
    ),
    "capacity returns during each last call": (
        replace(SMALL, faults=(Flap(1, 16, 2, times=8),), steps=30),
        "success after a restart",
        [3, 3, 2],
    ),
    "a pause comes while the ranks save after a failure that has no restart left": (
        Schedule(
            (Raise(10, 1, RESTARTED_CODE), Pause(20)),
            restart_on=(RESTARTED_CODE,),
            max_restarts=0,
            save_seconds=25,
            victims_fail=False,
        ),
        "exit",
        [3],
    ),
}


def sizes(run: Simulation) -> list[int]:
    return [generation.size for generation in run.cluster.training.generations.values()]


@pytest.mark.parametrize("first", range(0, SCHEDULES, BATCH))
def test_seeded_schedules(first: int) -> None:
    for seed in range(first, first + BATCH):
        check(scarcity.from_seed(seed))


@pytest.mark.parametrize("name", REGRESSIONS)
def test_regression(name: str) -> None:
    schedule, outcome, expected_sizes = REGRESSIONS[name]
    run = check(schedule)
    assert (run.outcome, sizes(run)) == (outcome, expected_sizes), run.report()


def test_the_ranks_do_not_wait_for_an_evicted_worker_that_has_used_its_whole_grace_period() -> None:
    run = check(replace(SMALL, faults=(Reclaim(10, 2, FOR_GOOD),), room=3, save_seconds=100, grace=10))

    resumed_at = run.state.faults[0].resumed_at
    assert resumed_at is not None
    assert resumed_at - EPOCH < 10 + run.schedule.grace + 5


@pytest.mark.parametrize("has_launcher", [False, True])
def test_a_job_starts_small_grows_shrinks_and_grows_again(has_launcher: bool) -> None:
    faults = (ARRIVAL, Reclaim(45, 1, 20))

    run = check(replace(SMALL, faults=faults, steps=30, save_seconds=3, has_launcher=has_launcher))

    assert (run.outcome, sizes(run)) == ("success after a restart", [2, 3, 2, 3])
    assert (run.state.restarts, run.state.uncounted) == (3, 2)


def test_a_job_grows_back_when_the_node_of_an_evicted_worker_dies() -> None:
    faults = (Evict(10, 2), Cut(15, (2,), FOR_GOOD))

    run = check(replace(SMALL, faults=faults, room=4, save_seconds=25, steps=30, renumbers=False))

    assert sizes(run) == [3, 2, 3]


def test_a_worker_makes_room_for_the_next_lead() -> None:
    run = check(replace(SMALL, faults=(Reclaim(10, 0, FOR_GOOD),), room=3))

    assert (run.outcome, sizes(run)) == ("success after a restart", [3, 2])
    assert len(run.task.made_room_at) == 1


def test_one_loss_does_not_keep_its_successor_waiting() -> None:
    run = check(replace(SMALL, faults=(Evict(10, 2),), room=3))

    assert sizes(run) == [3, 3]


@pytest.mark.parametrize("code_after_save", [0, 143])
@pytest.mark.parametrize("has_launcher", [False, True])
def test_ranks_that_save_for_a_pause_have_neither_failed_nor_succeeded(
    has_launcher: bool, code_after_save: int
) -> None:
    schedule = Schedule((Pause(10),), renumbers=True, save_seconds=25, code_after_save=code_after_save)

    run = check(replace(schedule, has_launcher=has_launcher))

    assert run.outcome == "paused"
    assert [rank.killed_by for rank in run.cluster.training.ranks] == ["", "", ""]


@pytest.mark.parametrize(
    ("seconds_before", "outcome"), [(-0.1, "moved"), (-0.002, "moved"), (0, "success"), (3, "success")]
)
def test_room_that_comes_at_the_move_gives_one_attempt_at_a_time(seconds_before: float, outcome: str) -> None:
    run = check(replace(SMALL, faults=(RoomAtMove(0, seconds_before),), room=1, capacity_limit=20))

    assert run.outcome == outcome


def test_a_job_that_has_its_min_workers_does_not_move() -> None:
    run = check(replace(SMALL, capacity_limit=5))

    assert (run.outcome, run.state.faults, run.state.phase) == ("success", (), events.ENDED)


def test_a_seed_always_gives_the_same_timeline() -> None:
    for seed in range(5):
        schedule = scarcity.from_seed(seed)
        assert Simulation(schedule).report() == Simulation(schedule).report()
