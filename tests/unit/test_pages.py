"""What the pages make of a status. tests/airflow/test_page.py has them in a browser."""

import subprocess
import sys
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_mpi_provider.job.stored.status import EarlierTry
from airflow_mpi_provider.job.stored.tracking import TaskKey
from airflow_mpi_provider.ui import figures, pages
from airflow_mpi_provider.ui.pages import Details, Entry
from tests.support.statuses import BEGUN, MARKUP, status

TASK = TaskKey(dag_id="dag", task_id="group.train", run_id="manual__2026-01-01T00:00:00+00:00")


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.shape = []
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.shape.append((tag, *dict(attrs)))

    def handle_data(self, data):
        self.text += data


def both_pages(text):
    report = {"headline": text, "rank": 0, "pod": text, "output": [text], "events": [text], "advice": [text]}
    report["stacks"] = [text]
    task = TaskKey(dag_id=text, task_id=text, run_id=text)
    entries = [
        Entry(task, True, status(text)),
        Entry(task, False, status(text, state="Failed", report=report)),
    ]
    listing = pages.Listing(entries, search=text, page=2, more=True)
    details = Details(text, [EarlierTry(number=1, status=entries[1].status)])
    compared = pages.compare([(entry, {text: f"{text}{entry.watched}"}) for entry in entries], 2, 0)
    return map(Parsed, [pages.jobs(listing, 0), compared, *(pages.job(each, details, 0) for each in entries)])


def test_a_jobs_text_adds_no_element_and_no_attribute():
    for hostile, plain in zip(both_pages(MARKUP), both_pages("plain"), strict=True):
        assert hostile.shape == plain.shape
        assert MARKUP in hostile.text


@pytest.mark.parametrize(
    ("watched", "state", "gpu_hours"),
    [(True, "Running", 20), (True, "Queued", 12), (True, "Succeeded", 12), (False, "Running", 12)],
)
def test_gpu_hours_grow_only_while_a_watched_job_runs(watched, state, gpu_hours):
    an_hour_later = Entry(TASK, watched, status(state=state)).at(BEGUN + 6000 + 3600)
    assert an_hour_later.gpu_seconds == gpu_hours * 3600


def test_the_timeline_is_to_scale_and_hides_no_step():
    intervals = figures.timeline(status())
    assert [each.seconds for each in intervals] == [600, 1800, 0, 3600]
    assert [round(each.width) for each in intervals] == [11, 30, 1, 59]
    assert intervals[-1].left + intervals[-1].width == pytest.approx(100)


@pytest.mark.parametrize(
    ("seconds", "shown"), [(0, "0 s"), (0.25, "0.25 s"), (59.6, "1 min"), (3725, "1 h 2 min"), (86459, "1 d")]
)
def test_a_duration_has_at_most_two_units(seconds, shown):
    html = pages.job(Entry(TASK, False, status(run_seconds=seconds)), Details(), 0)
    assert f"<dt>Run time</dt><dd>{shown}</dd>" in html


def test_a_curve_is_drawn_over_time_with_its_restarts():
    (curve,) = figures.curves(status()).values()
    assert curve.line == "0.00,0.00 25.00,75.00 100.00,100.00"
    assert curve.restarts == [50]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=2, max_size=6))
def test_any_finite_metric_stays_inside_its_drawing(values):
    job = status(history={"text": list(enumerate(values))}, metrics={"text": values[-1]})
    assert all(0 <= point.y <= 100 for point in figures.curves(job)["text"].points)
    assert ("polyline", "points") in Parsed(pages.job(Entry(TASK, True, job), Details(), 0)).shape


def test_a_job_of_which_nothing_is_known_yet_is_shown():
    bare = type(status())(job=status().job, state="Queued", reason="no quota is left")
    entry = Entry(TASK, True, bare)
    assert "no quota is left" in pages.job(entry, Details(), 0)
    assert "no quota is left" in pages.jobs(pages.Listing([entry]), 0)


def test_a_job_whose_task_has_ended_is_stopped_and_its_wait_lasted_until_then():
    waiting = status(state="Starting", timeline=[{"state": "Starting", "at": BEGUN}], updated_at=BEGUN + 5)
    entry = Entry(TASK, False, waiting, ended_at=BEGUN + 120)

    for html in (pages.job(entry, Details(), BEGUN + 999), pages.jobs(pages.Listing([entry]), BEGUN + 999)):
        assert '<span class="badge stopped">Stopped</span>' in html and "badge starting" not in html
    assert figures.timeline(entry.at(BEGUN + 999))[0].seconds == 120
    assert [pod.state for pod in entry.at(0).pods] == ["Stopped"]
    assert Entry(TASK, False, status(outlives_task=True)).state == "Unwatched"


@pytest.mark.parametrize(
    ("operator", "foreign"),
    [("BashOperator", True), ("MPIFunctionOperator", False), ("PyTorchFunctionOperator", False)],
)
def test_a_task_that_is_not_ours_says_so(operator, foreign):
    assert ("has started no training job" in pages.job(None, Details(operator=operator), 0)) == foreign


def test_loading_the_plugin_loads_neither_the_pages_nor_the_database_models():
    code = (
        "import sys, airflow_mpi_provider._airflow.compat.plugin_api; before = set(sys.modules);"
        "import airflow_mpi_provider.ui.plugin; print(*set(sys.modules) - before)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert loaded <= {f"airflow_mpi_provider{name}" for name in ("", ".ui", ".ui.plugin")}
