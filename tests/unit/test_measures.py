"""What is made of the pods' readings: its bounds, its totals, the limits, and the screen of `top`."""

import json
import random
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest

from airflow_mpi_provider.agent import channel, limits
from airflow_mpi_provider.agent.events import PackedOverview
from airflow_mpi_provider.agent.limits import GpuIdleness, broken_limit
from airflow_mpi_provider.agent.measures import MAX_POINTS, Overview, Point, Usage
from airflow_mpi_provider.agent.output.reports import find_report
from airflow_mpi_provider.agent.readings import GpuLoad, reading_from
from airflow_mpi_provider.agent.usage_log import UsageLog
from airflow_mpi_provider.cli import top_screen
from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.job.stored.status import JobRef, Progress, Status
from airflow_mpi_provider.job.stored.tracking import Requests
from airflow_mpi_provider.runner.logs.agent_events import unpacked
from airflow_mpi_provider.runner.logs.measurements import Measurements
from airflow_mpi_provider.runner.parsing.parse import parse_job
from airflow_mpi_provider.runner.report.usage import unused_requests
from airflow_mpi_provider.runner.watch_ranks import View
from benchmarks.inspection.readings import reading
from tests.support.overviews import NAME, monitored

GIB = 2**30


@pytest.fixture(scope="module")
def large():
    return monitored(128, slow_rank=777)[1]


def test_the_summary_of_1024_ranks_keeps_the_straggler_and_each_stack(large):
    summary = large.summary()
    assert (summary.rank_count, len(summary.ranks)) == (1024, 32)
    [straggler] = summary.stragglers
    assert (straggler.rank, straggler.node, straggler.lost_share) == (777, "gpu-node-97", 0.25)
    lines = {rank.rank: summary.stacks[rank.stack].line for rank in summary.ranks}
    assert lines == {rank.rank: large.stacks[rank.stack].line for rank in large.ranks if rank.rank in lines}
    assert (summary.stacks[0].ranks, lines[777]) == ("rank 777", "train.py:31 in load")
    assert len(summary.stacks) == 4


def test_what_goes_to_airflow_does_not_grow_with_the_ranks_and_what_top_reads_has_a_limit(large):
    huge = monitored(1000, slow_rank=7777)[1]
    assert len(channel.pack(huge.summary()).packed) < 1.1 * len(channel.pack(large.summary()).packed) < 3000
    assert (huge.rank_count, len(huge.ranks)) == (8000, 4096)
    assert 7777 in [rank.rank for rank in huge.ranks]
    assert unpacked(channel.pack(huge)) == huge


@pytest.mark.parametrize("packed", ["", "not base64!", "aGVsbG8=", "eJyrrgUAAXUA+Q=="])
def test_a_damaged_overview_is_passed_over(packed):
    assert unpacked(PackedOverview(packed)) is None


def test_a_reading_of_very_many_ranks_still_fits_a_message():
    one = reading(0, None)
    many = one._replace(ranks=one.ranks * 2000)
    sent = json.dumps(many.fitting(1_000_000))
    assert len(sent) <= 1_000_000
    assert len(reading_from(json.loads(sent)).ranks) >= 4000
    assert reading_from(json.loads(json.dumps(one))) == one


def test_a_month_of_history_is_bounded_and_keeps_the_mean_and_the_peak():
    log = UsageLog()
    for number in range(43_200):
        log.add_moment(Point(60.0 * number, number % 2 * 4, GIB * (9 if number == 12_345 else 1)))
    history = log.history
    assert MAX_POINTS // 2 <= len(history) <= MAX_POINTS
    assert [point.cpus for point in history] == pytest.approx([2] * len(history), abs=0.01)
    assert [point.memory_bytes for point in history].count(9 * GIB) == 1
    gaps = [later.at - point.at for point, later in pairwise(history[:-1])]
    assert max(gaps) == pytest.approx(min(gaps))


