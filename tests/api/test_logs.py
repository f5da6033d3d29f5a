"""Each line once and in order, from a stand-in for the kubelet behind a proxy that breaks streams."""

import json
import time

import psutil
import pytest

from airflow_mpi_provider.agent import channel, events
from airflow_mpi_provider.agent.output.lines import BEGIN, PROGRAM_START
from airflow_mpi_provider.agent.output.reports import PART
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.runner.logs.return_value import read_return_value
from sandbox.proxy import LOG
from tests.support.jobs import Running
from tests.support.kube import wait_for
from tests.support.stage import Stage, condition


@pytest.fixture
def log(proxy):
    return proxy.script_log()


@pytest.fixture
def stage(runner, kube, log):
    return Stage(kube, runner.start()).run()


def test_lines_of_one_timestamp_come_once_however_the_stream_breaks(runner, stage, proxy, log):
    moment, lines = time.time(), [f"line {number // 2}" for number in range(60)]
    log.write(BEGIN, at=moment)
    watching = runner.supervise(stage.ref)
    for part in range(3):
        wait_for(lambda: proxy.open_streams(LOG))
        proxy.cut_streams(LOG, mid_line=part % 2 == 0)
        log.write(*lines[part * 20 : part * 20 + 20], at=moment)
        wait_for(lambda: len(watching.lines) >= part * 20 + 20)  # noqa: B023
    stage.finish()
    watching.result()
    assert (watching.lines, watching.warned) == (lines, [])


def test_a_gap_that_rotation_left_is_reported(runner, stage, proxy, log):
    log.write(BEGIN, "first")
    watching = runner.supervise(stage.ref).wait_for("first")
    with proxy.reset(path=LOG):
        proxy.cut_streams(LOG)
        log.write("lost")
        log.rotate()
        log.write("last")
    watching.wait_for("last")
    assert watching.lines == ["first", "last"]
    assert "the cluster no longer has them" in watching.warned[0]


def test_a_missing_beginning_is_reported_and_the_result_is_read_from_the_events(runner, stage, log):
    log.write(BEGIN, '::result::{"loss": 0.5}')
    log.rotate()
    state = events.AgentState(events.ENDED, result={"loss": 0.5})
    log.write("epoch 900", channel.encode(state, stage.name("launcher")).decode().strip())
    stage.finish()
    watching = runner.supervise(stage.ref)
    assert watching.result().result == {"loss": 0.5}
    assert watching.lines == ["epoch 900"]
    assert "first lines" in watching.warned[0]


@pytest.mark.parametrize(
    ("command", "warned"), [('bash -c "python $SCRIPT | tee log"', True), ("python t.py | tee log", False)]
)
def test_whoever_sees_a_success_warns_of_a_traceback_that_a_pipe_hid(runner, kube, log, command, warned):
    stage = Stage(kube, runner.start(command=command)).run()
    log.write(BEGIN, "Traceback (most recent call last):", '  File "t.py", line 1', "KeyError: 1")
    stage.finish()
    watching = runner.supervise(stage.ref, get_logs=False)
    assert watching.result().state == "Succeeded"
    assert ["KeyError: 1" in each and "pipefail" in each for each in watching.warned] == [True] * warned


def test_a_large_return_value_is_read_from_what_rotation_left_or_is_known_to_be_lost(runner, stage, log):
    def value():
        return runner.call(lambda backend, _: read_return_value(backend, stage.ref, 2)).result()

    log.write(BEGIN, f"{PART}0 first")
    log.rotate()
    log.write(f"[1,0]<stdout>:{PART}1 second")
    stage.finish()
    assert value() is None
    log.write(f"{PART}0 first", f"{PART}1 second")
    assert value() == "firstsecond"


def test_the_result_is_read_when_the_watch_on_pods_lags_behind_the_jobs_success(runner, kube, proxy, log):
    stage = Stage(kube, runner.start())
    stage.create_pods()
    watching = runner.supervise(stage.ref).wait_for("pulling images")
    wait_for(lambda: proxy.silence_streams("/pods"))
    log.write(BEGIN, "::result::7")
    stage.finish()
    assert watching.result().result == 7


def test_the_result_is_read_after_an_outage_that_begins_as_the_job_ends(runner, stage, proxy, log):
    log.write(BEGIN, "first")
    watching = runner.supervise(stage.ref).wait_for("first")
    proxy.reset(seconds=20)
    proxy.cut_streams(LOG)
    log.write("::result::7")
    stage.finish()
    assert watching.result().result == 7


def test_a_node_that_dies_as_its_pod_is_deleted_is_asked_only_until_it_is_marked(runner, kube, stage, proxy):
    lead = stage.name("launcher")
    last_read = rf"/pods/{lead}/log\?container=main&(?!.*follow)"
    watching = runner.supervise(stage.ref).wait_for("Running")
    proxy.answer(500, path=last_read)
    kube.delete("pods", lead, grace=1)
    wait_for(lambda: proxy.seen("GET", last_read), "the first try")

    marks = [condition("Ready", "NodeNotReady", status="False"), condition("ContainersReady")]
    kube.patch_status("pods", lead, {"conditions": marks})
    tries = len(proxy.seen("GET", last_read))

    outcome = watching.result()
    assert (outcome.state, outcome.will_restart, outcome.avoid_nodes) == ("Disrupted", True, ("node-1",))
    assert len(proxy.seen("GET", last_read)) <= tries + 1
    assert f"The end of the log of {lead} cannot be read" in watching.warned[0]


