"""Each metric line is one point of its curve, whatever its timestamp and however often it is read."""

import time

import pytest

from airflow_mpi_provider.agent.output.lines import BEGIN, CONTROL
from airflow_mpi_provider.job.stored import tracking
from tests.support.stage import Stage


@pytest.fixture
def log(proxy):
    return proxy.script_log()


def metrics(steps):
    return [f'::metric::{{"step": {step}}}' for step in steps]


def curve(status):
    return [value for _, value in status.history["step"]]


@pytest.mark.parametrize("last_reader", ["first", "second", "third"])
def test_lines_of_one_timestamp_are_one_point_each_through_changes_of_reader(runner, kube, log, last_reader):
    stage = Stage(kube, runner.start()).run()
    moment = time.time()
    log.write(BEGIN, *metrics([0, 0, 1, 2]), at=moment)
    first = runner.supervise(stage.ref, reader="first").wait_for("step = 2")
    first.interrupt()
    assert "step" in stage.root["metadata"]["annotations"][tracking.PROGRESS]
    log.write(*metrics([2, 3]), at=moment)
    if last_reader != "first":
        runner.supervise(stage.ref, reader="second").wait_for("step = 3").interrupt()
    log.write(*metrics([4]), at=moment)
    stage.finish()

    assert curve(runner.supervise(stage.ref, reader=last_reader).result()) == [0, 0, 1, 2, 2, 3, 4]


def test_a_reader_that_stops_before_it_has_caught_up_leaves_no_point_to_be_added_twice(runner, kube, proxy):
    stage = Stage(kube, runner.start()).run()
    lead = kube.pods("launcher")[0]["metadata"]["name"]
    logs = proxy.script_logs()
    moment = time.time()
    logs[lead].write(BEGIN, *metrics(range(5)), at=moment)
    runner.supervise(stage.ref, reader="first").wait_for("step = 4").interrupt()
    # The second reader gets only the start of the log, as when it is stopped in the middle of a long one.
    del logs[lead]
    logs[lead].write(BEGIN, *metrics(range(2)), at=moment)
    runner.supervise(stage.ref, reader="second").wait_for("step = 1").interrupt()
    assert '"reader":"second"' in stage.root["metadata"]["annotations"][tracking.PROGRESS]
    logs[lead].write(*metrics(range(2, 6)), at=moment)
    stage.finish()

    assert curve(runner.supervise(stage.ref, reader="third").result()) == list(range(6))


def test_last_lines_that_the_agent_repeats_for_the_report_add_no_points(runner, kube, log):
    stage = Stage(kube, runner.start()).run()
    lines = [f"[rank 0] {line}" for line in metrics(range(3))]
    log.write(BEGIN, *lines, at=time.time() - 1)
    log.write(*(f"{CONTROL}again {line}" for line in lines))
    stage.finish(code=1)

    assert curve(runner.supervise(stage.ref).result()) == [0, 1, 2]