def saved(measurements):
    ref = JobRef(name="a", namespace="b", uid="c", kind="mpi", backend="native", api_version="batch/v1")
    status = Status.submitted(ref).model_copy(update={"usage": measurements.usage})
    progress = Progress(
        status=status, lead_usage=measurements.lead_usage, banked_usage=measurements.banked_usage
    )
    return Progress.model_validate_json(progress.model_dump_json())


@pytest.mark.parametrize("seed", range(20))
def test_usage_is_counted_once_over_leads_supervisors_and_logs_that_are_read_again(seed):
    dice = random.Random(seed)
    told = [Usage(lead, second, 2 * second, lead * GIB) for lead in (1, 2, 3) for second in range(1, 11)]
    measurements = Measurements()
    for number, usage in enumerate(told):
        if usage.since == 3 and usage.seconds == 1:
            # A new attempt inherits only the status.
            measurements = Measurements(Progress(status=saved(measurements).status))
        measurements.take_usage(usage)
        if dice.random() < 0.3:
            measurements = Measurements(saved(measurements))
            for again in told[dice.randrange(number + 1) : number]:
                measurements.take_usage(again)
    assert measurements.usage == Usage(1, 30, 60, 3 * GIB)


def test_the_history_goes_on_through_a_new_lead():
    measurements = Measurements()
    for start in (0, 1000, 2000):
        history = tuple(Point(start + second, 1, GIB) for second in range(50))
        measurements.take_overview(Overview(start + 50, 2, history=history))
    times = [point.at for point in measurements.overview.history]
    assert (len(times), times[0], times[-1]) == (MAX_POINTS, 0, 2049)
    assert min(sum(start <= at < start + 50 for at in times) for start in (0, 1000, 2000)) >= 10


@pytest.mark.parametrize(
    ("printed", "finding"),
    [
        ('{"loss": 100}', None),
        ('{"loss": 0, "other": NaN}', None),
        ('{"loss": "warming up", "accuracy": null}', None),
        ('{"loss": [1, 2]}', None),
        ('{"accuracy": Infinity}', None),
        ('{"loss": 100.5}', "loss was 100.5, above its max of 100"),
        ('{"loss": "1e9"}', "loss was 1000000000, above its max of 100"),
        ('{"loss": 1' + "0" * 400 + "}", "loss was inf, above"),
        ('{"loss": -1e-3}', "loss was -0.001, below its min of 0"),
        ('{"loss": NaN}', "loss was NaN"),
        ('{"loss": "nan"}', "loss was NaN"),
        ('{"note": "a \\" nan", "loss": nan}', "loss was NaN"),
        ('{"loss": -nan}', "loss was NaN"),
        ('{"loss": inf}', "loss was inf, above"),
        ('{"loss": -inf}', "loss was -inf, below"),
        ('{"accuracy": nan}', "accuracy was NaN"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_metric_breaks_its_limit_however_a_program_prints_it(printed, finding):
    values = find_report(f"::metric::{printed}").value
    broken = broken_limit({"loss": (0, 100), "accuracy": (None, None)}, values)
    assert broken is None if finding is None else finding in broken
    assert values.get("note", 'a " nan') == 'a " nan'


def spec(**params):
    return parse_job("mpi", {"image": "a", "command": "b"} | params, Path())


@pytest.mark.parametrize(
    "given", [{"loss": {"max": 100}}, {"loss": {"max": "1e2"}}, "{'loss': {'max': 100, 'min': None}}"]
)
def test_limits_can_come_from_a_template(given):
    assert spec(metric_limits=given).metric_bounds == {"loss": (None, 100)}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"loss": 100}, "metric_limits.loss: must be a mapping"),
        ({"loss": None}, "metric_limits.loss: must be a mapping"),
        ({"loss": {"maximum": 1}}, "did you mean max"),
        ({"loss": {"min": 2, "max": 1}}, "no value would be allowed"),
        ({"loss": {"max": "high"}}, "metric_limits.loss.max"),
        ({"loss": {"max": True}}, "must be a number"),
        ({"loss": {"max": float("nan")}}, "finite"),
    ],
)
def test_a_wrong_limit_is_refused(given, message):
    with pytest.raises(InvalidJobError, match=message):
        spec(metric_limits=given)


