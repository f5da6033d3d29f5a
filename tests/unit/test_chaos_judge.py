"""A count of 0 means something only if the chaos run's judge notices what is wrong."""

import math
from dataclasses import replace

import pytest

from benchmarks.chaos.judge import (
    Evidence,
    Pause,
    Strike,
    Summary,
    executions,
    second_runs,
    wrong_changes,
    wrong_culprit,
    wrong_summary,
    wrong_verdict,
)
from benchmarks.chaos.plan import (
    CRASH_CODE,
    PAIRS,
    SEQUENCES,
    Change,
    CrashOutcome,
    Fault,
    Moment,
    Phase,
    Place,
    Stage,
    plan,
)

JOB = replace(
    plan(1, 0, ["native"])[0],
    workers=2,
    exit_code=0,
    culprit=1,
    faults=(Fault.EVICT_WORKER,),
    moment=Moment.RUNNING,
)
FAILING = replace(JOB, exit_code=7)
WITHOUT_RESTARTS = replace(JOB, faults=(Fault.EVICT_FOR_GOOD,))

WORKER = Strike(Fault.EVICT_WORKER, "job0-abc-0-worker-0-xyz")
LEAD = Strike(Fault.EVICT_LAUNCHER, "job0-abc-0-launcher-xyz")
SECOND_LEAD = Strike(Fault.EVICT_LAUNCHER, "job0-abc-1-launcher-xyz")
CRASH = Strike(Fault.CRASH, "run0")
CRASH_ERROR = f"JobFailedError: Rank 1 ended with exit code {CRASH_CODE}"


def mark_line(what, run, job_id="first", alternative=0, workers=2):
    pods = f"job0-abc-{run}-worker-0-xyz,job0-abc-{run}-launcher-xyz"
    return f"{what} run{run} {pods} {job_id} {alternative} {run} {workers}\n"


def evidence(marks, job=JOB, state="success", tries=1, strikes=(), **fields):
    """``marks`` are words such as ``start:0``, whose number is both the run and its attempt."""
    text = "".join(mark_line(*word.split(":")) for word in marks.split())
    return Evidence(job, executions(text), state, tries, tuple(strikes), **fields)


@pytest.mark.parametrize(
    ("case", "wrong"),
    [
        (evidence("start:0 end:0", result="run0"), False),
        (evidence("start:0 end:0", result=None), True),
        (evidence("start:0 alive:0", result="run0"), True),
        (evidence("start:0 start:1 end:1", strikes=[WORKER], result="run0"), True),
        (evidence(""), True),
        (evidence("start:0 end:0", state="deferred"), True),
        (evidence("start:0 end:0", FAILING), True),
        (evidence("start:0 end:0", FAILING, "failed", error="JobFailedError: exit code 7"), False),
        (evidence("start:0 end:0", FAILING, "failed", error="JobFailedError: exit code 70"), True),
        (evidence("start:0 end:0", FAILING, "failed", error="ClusterError: exit code 7"), True),
        (evidence("start:0", JOB, "failed", strikes=[WORKER], error="JobDisruptedError"), True),
        (evidence("start:0", WITHOUT_RESTARTS, "failed", strikes=[WORKER], error="JobDisruptedError"), False),
        (evidence("start:0", WITHOUT_RESTARTS, "failed", strikes=[WORKER], error="JobFailedError"), True),
    ],
)
def test_verdicts(case, wrong):
    assert bool(wrong_verdict(case)) == wrong


@pytest.mark.parametrize(
    ("strike", "lead_lasted_seconds", "log", "excused"),
    [
        (LEAD, 1, "", True),
        (LEAD, math.inf, "", False),
        (LEAD, 1, 'Result: "run0"', False),
        (SECOND_LEAD, 1, "", False),
        (WORKER, 1, "", False),
        (Strike(Fault.CUT_API), math.inf, "", False),
    ],
)
def test_a_result_may_be_lost_only_with_a_lead_that_nothing_could_read(
    strike, lead_lasted_seconds, log, excused
):
    case = evidence("start:0 end:0", strikes=[strike], lead_lasted_seconds=lead_lasted_seconds, log=log)
    assert (wrong_verdict(case) is None) == excused


@pytest.mark.parametrize(("lead_lasted_seconds", "excused"), [(1, True), (math.inf, False)])
def test_the_same_holds_for_the_exit_code_and_the_culprit(lead_lasted_seconds, excused):
    case = evidence("start:0 end:0", FAILING, "failed", strikes=[LEAD], error="JobFailedError: It failed")
    case = replace(case, lead_lasted_seconds=lead_lasted_seconds)
    assert (wrong_verdict(case) is None) == excused
    assert (wrong_culprit(case) is None) == excused


