"""Which ranks are named as stragglers, from samples that are drawn by chance."""

import random

import pytest

from airflow_mpi_provider.agent.readings import Profile
from airflow_mpi_provider.agent.stragglers import Stragglers

SAMPLES = 20
"""In one reading, which stands for two seconds."""


def profile(dice, waiting_share, extra_share=0.0, extra_line="train.py:9 in augment", **fields):
    draws = [dice.random() for _ in range(SAMPLES)]
    waiting = sum(draw < waiting_share for draw in draws)
    extra = sum(draw >= 1 - extra_share for draw in draws)
    working = {"train.py:5 in forward": SAMPLES - waiting - extra}
    working[extra_line] = working.get(extra_line, 0) + extra
    working = {line: count for line, count in working.items() if count}
    return Profile(SAMPLES, waiting, working, **{"has_steps": True, "has_moved": bool(working)} | fields)


def named(size, seconds, profile_of):
    """The first findings for each rank, with the time at which they came."""
    stragglers = Stragglers()
    found = {}
    for at in range(2, seconds + 1, 2):
        for rank in range(size):
            stragglers.add(rank, profile_of(rank, at))
        stragglers.judge(range(size))
        for finding in stragglers.findings:
            found.setdefault(finding.rank, (finding, at))
    return found


@pytest.mark.parametrize("size", [2, 3, 8, 256])
@pytest.mark.parametrize("communication", [0, 0.2])
@pytest.mark.parametrize("seed", range(3))
def test_a_rank_that_is_30_percent_slower_is_named_with_its_line(size, communication, seed):
    dice = random.Random(seed)
    slow = dice.randrange(size)

    def of(rank, at):
        return profile(dice, communication, 0.23) if rank == slow else profile(dice, communication + 0.23)

    [(finding, at)] = named(size, 50, of).values()
    assert (finding.rank, finding.line) == (slow, "train.py:9 in augment")
    assert finding.lost_share == pytest.approx(0.23, abs=0.09)
    assert at >= 20


@pytest.mark.parametrize(("size", "hours"), [(2, 12), (8, 3), (256, 0.1)])
@pytest.mark.parametrize("waiting", [0.05, 0.5])
def test_chance_names_nobody_in_a_long_run(size, hours, waiting):
    dice = random.Random(size)
    assert named(size, int(hours * 3600), lambda rank, at: profile(dice, waiting)) == {}


def test_all_ranks_of_a_slow_pod_are_named():
    dice = random.Random(0)
    found = named(
        16, 50, lambda rank, at: profile(dice, 0.02, 0.4) if rank // 4 == 2 else profile(dice, 0.42)
    )
    assert sorted(found) == [8, 9, 10, 11]


def test_a_rank_that_waits_for_a_slower_one_keeps_nobody_waiting():
    dice = random.Random(0)
    shares = {1: 0.0, 2: 0.4}
    assert list(named(8, 120, lambda rank, at: profile(dice, shares.get(rank, 0.6)))) == [1]


def test_a_rank_that_turns_slow_late_is_named_soon_after():
    dice = random.Random(0)

    def of(rank, at):
        return profile(dice, 0.05 if rank == 3 or at <= 600 else 0.35)

    [(finding, at)] = named(4, 700, of).values()
    assert finding.rank == 3
    assert 600 < at <= 640


def test_workers_are_not_named_for_a_coordinator_that_waits():
    dice = random.Random(0)
    assert named(4, 120, lambda rank, at: profile(dice, 0.9 if rank == 0 else 0.05)) == {}


@pytest.mark.parametrize(
    ("busy", "period", "length"), [(0, 10_000, 90), (0, 30, 10), (0, 6, 2), (2, 10_000, 90), (2, 30, 10)]
)
def test_without_steps_a_rank_that_downloads_or_evaluates_alone_is_not_named(busy, period, length):
    dice = random.Random(0)

    def of(rank, at):
        if at % period >= length:
            return profile(dice, 0.05, has_steps=False)
        return profile(dice, 0, 1, has_steps=False) if rank == busy else profile(dice, 1, has_steps=False)

    assert named(4, 300, of) == {}


@pytest.mark.parametrize(("line", "expected"), [("train.py:30 in save", []), ("train.py:5 in forward", [0])])
def test_without_steps_rank_0_is_named_only_for_work_that_all_ranks_do(line, expected):
    dice = random.Random(0)

    def of(rank, at):
        return profile(dice, 0.3, has_steps=False) if rank else profile(dice, 0, 0.3, line, has_steps=False)

    assert list(named(4, 120, of)) == expected


def test_ranks_that_do_nothing_but_wait_and_print_have_a_straggler():
    dice = random.Random(0)

    def of(rank, at):
        return profile(dice, 0, 1) if rank == 2 else profile(dice, 1, has_moved=rank == 0)

    assert list(named(3, 30, of)) == [2]
