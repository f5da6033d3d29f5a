"""The ::result:: and ::metric:: lines."""

import json
from itertools import pairwise

import pytest

from airflow_mpi_provider.agent.output.reports import MAX_METRICS
from airflow_mpi_provider.job.stored.status import State, Status
from airflow_mpi_provider.runner.logs.curves import MAX_CURVES, MAX_POINTS, Curves
from airflow_mpi_provider.runner.logs.results import ResultsAndMetrics
from tests.support.snapshots import T0, job


def after(*lines):
    results = ResultsAndMetrics()
    for second, line in enumerate(lines):
        results.read(line, T0 + second)
    return results


def stored(results):
    parts = {"result": results.result, "metrics": results.metrics, "history": results.curves.history()}
    return Status(job=job().ref, state=State.RUNNING, **parts).model_dump_json()


def test_the_last_values_count_after_any_prefix():
    results = after(
        "::result::1",
        '[1,0]<stdout>:::metric::{"loss": 2, "phase": "warm"}',
        "plain output",
        'INFO ::metric::{"loss": 0.5}',
        '[0] ::result::{"model": "{{ ds }}"}',
    )
    assert (results.result, results.metrics) == ({"model": "{{ ds }}"}, {"loss": 0.5, "phase": "warm"})
    assert results.curves.history() == {"loss": ((T0 + 1, 2), (T0 + 3, 0.5))}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("::result::{oops", "not JSON"),
        ("so ::result::done", "not JSON"),
        ("epoch3::metric::{'loss': 1}", "not JSON"),
        ("::metric::[1]", "takes an object"),
        (f'::result::"{"x" * 40_000}"', "longer than 32 KiB"),
        (f"::result::[{'1e15,' * 6000}1]", "longer than 32 KiB"),
        ("::result::" + "[" * 50 + "]" * 50, "nested"),
        ("::result::" + "[" * 20_000, "not JSON"),
        ('::result::[{"__classname__": "os.system"}]', "reserves the key"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_line_says_why_and_changes_nothing(line, words):
    results = after("::result::7")
    with pytest.raises(ValueError, match=words):
        results.read(line, T0 + 1)
    assert (results.result, results.metrics) == (7, {})


@pytest.mark.parametrize(
    "line",
    [
        "core::result::Result<T,E>::unwrap",
        "::core::result::",
        "xgboost::metric::EvalAUC",
        "a::metric::{b, c}",
    ],
)
def test_a_name_in_rust_or_c_plus_plus_is_ordinary_output(line):
    results = after("::result::7", line)
    assert (results.result, results.metrics) == (7, {})


def test_values_that_a_database_would_refuse_become_text():
    results = after(r'::result::[NaN, -Infinity, 99999999999999999999, "a\u0000\ud800"]')
    assert json.loads(stored(results))["result"] == ["NaN", "-Infinity", "99999999999999999999", "a??"]


def test_a_long_curve_is_thinned_evenly_and_keeps_its_ends():
    points = after(*(f'::metric::{{"step": {step}}}' for step in range(5000))).curves.history()["step"]
    assert MAX_POINTS // 4 < len(points) <= MAX_POINTS
    assert (points[0], points[-1]) == ((T0, 0), (T0 + 4999, 4999))
    assert max(later[1] - sooner[1] for sooner, later in pairwise(points)) < 5000 / 12


def values_of_curve(times):
    curves = Curves()
    for value, at in enumerate(times):
        curves.add("step", T0 + at, value)
    return [value for _, value in curves.history()["step"]]


def test_points_of_one_instant_and_late_ones_all_stay_in_the_order_of_time():
    assert values_of_curve([0] * MAX_POINTS) == list(range(MAX_POINTS))
    assert values_of_curve([1, 3, 0, 1, 2]) == [2, 0, 3, 4, 1]


@pytest.mark.parametrize("times", [[0] * 1000, [0] * MAX_POINTS + [3600], [*range(10), *[10] * 1000]])
def test_a_burst_is_thinned_to_a_curve_and_not_to_a_point(times):
    values = values_of_curve(times)
    assert MAX_POINTS // 4 < len(values) <= MAX_POINTS
    assert values == sorted(set(values))
    assert {*map(times.index, times), len(times) - 1} <= set(values)


def test_a_value_that_a_pattern_finds_in_a_metric_line_is_one_point():
    results = ResultsAndMetrics()
    results.read('acc 5 ::metric::{"loss": 0.25}', T0, {"loss": 0, "acc": 5})
    assert results.curves.history() == {"loss": ((T0, 0.25),), "acc": ((T0, 5),)}


def test_the_most_that_a_program_can_report_fits_an_annotation():
    names = [f"{index:0>220}" for index in range(MAX_METRICS)]
    line = f"::metric::{json.dumps(dict.fromkeys(names, -1.2345678901234567e-100))}"
    results = after(*[line] * MAX_POINTS, f'::result::"{"x" * 32_000}"')
    with pytest.raises(ValueError, match="past the limit"):
        results.read('::metric::{"one more": 1}', T0)
    assert (len(results.metrics), len(results.curves.history())) == (MAX_METRICS, MAX_CURVES)
    assert len(stored(results)) < 160_000