@pytest.mark.parametrize(
    ("strikes", "gap_seconds", "may_fail", "may_restart"),
    [
        ([CRASH, WORKER], 5, True, False),
        ([CRASH, LEAD], 5, True, False),
        ([WORKER, CRASH], 5, False, True),
        ([LEAD, CRASH], 5, False, True),
        ([CRASH, WORKER], 1, True, True),
        ([WORKER, CRASH], 1, True, True),
    ],
)
def test_the_first_of_a_crash_and_a_disruption_decides(strikes, gap_seconds, may_fail, may_restart):
    job = replace(JOB, faults=tuple(strike.fault for strike in strikes), gap_seconds=gap_seconds)
    failed = evidence("start:0", job, "failed", strikes=strikes, error=CRASH_ERROR)
    restarted = evidence("start:0 start:1 end:1", job, strikes=strikes, result="run1")
    assert (wrong_verdict(failed) is None) == may_fail
    assert (wrong_verdict(restarted) is None) == may_restart
    assert (not list(second_runs(restarted))) == may_restart


def test_a_crash_stands_if_the_disruption_found_no_target():
    job = replace(JOB, faults=(Fault.EVICT_WORKER, Fault.CRASH), gap_seconds=5)
    failed = evidence("start:0", job, "failed", strikes=[CRASH], error=CRASH_ERROR)
    assert failed.missed == 1
    assert wrong_verdict(failed) is None
    assert wrong_verdict(replace(failed, error="JobDisruptedError"))
    assert wrong_verdict(evidence("start:0 start:1 end:1", job, strikes=[CRASH], result="run1"))


@pytest.mark.parametrize(
    ("case", "count"),
    [
        (evidence("start:0 end:0", tries=3), 0),
        (evidence("start:0 end:0 start:1 end:1", tries=2), 1),
        (evidence("start:0 start:1 end:1", tries=2), 1),
        (evidence("start:0 start:1 end:1", strikes=[WORKER]), 0),
        (evidence("start:0 start:1 end:1", WITHOUT_RESTARTS, strikes=[WORKER]), 1),
        (evidence("start:0 start:1 alive:0 end:1", strikes=[WORKER]), 1),
        (evidence("start:0 start:1 end:1 start:2 end:2", strikes=[WORKER]), 1),
        (evidence("start:0 start:1 start:2 end:2", strikes=[WORKER, SECOND_LEAD]), 0),
        (evidence("start:0 start:1 start:2 end:2", strikes=[WORKER, LEAD]), 1),
        (evidence("start:0 end:0 start:1 end:1", FAILING, tries=2), 0),
        (evidence("start:0 end:0 start:1 end:1", FAILING, tries=1), 1),
        (evidence("start:0 start:1 end:1", strikes=[CRASH], tries=2), 0),
        (evidence("start:0 start:1 end:1", strikes=[CRASH], tries=1), 1),
    ],
)
def test_second_runs(case, count):
    assert len(list(second_runs(case))) == count


def test_a_launcher_belongs_to_the_runs_that_it_has_started():
    first, second = evidence("start:0 start:1").executions
    assert first.involves(LEAD.victim)
    assert not second.involves(LEAD.victim)


@pytest.mark.parametrize(
    ("fault", "fields", "wrong"),
    [
        (Fault.HANG, {"log": "rank 1 in pod p hangs at"}, False),
        (Fault.HANG, {"log": "Rank 0 in pod p on node n hangs at"}, True),
        (Fault.HANG, {"log": "the job stalled"}, True),
        (Fault.CUT_API, {"log": "rank 1 in pod p hangs at"}, True),
        (Fault.CUT_API, {"error": "JobFailedError: Rank 1 in"}, False),
        (Fault.CUT_API, {"error": "JobFailedError: Rank 0 in"}, True),
        (Fault.CUT_API, {"error": "JobFailedError: The launcher"}, True),
    ],
)
def test_culprits(fault, fields, wrong):
    assert bool(wrong_culprit(evidence("", strikes=[Strike(fault)], **fields))) == wrong


