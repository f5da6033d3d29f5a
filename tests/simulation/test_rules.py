"""The judge's lists of rules, and the dealing of positions, each called by itself."""

import math
from dataclasses import replace
from typing import Any

import pytest

from airflow_mpi_provider.agent import culprits, events, judge
from airflow_mpi_provider.agent.culprits import Findings
from airflow_mpi_provider.agent.events import (
    Departure,
    Hang,
    Interruption,
    LastOutput,
    Mistake,
    PrintedException,
    RankExit,
    Verdict,
)
from airflow_mpi_provider.agent.judge import Evidence, Policy
from airflow_mpi_provider.agent.positions import Position, deal

OWN_ERROR = "ValueError: no such column"
ECC_ERROR = "CUDA error: uncorrectable ECC error encountered"
NVLINK_ERROR = "RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error"
LOST_PEER = "RuntimeError: Connection closed by peer"
FAILED = Evidence(Findings([RankExit(0, rank=1, code=75)]), failed_at=100)


def raised(position: int, rank: int, exception: str) -> PrintedException:
    return PrintedException(position, rank, exception, ())


def departure(word: str = events.WORKER_TERMINATED, began_at: float = 100) -> Departure:
    return Departure("pod", "host", word, began_at)


@pytest.mark.parametrize(
    ("word", "at", "cause"),
    [
        (events.TERMINATED, 102, events.DISRUPTION),
        (events.TERMINATED, 103, events.EXIT),
        (events.CUT_OFF, 120, events.DISRUPTION),
    ],
)
def test_the_leads_eviction_excuses_no_earlier_failure(word: str, at: float, cause: str) -> None:
    assert judge.judge(replace(FAILED, interruption=Interruption(word, "", at))).cause == cause


def test_a_worker_that_was_heard_after_a_failure_has_not_caused_it() -> None:
    silent = departure(events.WORKER_SILENT, began_at=101.5)
    assert judge.judge(replace(FAILED, departures=[silent])).cause == events.EXIT


def test_each_cause_outranks_those_after_it() -> None:
    with_ecc_error = replace(FAILED.findings, last_outputs=[LastOutput(1, None, (ECC_ERROR,))])
    additions: list[tuple[dict[str, Any], str]] = [
        ({}, events.EXIT),
        ({"hang": Hang(0, "hangs", ())}, events.COLLECTIVE_TIMEOUT),
        ({"findings": with_ecc_error}, events.HARDWARE),
        ({"program_code": 0}, events.SUCCESS),
        ({"mistake": Mistake("apart", "join")}, events.MISTAKE),
        ({"starts_launcher": True}, events.LAUNCHER),
        ({"departures": [departure()]}, events.DISRUPTION),
        ({"interruption": Interruption(events.RUN_TIMEOUT, "too long")}, events.TIME_LIMIT),
    ]
    evidence = FAILED
    for addition, cause in additions:
        evidence = replace(evidence, **addition)
        assert judge.judge(evidence).cause == cause


@pytest.mark.parametrize(
    ("left_at", "caught_up_at", "cause"),
    [
        (102, None, events.DISRUPTION),
        (103, None, events.EXIT),
        (110, 110, events.DISRUPTION),
        (120, 110, events.EXIT),
    ],
)
def test_a_departure_excuses_no_earlier_failure(
    left_at: float, caught_up_at: float | None, cause: str
) -> None:
    evidence = replace(FAILED, departures=[departure(began_at=left_at)], caught_up_at=caught_up_at)
    assert judge.judge(evidence).cause == cause


CULPRITS = {
    "the first exit": Findings([RankExit(0, 1, code=3), RankExit(1, 0, code=1)]),
    "not one that was told to stop": Findings([RankExit(0, 0, signal=15), RankExit(1, 1, code=1)]),
    "not a victim": Findings([RankExit(1, 0, code=1), RankExit(2, 1, code=1)], [raised(0, 0, LOST_PEER)]),
    "one that raised and has not exited": Findings([], [raised(0, 1, OWN_ERROR)]),
    "one that raised and is slow to exit": Findings(
        [RankExit(2, 0, code=1)], [raised(0, 1, OWN_ERROR), raised(1, 0, LOST_PEER)]
    ),
    "not one whose traceback was only printed": Findings(
        [RankExit(2, 1, code=1)],
        [raised(0, 0, OWN_ERROR), replace(raised(1, 1, OWN_ERROR), is_uncaught=True)],
    ),
    "not one that aborted for a lost peer": Findings(
        [RankExit(0, 0, signal=6), RankExit(1, 1, code=3)], last_outputs=[LastOutput(0, None, (LOST_PEER,))]
    ),
    "not one whose NVLink led to a killed rank": Findings(
        [RankExit(1, 0, code=1), RankExit(2, 1, signal=9)], [raised(0, 0, NVLINK_ERROR)]
    ),
    "one that was killed": Findings([RankExit(1, 1, signal=9)], [raised(0, 0, OWN_ERROR)]),
}