def pods_with(*histories, asks=True):
    """Each history has a pod's utilizations, by reading and by GPU. The readings are ten seconds apart."""
    pods = [GpuIdleness(asks_for_gpus=asks) for _ in histories]
    for pod, history in zip(pods, histories, strict=True):
        for number, utilizations in enumerate(history):
            pod.add([GpuLoad(each, 0) for each in utilizations], 10 * number)
    return pods


IDLE = [(0, 0)] * 4


@pytest.mark.parametrize(
    ("pods", "seconds", "is_hidden"),
    [
        (pods_with(IDLE, IDLE), 30, False),
        (pods_with(IDLE, [(0, 0), (0, 1), (0, 0), (0, 0)]), 10, False),
        (pods_with(IDLE, IDLE[:2]), 10, False),
        (pods_with(IDLE, []), 0, False),
        (pods_with(IDLE, [(0, None)] * 4), 0, True),
        (pods_with(IDLE, [()] * 4), 0, True),
        (pods_with(IDLE, [(0, 0), (0,), (0,), (0,)]), 0, True),
        (pods_with(IDLE, [(0, 0), (), (0, 0), (0, 0)]), 10, False),
        (pods_with(IDLE, [()] * 4, asks=False), 30, False),
        (pods_with([()] * 4, asks=False), 0, True),
    ],
    ids=[
        "all idle",
        "one GPU worked",
        "a pod has not been heard lately",
        "a pod has never been heard",
        "MIG",
        "no nvidia-smi",
        "a GPU has gone",
        "one call failed",
        "a pod without GPUs",
        "no GPUs at all",
    ],
)
def test_only_readings_of_every_gpu_count_as_idle_time(pods, seconds, is_hidden):
    assert (limits.idle_seconds(pods), limits.hides_idleness(pods)) == (seconds, is_hidden)


@pytest.mark.parametrize(
    ("usage", "gpus", "expected"),
    [
        (Usage(1, 100, 400, 30 * GIB, 800, 700), 8, None),
        (Usage(1, 100, 100, 30 * GIB), 8, "1.00 of its 8 CPUs on average."),
        (
            Usage(1, 100, 400, 2 * GIB, 800, 80),
            8,
            "at most 2Gi of a pod's 64Gi of memory; 10% of its GPUs' time.",
        ),
        (Usage(1, 100, 400, 30 * GIB, 800, 0), 0, None),
        (None, 8, None),
    ],
)
def test_unused_requests_take_one_line(usage, gpus, expected):
    line = unused_requests(usage, Requests(cpus=8, memory_bytes=64 * GIB), gpus)
    assert line == (expected and f"The job used a small part of what it asked for: {expected}")


@pytest.mark.parametrize(("width", "height"), [(80, 23), (120, 39), (200, 70), (60, 10)])
def test_top_fits_1024_ranks_on_a_screen_with_the_straggler_and_its_line(large, width, height):
    lines = top_screen.fitting(View(f"{NAME}-master", "running", large), width, height)
    assert len(lines) <= height
    screen = "\n".join(line[:width] for line in lines)
    assert "1,024 ranks" in screen
    assert "Rank 777 in pod" in screen
    if width >= 80:
        assert next(line for line in screen.split("\n") if "*777" in line).endswith("train.py:31 in load")
        assert "more (--all)" in screen
        assert "Rank 777, at train.py:31 in load:" in screen


def test_top_lists_every_rank_on_request_and_no_source_line_steers_the_terminal(large):
    stacks = (replace(large.stacks[0], frames=("print('\x1b[2J')",)), *large.stacks[1:])
    lines = top_screen.lines(View(NAME, "running", replace(large, stacks=stacks)), None)
    assert sum(f"{NAME}-worker" in line for line in lines) == 1024 + 1
    assert "  print(' [2J')" in lines