def scarce(change, *lines, **fields):
    """The evidence of a job of two workers that meets this change. Its alternative has one worker."""
    job = replace(JOB, faults=(Fault.CUT_API,), stages=(Stage(change, Fault.CUT_API, Phase.EARLY),))
    return replace(Evidence(job, executions("".join(lines)), "success", 1, ()), **fields)


FIRST = mark_line("start", 0)
SMALL = mark_line("start", 0, workers=1)
SAVED = mark_line("saved", 0)
MOVED = mark_line("end", 1, alternative=1, workers=1)
POOL_LOST = (Strike(Change.LOSE_POOL, WORKER.victim),)
PAUSED = (Strike(Change.PAUSE, "run0"),)
CLEARED = (Strike(Fault.CLEAR, "first"),)


@pytest.mark.parametrize(
    ("case", "count"),
    [
        (scarce(Change.LOSE_POOL, FIRST, MOVED, strikes=POOL_LOST), 0),
        (scarce(Change.LOSE_POOL, FIRST, MOVED, FIRST, strikes=POOL_LOST), 1),
        (scarce(Change.LOSE_POOL, FIRST, MOVED, strikes=POOL_LOST, stray_pods=("pod",)), 1),
        (scarce(Change.GROW, SMALL, mark_line("end", 1)), 0),
        (scarce(Change.GROW, SMALL, mark_line("end", 1, workers=1)), 1),
        (scarce(Change.GROW, mark_line("end", 0, workers=1), mark_line("end", 1)), 1),
        (scarce(Change.PAUSE, FIRST, SAVED, mark_line("end", 1), strikes=PAUSED), 0),
        (scarce(Change.PAUSE, FIRST, mark_line("end", 1, job_id="second"), strikes=PAUSED), 1),
        (scarce(Change.PAUSE, FIRST, mark_line("end", 1, job_id="second"), strikes=CLEARED), 0),
    ],
)
def test_second_runs_around_a_move_a_growth_and_a_pause(case, count):
    assert len(list(second_runs(case))) == count


@pytest.mark.parametrize(
    ("case", "wrong"),
    [
        (scarce(Change.LOSE_POOL, FIRST, MOVED, strikes=POOL_LOST), False),
        (scarce(Change.LOSE_POOL, FIRST, MOVED), True),
        (scarce(Change.LOSE_POOL, FIRST, strikes=POOL_LOST, stuck_at=Change.LOSE_POOL), True),
        (scarce(Change.GROW, SMALL), False),
        (scarce(Change.PAUSE, SMALL), True),
        (scarce(Change.PAUSE, FIRST, SAVED, strikes=PAUSED, pauses=(Pause(0),)), False),
        (scarce(Change.PAUSE, FIRST, strikes=PAUSED, pauses=(Pause(0),)), True),
        (scarce(Change.PAUSE, FIRST, SAVED, strikes=PAUSED, pauses=(Pause(0, live_pods=("pod",)),)), True),
        (scarce(Change.PAUSE, FIRST, SAVED, strikes=PAUSED, pauses=(Pause(0, marks_while_paused=1),)), True),
    ],
)
def test_moves_sizes_and_pauses(case, wrong):
    assert bool(list(wrong_changes(case))) == wrong


@pytest.mark.parametrize(
    "mistake", [{"alternative": 0}, {"restarts": 0}, {"workers": 2}, {"job_id": "other"}]
)
def test_the_result_must_describe_the_last_run(mistake):
    right = Summary("first", alternative=1, restarts=1, workers=1)
    case = scarce(Change.LOSE_POOL, FIRST, MOVED, summary=right)
    assert wrong_summary(case) is None
    assert wrong_summary(replace(case, summary=replace(right, **mistake)))


def test_the_seed_decides_the_plan():
    backends = ["native", "kubeflow"]
    assert plan(100, 1, backends) == plan(100, 1, backends)
    assert plan(100, 1, backends) != plan(100, 2, backends)


def test_a_hundred_jobs_meet_every_fault_and_every_pair():
    jobs = plan(100, 1, ["native"])
    pairs = [job for job in jobs if job.is_pair]
    assert len(pairs) == 25
    assert {job.faults for job in pairs} == set(PAIRS)
    assert {fault for job in jobs for fault in job.faults} == set(Fault)
    crash_outcomes = {job.crash_outcome for job in pairs if Fault.CRASH in job.faults}
    assert crash_outcomes == set(CrashOutcome)
    assert {tuple(stage.change for stage in job.stages) for job in jobs if job.stages} == set(SEQUENCES)
    assert {job.place for job in jobs if job.place} == set(Place)
