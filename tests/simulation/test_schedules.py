"""The invariants hold under seeded schedules, and under those that once broke one."""

from dataclasses import replace

import pytest

from airflow_mpi_provider.agent import budget
from tests.simulation import schedules
from tests.simulation.checking import check
from tests.simulation.schedules import FOR_GOOD, Break, Cut, Evict, Hang, Raise, Schedule
from tests.simulation.simulation import Simulation

SCHEDULES = 400
BATCH = 50

REGRESSIONS = {
    "a lead that hears its workers and is not heard": (
        Schedule((Cut(1.2, (0,), FOR_GOOD, "out"),), nodes=(0, 1, 0), save_seconds=25, victims_fail=False),
        "lead lost",
    ),
    "the lead is cut off while rank 0 uploads": (
        Schedule((Cut(15, (0,), FOR_GOOD),), steps=3, upload_steps=20),
        "lead lost",
    ),
    "a finished worker is replaced during a short cut of the lead": (
        Schedule((Cut(14.3, (0,), 10), Evict(16.5, 1, grace=1)), nodes=(0, 1), steps=3, upload_steps=8),
        "success",
    ),
    "the culprit's connection is half open": (
        Schedule((Break(10, 2, "neither"), Raise(10.5, 2, is_hardware=True))),
        "success after a restart",
    ),
    "the news of an eviction comes after the victims' errors": (
        Schedule((Cut(10, (0,), 10), Evict(15, 1)), lead_has_ranks=False, has_launcher=True),
        "success after a restart",
    ),
    "a worker returns to mpirun without its daemon": (
        Schedule((Cut(10, (1,), 13.9),), has_launcher=True, save_seconds=25, victims_fail=False),
        "success after a restart",
    ),
    "a lost worker returns to mpirun while the others save": (
        Schedule((Cut(10, (1,), 30),), has_launcher=True, save_seconds=25, victims_fail=False),
        "success after a restart",
    ),
    "two cuts that the workers survive outlast the stall limit": (
        Schedule((Cut(15.7, (0, 1, 2), 11, "out"), Cut(29, (2,), 11, "in")), stall_limit=22),
        "success",
    ),
    "the lead is evicted after its only worker": (
        Schedule(
            (Evict(9, 1, grace=1), Evict(9.5, 0)), nodes=(0, 1), save_seconds=25, replaces_workers=False
        ),
        "disruption",
    ),
    "an evicted worker still hears the lead": (
        Schedule((Cut(10, (2,), FOR_GOOD), Evict(15, 1), Cut(19, (0,), 10)), save_seconds=25),
        "disruption",
    ),
    "the lead is cut off while it takes the stacks": (
        Schedule(
            (Hang(26, 0, survives_sigkill=True), Cut(43.6, (1,), FOR_GOOD, "out")),
            nodes=(0, 0, 1),
            has_launcher=True,
            steps=20,
            victims_fail=False,
        ),
        "lead lost",
    ),
    "a worker's node dies between two leads": (
        Schedule((Evict(10, 0), Cut(11, (1,), FOR_GOOD)), nodes=(0, 1), renumbers=True),
        "disruption",
    ),
    "the only pod is deleted while its node is cut off": (
        Schedule((Cut(10, (0,), FOR_GOOD), Evict(11, 0)), nodes=(0,), steps=30, grace=5),
        "disruption",
    ),
    "an evicted lead is cut off before it can hand over": (
        Schedule(
            (Evict(10, 0), Cut(12.6, (1,), 36, "in"), Cut(12.7, (1,), 14.6)),
            nodes=(0, 0, 2),
            steps=3,
            save_seconds=3,
            victims_fail=False,
            renumbers=True,
        ),
        "lead lost",
    ),
}


@pytest.mark.parametrize("first", range(0, SCHEDULES, BATCH))
def test_seeded_schedules(first: int) -> None:
    for seed in range(first, first + BATCH):
        check(schedules.from_seed(seed))


@pytest.mark.parametrize("name", REGRESSIONS)
def test_regression(name: str) -> None:
    schedule, outcome = REGRESSIONS[name]
    run = check(schedule)
    assert run.outcome == outcome, run.report()


@pytest.mark.parametrize("direction", ["both", "in", "out"])
@pytest.mark.parametrize("pod", [0, 1])
def test_a_cut_of_ten_seconds_raises_no_alarm_whenever_it_begins(pod: int, direction: str) -> None:
    for tenths in range(100, 120):
        run = check(Schedule((Cut(tenths / 10, (pod,), 10.5, direction),), renumbers=True))
        assert run.outcome == "success", run.report()


@pytest.mark.parametrize(
    ("rewards_progress", "seconds_apart", "outcome", "restarts"),
    [
        (True, 100, "success after a restart", 6),
        (True, 30, "disruption after a restart", 3),
        (False, 100, "disruption after a restart", 3),
    ],
)
def test_evictions_after_progress_are_not_counted(
    monkeypatch: pytest.MonkeyPatch, rewards_progress: bool, seconds_apart: int, outcome: str, restarts: int
) -> None:
    monkeypatch.setattr(budget, "PROGRESS_SECONDS", 60)
    evictions = tuple(Evict(number * seconds_apart, number % 3) for number in range(1, 7))

    run = check(Schedule(evictions, steps=200, renumbers=True, rewards_progress=rewards_progress))

    assert (run.outcome, run.state.restarts) == (outcome, restarts)


@pytest.mark.parametrize("has_launcher", [False, True])
def test_with_checkpoints_each_new_one_is_progress(has_launcher: bool) -> None:
    evictions = tuple(Evict(number * 30, number % 3) for number in range(1, 7))
    schedule = Schedule(evictions, steps=60, renumbers=True, rewards_progress=True, has_checkpoints=True)

    run = check(replace(schedule, has_launcher=has_launcher, lead_has_ranks=not has_launcher))

    assert (run.outcome, run.state.restarts, run.state.uncounted) == ("success after a restart", 6, 6)


def test_a_seed_always_gives_the_same_timeline() -> None:
    for seed in range(10):
        schedule = schedules.from_seed(seed)
        assert Simulation(schedule).report() == Simulation(schedule).report()
