"""What a task stores for the page: the pods, the timeline, no secrets, and bounded records of its tries."""

import json
from dataclasses import replace

import pytest

from airflow_mpi_provider._airflow.compat import try_records
from airflow_mpi_provider._airflow.compat.masking import hide_all
from airflow_mpi_provider._airflow.compat.page_values import masked_status
from airflow_mpi_provider.agent.events import AgentState, Fault
from airflow_mpi_provider.job.stored.status import Cause, FailureReport, State
from airflow_mpi_provider.kubernetes.states.snapshot import Verdict
from airflow_mpi_provider.runner.status_tracker import StatusTracker
from tests.support.snapshots import LAUNCHER, T0, WORKERS, evicted, exited, job, running
from tests.support.statuses import BEGUN, measured, status

W0, W1 = WORKERS
SUCCESSOR = running("worker", 2, created=60, since=62)
RUNNING = Verdict(State.RUNNING, started_at=T0 + 5)


def tracked(snapshot, *verdicts, report=None):
    tracker = StatusTracker(snapshot)
    for verdict in verdicts:
        tracker.note(snapshot, verdict, T0 + 100)
    return tracker.status(snapshot, verdicts[-1], T0 + 100, report)


@pytest.mark.parametrize(
    ("pods", "blamed", "listed"),
    [
        ((LAUNCHER, evicted(W0, 50), W1), None, (LAUNCHER, W0, W1)),
        ((LAUNCHER, evicted(W0, 50), W1, SUCCESSOR), None, (LAUNCHER, W1, SUCCESSOR)),
        ((LAUNCHER, W0, evicted(W1, 50), SUCCESSOR), None, (LAUNCHER, W0, SUCCESSOR)),
        ((LAUNCHER, evicted(W0, 50), W1, SUCCESSOR), W0.name, (W0, LAUNCHER, SUCCESSOR)),
        ((exited(LAUNCHER, 1, 50), running("launcher", 1, created=60)), None, (running("launcher", 1),)),
    ],
    ids=["no successor yet", "a successor", "of the newer worker", "the lost pod is blamed", "a second lead"],
)
def test_a_successor_takes_the_place_of_the_pod_that_it_replaces(pods, blamed, listed):
    found = tracked(job(*pods), RUNNING, report=FailureReport(headline="Lost.", pod=blamed))
    assert [pod.name for pod in found.pods] == [pod.name for pod in listed]
    assert found.pod_count == len(listed)


@pytest.mark.parametrize(
    ("verdict", "policy", "agent", "state"),
    [
        (Verdict(State.SUCCEEDED), "Running", None, "Stopped"),
        (Verdict(State.SUCCEEDED), "None", None, "Left running"),
        (Verdict(State.SUCCEEDED), "None", AgentState("ended"), "Stopped"),
        (Verdict(State.FAILED, cause=Cause.RUN_TIMEOUT), "None", None, "Stopped"),
    ],
)
def test_a_job_that_has_ended_lists_no_pod_as_running(verdict, policy, agent, state):
    snapshot = replace(job(exited(LAUNCHER, 0, 50), *WORKERS, clean_pod_policy=policy), agent=agent)
    assert [pod.state for pod in tracked(snapshot, verdict).pods] == ["Completed", state, state]


def test_the_healthy_stretch_before_a_fault_does_not_carry_its_reason():
    reason = "pod master-0 was deleted"
    unconfirmed = replace(RUNNING, reason=reason)
    confirmed = replace(unconfirmed, state=State.DISRUPTED, cause=Cause.DISRUPTION, finished_at=T0 + 90)

    timeline = tracked(job(LAUNCHER, *WORKERS), RUNNING, unconfirmed, confirmed).timeline

    assert [(step.state, step.reason) for step in timeline[1:]] == [("Running", ""), ("Disrupted", reason)]


def test_the_timeline_shows_a_stall_for_as_long_as_it_counts_as_lost():
    stall = Fault("stall", "the job stalled", 0, began_at=T0 + 20, at=T0 + 80, resumed_at=T0 + 85)
    agent = AgentState("running", restarts=1, started_at=T0 + 5, faults=(stall,), lost_seconds=65)

    found = tracked(replace(job(LAUNCHER, *WORKERS), agent=agent), RUNNING)

    disrupted, resumed = found.timeline[-2:]
    assert resumed.at - disrupted.at == found.lost_seconds == 65


def job_that_reports(text):
    report = {"headline": text, "output": [text], "stacks": [text], "events": [text], "advice": [text]}
    reported = status(text, state="Failed", cause="program", report=report, warnings=[text], **measured(text))
    return reported.model_copy(update={"job": status().job, "pods": ()})


@pytest.mark.parametrize("secret", ["hunter2", 'a "quoted\\ pässword'])
def test_no_text_of_a_status_keeps_a_secret(secret):
    masked = masked_status(job_that_reports(f"at {secret}."), lambda text: text.replace(secret, "***"))
    assert masked == job_that_reports("at ***.")


def test_a_secret_that_is_a_number_is_masked_in_results_metrics_and_curves():
    curves = {"pin": [(BEGUN, 1.5), (BEGUN + 1, 20262027)], "loss": [(BEGUN, 0.20262027)]}
    reported = status(result=[20262027], metrics={"pin": 20262027, "loss": 0.20262027}, history=curves)

    masked = masked_status(reported, lambda text: text.replace("20262027", "***"))

    assert (masked.result, masked.metrics) == (["***"], {"pin": "***", "loss": 0.20262027})
    assert masked.history == {"pin": ((BEGUN, 1.5),), "loss": ((BEGUN, 0.20262027),)}


def test_a_status_keeps_its_state_and_figures_when_all_its_texts_are_hidden():
    hidden = masked_status(job_that_reports("hunter2"), hide_all)
    assert (hidden.state, hidden.cause, hidden.gpu_seconds) == ("Failed", "program", 8 * 5400)
    assert "hunter2" not in hidden.model_dump_json()


def test_the_record_of_a_large_try_keeps_its_report_and_fits_the_state_store():
    report = FailureReport(headline="h" * 1400, output=("o" * 130,) * 50, stacks=("s" * 130,) * 50)
    curves = {
        f"metric-{number}": [(BEGUN + at + 0.123, 1 / (at + 3)) for at in range(128)] for number in range(16)
    }
    large = status(state="Failed", report=report, history=curves, result="r" * 30_000, **measured())

    kept = try_records.shortened(large)

    assert (kept.report, kept.metrics, kept.usage) == (large.report, large.metrics, large.usage)
    assert kept.history["metric-0"][-1] == large.history["metric-0"][-1]
    assert 517 in [rank.rank for rank in kept.overview.ranks]
    assert len(json.dumps(kept.model_dump_json())) < 65_535
