"""A count of 0 means something only if the chaos run's judge notices what is wrong."""

from dataclasses import replace

import pytest

from benchmarks.chaos.judge import Evidence, executions, second_runs, wrong_culprit, wrong_verdict
from benchmarks.chaos.plan import Fault, Moment, plan

JOB = replace(plan(1, 0, ["native"])[0], exit_code=0, fault=Fault.EVICT_WORKER, moment=Moment.RUNNING)
BUGGY, DOOMED = replace(JOB, exit_code=7), replace(JOB, fault=Fault.EVICT_FOR_GOOD)
FIRST_POD = "job0-abc-0-worker-0-xyz"


def evidence(marks, job=JOB, state="success", tries=1, **fields):
    """``marks`` are words such as ``start:0``, whose number is both the run and its attempt."""
    pairs = (word.split(":") for word in marks.split())
    text = "".join(f"{what} {run} job0-abc-{run}-worker-0-xyz\n" for what, run in pairs)
    return Evidence(job, executions(text), state, tries, **fields)


@pytest.mark.parametrize(
    ("case", "wrong"),
    [
        (evidence("start:0 end:0", result="0"), False),
        (evidence("start:0 end:0", result=None), True),
        (evidence("start:0 alive:0", result="0"), True),
        (evidence(""), True),
        (evidence("start:0 end:0", state="deferred"), True),
        (evidence("start:0 end:0", BUGGY), True),
        (evidence("start:0 end:0", BUGGY, "failed", error="JobFailedError: exit code 7"), False),
        (evidence("start:0 end:0", BUGGY, "failed", error="ClusterError: exit code 7"), True),
        (evidence("start:0", JOB, "failed", victim=FIRST_POD, error="JobDisruptedError"), True),
        (evidence("start:0", DOOMED, "failed", victim=FIRST_POD, error="JobDisruptedError"), False),
        (evidence("start:0", DOOMED, "failed", victim=FIRST_POD, error="JobFailedError"), True),
    ],
)
def test_verdicts(case, wrong):
    assert bool(wrong_verdict(case)) == wrong


@pytest.mark.parametrize(
    ("case", "count"),
    [
        (evidence("start:0 end:0", tries=3), 0),
        (evidence("start:0 end:0 start:1 end:1", tries=2), 1),
        (evidence("start:0 start:1 end:1", tries=2), 1),
        (evidence("start:0 start:1 end:1", victim=FIRST_POD), 0),
        (evidence("start:0 start:1 end:1", DOOMED, victim=FIRST_POD), 1),
        (evidence("start:0 start:1 alive:0 end:1", victim=FIRST_POD), 1),
        (evidence("start:0 start:1 end:1 start:2 end:2", victim=FIRST_POD), 1),
        (evidence("start:0 end:0 start:1 end:1", BUGGY, tries=2), 0),
        (evidence("start:0 end:0 start:1 end:1", BUGGY, tries=1), 1),
    ],
)
def test_second_runs(case, count):
    assert len(list(second_runs(case))) == count


def test_a_launcher_belongs_to_every_run_of_its_attempt():
    first, second = evidence("start:0 start:1").executions
    assert (first.involves("job0-abc-0-launcher-x"), second.involves("job0-abc-0-launcher-x")) == (
        True,
        False,
    )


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
    assert bool(wrong_culprit(evidence("", replace(JOB, fault=fault, culprit=1), **fields))) == wrong


def test_the_seed_decides_the_plan():
    jobs = plan(200, 1, ["native", "kubeflow"])
    assert jobs == plan(200, 1, ["native", "kubeflow"]) != plan(200, 2, ["native", "kubeflow"])
    assert {job.fault for job in jobs} == set(Fault)