@pytest.mark.parametrize("name", CULPRITS)
def test_the_culprit_is(name: str) -> None:
    culprit = culprits.culprit(CULPRITS[name])
    assert culprit is not None
    assert culprit.rank == 1


def test_a_launchers_notice_without_a_host_finds_the_ranks_exception() -> None:
    uncaught = replace(raised(1, 1, OWN_ERROR), host="pod", is_uncaught=True)
    culprit = culprits.culprit(Findings([RankExit(0, 1, code=1)], [uncaught]))
    assert culprit is not None
    assert culprit.raised == uncaught


def test_a_hardware_error_counts_only_in_the_rank_that_failed_first() -> None:
    exits = [RankExit(1, 0, code=1), RankExit(3, 1, code=1)]
    findings = Findings(exits, [raised(0, 0, OWN_ERROR), raised(2, 1, f"RuntimeError: {ECC_ERROR}")])
    assert judge.judge(Evidence(findings, failed_at=1)).cause == events.EXIT


def test_a_run_stops_soonest_when_it_will_restart() -> None:
    restarting = Policy(restart_on=[75], has_restart=True, stall_limit=60)
    victim = replace(FAILED, findings=replace(FAILED.findings, exceptions=[raised(0, 1, LOST_PEER)]))
    assert judge.stop_time(FAILED, restarting) == 100
    assert judge.stop_time(FAILED, Policy()) == 101
    assert judge.stop_time(victim, restarting) == 102
    assert judge.lacks_culprit(victim)
    assert judge.stop_time(Evidence(silent_since=100), restarting) == 160
    assert judge.stop_time(Evidence(silent_since=100, unreachable_at=150), restarting) == 180
    assert judge.stop_time(Evidence(silent_since=None), restarting) == math.inf


@pytest.mark.parametrize(
    ("word", "policy", "restarts"),
    [
        (events.WORKER_FENCED, Policy(has_restart=True), True),
        (events.WORKER_FENCED, Policy(has_restart=False), False),
        (events.WORKER_TERMINATED, Policy(has_restart=True), False),
        (events.WORKER_TERMINATED, Policy(has_restart=True, replaces_evicted=True), True),
        (events.WORKER_SILENT, Policy(has_restart=True, replaces_evicted=True), False),
        (events.WORKER_SILENT, Policy(has_restart=True, replaces_any=True), True),
        (events.WORKER_LOST, Policy(has_restart=True, replaces_any=True), False),
    ],
)
def test_a_restart_in_place_needs_a_budget_and_a_successor(word: str, policy: Policy, restarts: bool) -> None:
    evidence = Evidence(departures=[departure(word)])
    verdict = Verdict(events.DISRUPTION)
    assert judge.restarts_in_place(verdict, evidence, policy, leaves_nodes=False) == restarts


FIRST = Position("worker-0", 1, 0)
SECOND = Position("worker-1", 1, 1)
SERVER = Position("server-0", 2, 0)


def test_a_worker_gets_the_position_for_which_it_was_made() -> None:
    assert deal([FIRST, SECOND], {"b": SECOND, "a": FIRST}, {}) == {FIRST: "a", SECOND: "b"}


def test_a_worker_keeps_the_position_that_it_held() -> None:
    dealt = deal([FIRST, SECOND], {"moved": FIRST, "new": SECOND}, {SECOND: "moved", FIRST: "gone"})
    assert dealt == {SECOND: "moved", FIRST: "new"}


def test_a_spare_takes_no_position_of_another_role() -> None:
    assert deal([FIRST, SERVER], {"a": FIRST, "spare": FIRST}, {}) == {FIRST: "a"}


def test_a_spare_waits_if_no_position_is_open_to_others() -> None:
    assert deal([FIRST, SECOND], {"a": FIRST, "spare": FIRST}, {FIRST: "a"}, is_flexible=False) == {
        FIRST: "a"
    }
