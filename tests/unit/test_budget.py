"""Which restarts are counted, for a job that Airflow makes again. tests/simulation has the lead's side."""

from dataclasses import replace
from pathlib import Path

import pytest

from airflow_mpi_provider.agent import events
from airflow_mpi_provider.agent.budget import Budget
from airflow_mpi_provider.agent.events import AgentState, Fault, Saves, Tally
from airflow_mpi_provider.job.stored.status import Outcome
from airflow_mpi_provider.job.stored.tracking import Attempt
from airflow_mpi_provider.runner.parsing.parse import parse_job
from airflow_mpi_provider.runner.start import _successor
from tests.support.snapshots import LAUNCHER, T0, WORKERS, evicted, exited, holds, job, pending
from tests.unit.test_lost_nodes import status_at

HOUR = 3600
ATTEMPT = Attempt(job_id="a" * 32)
USED_UP = {"rewards_progress": True, "restarts": 3, "agent": True}


def spec(**params):
    return parse_job(None, {"kind": "mpi", "image": "image", "command": "true"} | params, Path())


def following(status):
    attempt = _successor(ATTEMPT, [], Outcome.of(status))
    return attempt.restarts, attempt.uncounted_restarts


def test_only_an_unset_max_restarts_rewards_progress_and_the_digest_does_not_show_it():
    assert spec().budget(ATTEMPT) == Budget(3, rewards_progress=True)
    assert spec(max_restarts=3).budget(ATTEMPT) == Budget(3, rewards_progress=False)
    assert spec().digest() == spec(max_restarts=3).digest()


@pytest.mark.parametrize(
    ("budget", "cause", "seconds", "is_counted"),
    [
        (Budget(3, True), events.DISRUPTION, HOUR, False),
        (Budget(3, True), events.HARDWARE, HOUR, False),
        (Budget(3, True), events.DISRUPTION, HOUR - 1, True),
        (Budget(3, True), events.EXIT, 24 * HOUR, True),
        (Budget(3, True), events.STALLED, 24 * HOUR, True),
        (Budget(3, False), events.DISRUPTION, 24 * HOUR, True),
        (Budget(3, True, 99, 99), events.DISRUPTION, HOUR, False),
        (Budget(3, True, 100, 100), events.DISRUPTION, HOUR, True),
    ],
)
def test_what_is_counted(budget, cause, seconds, is_counted):
    assert budget.counts(cause, seconds) == is_counted


@pytest.mark.parametrize(("at", "restarts"), [(HOUR + 10, True), (HOUR - 10, False)])
def test_a_fourth_eviction_restarts_only_after_progress(at, restarts):
    status = status_at(job(evicted(LAUNCHER, at), *WORKERS, **USED_UP), at + 1)

    assert (status.state, status.will_restart) == ("Disrupted", restarts)
    assert not restarts or following(status) == (4, 1)


def with_evicted_lead(agent, at, record):
    """The job when Airflow has read the lead's state, and when only a worker's last message tells of it."""
    told = replace(job(evicted(LAUNCHER, at), *WORKERS, **record), agent=agent)
    ended = exited(WORKERS[0], 0, at, events.LEAD_LOST)
    ended = replace(ended, main=replace(ended.main, tally=agent.tally))
    unread = job(evicted(LAUNCHER, at), ended, WORKERS[1], **record)
    return told, unread


def test_progress_counts_from_the_last_restart_in_place():
    fault = Fault(events.DISRUPTION, "", 2, T0 + HOUR, T0 + HOUR, resumed_at=T0 + 2 * HOUR)
    agent = AgentState(events.RUNNING, restarts=3, started_at=T0 + 5, faults=(fault,))
    at = 2 * HOUR + 60

    for snapshot in with_evicted_lead(agent, at, USED_UP | {"restarts": 0}):
        status = status_at(snapshot, at + 1)
        assert (status.restarts, status.will_restart) == (3, False)


def watched(saves, phase=events.RUNNING):
    return AgentState(phase, restarts=3, started_at=T0 + 5, saves=saves)


@pytest.mark.parametrize(
    ("saves", "at", "restarts"),
    [(Saves.NEW, 60, True), (Saves.NONE_NEW, 2 * HOUR, False)],
    ids=["new", "none"],
)
def test_with_checkpoints_only_a_new_one_is_progress(saves, at, restarts):
    for snapshot in with_evicted_lead(watched(saves), at, USED_UP):
        status = status_at(snapshot, at + 60)
        assert (status.state, status.will_restart) == ("Disrupted", restarts)


def test_the_verdict_on_an_eviction_waits_for_the_save_of_the_grace_period():
    lead = evicted(LAUNCHER, 60)
    saving = replace(job(lead, *WORKERS, **USED_UP), agent=watched(Saves.NONE_NEW))
    ended = exited(lead, events.SIGTERM_EXIT, 80, events.TERMINATED)
    ended = replace(ended, main=replace(ended.main, tally=watched(Saves.NEW).tally))

    assert status_at(saving, 79).state == "Running"
    assert status_at(replace(saving, pods=(ended, *WORKERS)), 81).will_restart


def test_a_checkpoint_of_an_earlier_run_is_no_progress():
    left = exited(WORKERS[0], events.SUCCESSOR_EXIT, 30, events.TERMINATED)
    left = replace(left, main=replace(left.main, tally=Tally(2, 0, T0 + 5, Saves.NEW)))
    snapshot = job(evicted(LAUNCHER, 60), left, *WORKERS, **USED_UP)

    assert not status_at(replace(snapshot, agent=watched(Saves.NONE_NEW)), 120).will_restart


def test_the_wait_for_a_worker_is_no_progress():
    fault = Fault(events.DISRUPTION, "", 3, T0 + 60, T0 + 60)
    agent = AgentState(events.RESTARTING, restarts=3, started_at=T0 + 5, faults=(fault,))
    snapshot = replace(job(evicted(LAUNCHER, 2 * HOUR), *WORKERS, **USED_UP), agent=agent)

    assert not status_at(snapshot, 2 * HOUR + 1).will_restart


@pytest.mark.parametrize(("workers", "then"), [(WORKERS, (4, 1)), ((pending("worker"),), (3, 0))])
def test_a_queues_preemption_is_never_counted_and_raises_the_number_if_ranks_ran(workers, then):
    preempted = replace(LAUNCHER, queued=True, disruption=holds("TerminationTarget", 60, "Preempted"))
    snapshot = job(preempted, *workers, restarts=3, pod_group="team", requeues=True)

    status = status_at(snapshot, 61)

    assert (status.cause, status.will_restart, following(status)) == ("suspension", True, then)


@pytest.mark.parametrize(
    ("text", "tally"),
    [
        ("terminated", Tally()),
        ("terminated\nrestarts 2", Tally(2)),
        (Tally(5, 4, T0).added_to("terminated"), Tally(5, 4, T0)),
        (Tally(0, 0, T0, Saves.NEW).added_to("terminated"), Tally(0, 0, T0, Saves.NEW)),
        ("terminated\nrestarts " + "9" * 5000, Tally()),
    ],
    ids=["none", "0.2.0", "whole", "saves", "too long"],
)
def test_a_termination_message_keeps_the_tally(text, tally):
    assert events.split_tally(text) == ("terminated", tally)