def test_a_successor_continues_the_log_and_keeps_the_metrics(runner, stage, log):
    log.write(BEGIN, '::metric::{"loss": 2, "lr": 0.1}')
    first = runner.supervise(stage.ref).wait_for("Metrics: loss")
    wait_for(lambda: "lr" in stage.root["metadata"]["annotations"].get(tracking.PROGRESS, ""))
    first.interrupt()
    log.write('::metric::{"loss": 1}')
    stage.finish()

    second = runner.supervise(stage.ref)
    outcome = second.result()
    assert second.lines == ["Metrics: loss = 1"]
    assert outcome.metrics == {"loss": 1, "lr": 0.1}
    assert [value for _, value in outcome.history["loss"]] == [2, 1]
    other = runner.supervise(stage.ref, reader="another try")
    assert (other.result().history, len(other.lines)) == (outcome.history, 2)


def test_odd_bytes_progress_bars_and_a_huge_line_are_readable(runner, stage, log):
    log.write(BEGIN, b"caf\xe9", "10%\r50%\r100%", "x" * 5_000_000, "end")
    stage.finish()
    watching = runner.supervise(stage.ref)
    watching.result()
    assert [line[:4] for line in watching.lines] == ["caf\ufffd", "100%", "xxxx", "end"]
    assert len(watching.lines[2]) < 50_000


def test_results_and_metrics_are_read_without_get_logs_and_a_malformed_one_is_a_warning(
    runner, stage, proxy, log
):
    log.write(BEGIN, '[1,0]<stdout>:::metric::{"loss": 3}', "::result::{oops", '::result::"{{ ds }}"')
    watching = runner.supervise(stage.ref, get_logs=False).wait_for("Running")
    assert proxy.seen(path=LOG) == []
    stage.finish()
    outcome = watching.result()
    assert (outcome.state, outcome.result, outcome.metrics) == ("Succeeded", "{{ ds }}", {"loss": 3})
    assert "not JSON" in watching.warned[0]


@pytest.mark.parametrize("get_logs", [True, False])
def test_stall_counts_from_the_last_line_and_pauses_while_the_log_is_unreachable(
    runner, kube, proxy, log, get_logs
):
    stage = Stage(kube, runner.start(time_limits={"stall": "10m"})).run(ago=3600)
    log.write(BEGIN, at=time.time() - 3600)
    log.write("still here", at=time.time() - 900)
    with proxy.answer(500, path=LOG) as unreachable:
        watching = runner.supervise(stage.ref, get_logs=get_logs)
        wait_for(lambda: unreachable.hits >= 3)
        assert not watching.done
    outcome = watching.result()
    assert outcome.cause == "stall-timeout"
    assert outcome.report.output == ("still here",)

    log.write("awake")
    assert runner.supervise(stage.ref, once=True, get_logs=get_logs).result().state == "Running"


STALL = {"stall": "5m"}
# Each case has the limits, the pods' age in seconds, the lead's lines with their ages, and the state.
SET_UPS = {
    "nothing printed yet": (STALL, 600, {}, "Running"),
    "silent": (STALL, 600, {BEGIN: 600, "downloading": 590}, "Running"),
    "after an entrypoint": (STALL, 600, {"CUDA 12": 600, BEGIN: 600}, "Running"),
    "just over": (STALL, 600, {BEGIN: 600, PROGRAM_START: 200}, "Running"),
    "long over": (STALL, 600, {BEGIN: 600, PROGRAM_START: 400}, "Failed"),
    "rotated away": (STALL, 600, {"step 9": 400}, "Failed"),
    "past the start limit": (STALL | {"start": "9m"}, 600, {BEGIN: 600}, "Failed"),
    "within a long start limit": (STALL | {"start": "2h"}, 3600, {BEGIN: 3600}, "Running"),
    "hung with no start limit": (STALL | {"start": None}, 3600, {BEGIN: 3600}, "Failed"),
}


@pytest.mark.parametrize("get_logs", [True, False])
@pytest.mark.parametrize("case", SET_UPS)
def test_stall_counts_from_the_end_of_the_set_up(runner, kube, log, case, get_logs):
    limits, age, lines, state = SET_UPS[case]
    stage = Stage(kube, runner.start(time_limits=limits)).run(ago=age)
    for line, ago in lines.items():
        log.write(line, at=time.time() - ago)

    assert runner.supervise(stage.ref, once=True, get_logs=get_logs).result().state == state


def test_200_mb_of_output_take_bounded_memory(stage, log, route, tmp_path):
    log.write(BEGIN, "ready")
    following = Running(["logs", "--follow", stage.ref.name], route, tmp_path / "logs")
    try:
        output, process = tmp_path / "logs.out", psutil.Process(following.process.pid)
        wait_for(lambda: output.stat().st_size)
        before = peak = process.memory_info().rss
        log.write("x" * 999, repeat=200_000)
        while output.stat().st_size < 200_000_006:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.05)
        assert output.stat().st_size == 200_000_006
        assert peak - before < 50 * 2**20
    finally:
        following.process.kill()
        following.process.wait()
        output.unlink()


def test_what_is_stored_on_the_job_stays_within_the_size_of_annotations(runner, stage, log):
    log.write(BEGIN, f"::result::{json.dumps('é' * 5000)}")
    for step in range(300):
        log.write(
            f"::metric::{json.dumps({f'metric-{n}': step / 7 for n in range(100)})}", at=time.time() + step
        )
    stage.finish(code=1)
    outcome = runner.finalize(runner.supervise(stage.ref).result())
    assert len(outcome.metrics) == 100
    assert max(map(len, outcome.history.values())) <= 128
    assert tracking.OUTCOME in stage.root["metadata"]["annotations"]
