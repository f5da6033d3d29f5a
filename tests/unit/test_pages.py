"""What the pages make of a status. tests/airflow/test_page.py has them in a browser."""

import re
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_mpi_provider.agent.measures import Overview, Point, Rank, Training
from airflow_mpi_provider.job.stored.status import EarlierTry, Status, TaskError
from airflow_mpi_provider.job.stored.tracking import TaskKey
from airflow_mpi_provider.ui import figures, pages
from airflow_mpi_provider.ui.entries import Entry
from airflow_mpi_provider.ui.pages import Comparison, Details
from airflow_mpi_provider.ui.tables import JobRow, Order
from tests.support.statuses import BEGUN, MARKUP, measured, status

TASK = TaskKey(dag_id="dag", task_id="group.train", run_id="manual__2026-01-01T00:00:00+00:00")


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.shape = []
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.shape.append((tag, *dict(attrs)))
        self.text += " "

    def handle_data(self, data):
        self.text += data


def both_pages(text):
    report = {"headline": text, "rank": 0, "pod": text, "output": [text], "events": [text], "advice": [text]}
    report["stacks"] = [text]
    task = TaskKey(dag_id=text, task_id=text, run_id=text)
    entries = [
        Entry(task, True, status(text, **measured(text)), arguments={text: text}),
        Entry(
            task, False, status(text, state="Failed", report=report), error=TaskError(name=text, message=text)
        ),
    ]
    listing = pages.Listing(entries, search=text, page=2, more=True, order=Order(text))
    details = Details(text, [entries[1]])
    chosen = [(entry, {text: f"{text}{entry.watched}"}) for entry in entries]
    compared = pages.compare(Comparison(chosen, 2, Order(f"parameter:{text}")), 0)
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
    ("seconds", "shown"),
    [(0, "0 s"), (1e-6, "0 s"), (0.25, "0.25 s"), (59.6, "1 min"), (3725, "1 h 2 min"), (86459, "1 d")],
)
def test_a_duration_has_at_most_two_units(seconds, shown):
    html = pages.job(Entry(TASK, False, status(run_seconds=seconds)), Details(), 0)
    assert f"<dt>Run time</dt><dd>{shown}</dd>" in html


def test_a_curve_is_drawn_over_time_with_its_restarts():
    curve = figures.metric_curve(status(), "text")
    assert curve.line == "0.00,0.00 25.00,75.00 100.00,100.00"
    assert curve.restarts == [50]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=2, max_size=6))
def test_any_finite_metric_stays_inside_its_drawing(values):
    job = status(history={"text": list(enumerate(values))}, metrics={"text": values[-1]})
    assert all(0 <= point.y <= 100 for point in figures.metric_curve(job, "text").points)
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


def text_of(html, part=None):
    """The words of a page, or of the part of a job's tab that has this id."""
    if part:
        html = re.search(rf'<(section|header|dl|details) id="{part}".*?</\1>', html, re.S).group()
    return " ".join(Parsed(html).text.split())


def tab(entry, now=BEGUN + 6000, tries=()):
    return pages.job(entry, Details(tries=[Entry.of_earlier(TASK, each) for each in tries]), now)


def listed(*entries, now=BEGUN + 6000):
    return text_of(pages.jobs(pages.Listing(list(entries)), now))


def compared(*entries, order=""):
    return pages.compare(Comparison([(entry, {}) for entry in entries], len(entries), Order(order)), 0)


def test_an_earlier_try_shows_its_whole_report_and_its_figures():
    headline = f"Rank 0 failed: {'for a long reason ' * 20}/data/shard-17.bin"
    report = {
        "headline": headline,
        "output": ["no space left"],
        "events": ["BackOff"],
        "advice": ["Clean up."],
    }
    failed = status(state="Failed", report=report, **measured())
    refusal = TaskError(name="ClusterError", message="The cluster refuses.\nAsk for the role.")
    tries = [
        EarlierTry(number=1, error=refusal),
        EarlierTry(number=2, status=failed),
        EarlierTry(number=4, status=status(), ended_at=BEGUN + 6000 + 3600),
    ]

    html = tab(Entry(TASK, True, status(), number=5), tries=tries)

    assert "Failed The cluster refuses." in text_of(html, "try-1")
    assert "Ask for the role." in text_of(html, "try-1-error")
    whole = f"{headline} Last output of the job no space left Events BackOff What to try Clean up."
    assert text_of(html, "try-2-report") == whole
    assert "Rank 517 kept the other ranks waiting" in text_of(html, "try-2-stragglers")
    assert "Mean GPU use 84%" in text_of(html, "try-2-usage")
    assert "Nothing was kept of this try" in text_of(html, "try-3")
    assert text_of(html, "try-4").startswith("Try 4 Stopped")
    assert "GPU-hours 20.00" in text_of(html, "try-4-facts")
    ids = re.findall(r' id="([^"]*)"', html)
    assert len(ids) == len(set(ids))


@pytest.mark.parametrize("state", ["Running", "Failed", "Succeeded"])
def test_a_task_that_waits_for_its_next_try_says_so_and_uses_no_gpu_hours(state):
    entry = Entry(TASK, False, status(state=state, **measured()), BEGUN + 6000, is_next_try_due=True)
    a_day_later = BEGUN + 86400

    assert text_of(tab(entry, a_day_later), "head").startswith("Waiting")
    assert "GPU-hours 12.00" in text_of(tab(entry, a_day_later), "facts")
    assert "Waits for its next try" in listed(entry, now=a_day_later)


@pytest.mark.parametrize(
    ("changes", "last_step", "badge"),
    [
        ({}, "Starting", "Starting"),
        ({"state": "Starting"}, "Starting", "Starting"),
        ({"state": "Queued"}, "Queued", "Queued"),
        ({"state": "Disrupted", "will_restart": True}, "Disrupted", "Disrupted"),
    ],
    ids=["a replacement", "a new attempt", "a suspension", "before the task resumes"],
)
def test_the_badge_and_the_time_lost_agree_with_the_timeline_during_a_wait(changes, last_step, badge):
    steps = [{"state": "Running", "at": BEGUN}, {"state": last_step, "at": BEGUN + 540, "restart": 1}]
    waiting = status(timeline=steps, started_at=BEGUN, updated_at=BEGUN + 556, lost_seconds=16, **changes)
    entry = Entry(TASK, True, waiting)

    later = entry.at(BEGUN + 720)

    assert (entry.state, later.lost_seconds, later.goodput) == (badge, 180, 0.75)
    assert [each.seconds for each in figures.timeline(later)] == [540, 180]


def test_a_metric_that_was_printed_once_and_a_functions_arguments_are_listed_and_compared():
    def run(rate, accuracy):
        job = status(metrics={"accuracy": accuracy}, history={"accuracy": [(BEGUN, accuracy)]})
        return Entry(TASK, False, job, arguments={"rate": rate, "epochs": "3"})

    entries = [run("0.1", 0.91), run("0.01", 0.97)]

    assert re.search("rate=0.1, epochs=3 .* accuracy 0.91 .* rate=0.01, .* accuracy 0.97", listed(*entries))
    table = text_of(compared(*entries), "jobs")
    assert re.search("State rate accuracy .* 0.1 0.91 .* 0.01 0.97", table)
    assert "epochs" not in table


@pytest.mark.parametrize("losses", [(2.30258, 2.30263), (0.693147181, 0.693147183), (123456.7, 123456.8)])
def test_close_values_are_told_apart(losses):
    curve = {"loss": list(enumerate(losses))}
    entries = [Entry(TASK, False, status(metrics={"loss": loss}, history=curve)) for loss in losses]

    for text in (listed(*entries), text_of(compared(*entries), "jobs"), text_of(tab(entries[0]), "metrics")):
        assert all(f"{loss:,}" in text for loss in losses), text


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("parameter:rate", ["1e-05", "0.001", "2", "10", "auto", None]),
        ("-parameter:rate", ["10", "2", "0.001", "1e-05", "auto", None]),
        ("no-such-column", [None, "10", "auto", "1e-05", "2", "0.001"]),
    ],
)
def test_rows_are_sorted_by_value_and_those_without_one_come_last(order, expected):
    rates = [None, "10", "auto", "1e-05", "2", "0.001"]
    rows = [JobRow(Entry(TASK, False, None), None, {"rate": rate} if rate else {}) for rate in rates]
    assert [row.parameters.get("rate") for row in Order(order).sorted(rows)] == expected


def test_every_heading_sorts_its_table():
    first = status("a", state="Failed", run_seconds=1, gpu_seconds=1, pod_count=1, started_at=1, goodput=0.1)
    second = status("b", state="Succeeded", goodput=0.9, **measured())
    early = replace(second.overview, training=Training(1, total_steps=10))
    first = first.model_copy(update={"metrics": {"loss": 1}, "overview": early})
    second = second.model_copy(update={"metrics": {"loss": 2}})
    later_task = TASK.model_copy(update={"map_index": 1})
    entries = [Entry(later_task, False, second), Entry(TASK, False, first)]
    html = pages.jobs(pages.Listing(entries), 0) + compared(*entries)

    columns = set(re.findall(r'id="sort-([^"]*)"', html))

    assert len(columns) == 12
    for column in columns:
        rows = Order(column).sorted([JobRow(entry, entry.status) for entry in entries])
        assert [row.status for row in rows] == [first, second], column


def test_a_job_that_no_task_waits_for_shows_no_figures():
    submitted = Status.submitted(status().job).model_copy(update={"outlives_task": True})
    entry = Entry(TASK, False, submitted, ended_at=BEGUN)

    assert "submitted the job at 2023-11-14T22:13:20+00:00, and did not wait" in text_of(tab(entry), "head")
    assert "Pods" not in text_of(tab(entry))
    assert "Its task did not wait for it" in listed(entry)


def test_a_running_job_shows_its_straggler_ranks_stacks_usage_and_estimate():
    entry = Entry(TASK, True, status(**measured()))

    html = tab(entry, now=BEGUN + 6000 + 480)

    straggler = (
        "Rank 517 keeps the other ranks waiting for 34% of their time. Its extra time goes to data.py:88"
    )
    assert straggler in text_of(html, "stragglers")
    assert text_of(html, "progress").startswith("Step 4,200 of 10,000 1.42 steps a second about 1 h left")
    ranks = text_of(html, "ranks")
    assert "32 of 1,024" in ranks
    assert "Spends its time at 517 " in ranks, "The straggler comes first."
    assert "h100-064 straggler 4,200 1.42 2% 58% 71Gi 3.10 14.6Gi data.py:88 in decode" in ranks
    assert "ranks 0-516, 518-1023 torch/autograd/graph.py:824 in _run train.py:140" in text_of(
        html, "rank-stacks"
    )
    assert len(figures.usage_plots(entry.status)) == 5
    assert "straggler: rank 517" in listed(entry)
    assert "4,200 of 10,000 · 1 h 8 min left" in listed(entry)


RESTARTED = [{"state": "Running", "at": BEGUN + 6010, "restart": 2}]


@pytest.mark.parametrize(
    ("watched", "changes"),
    [
        (True, {"state": "Succeeded"}),
        (False, {}),
        (False, {"outlives_task": True}),
        (True, {"timeline": RESTARTED}),
    ],
    ids=["ended", "stopped", "unwatched", "not measured since a restart"],
)
def test_measurements_stay_and_the_estimate_goes_when_the_ranks_do_not_train(watched, changes):
    entry = Entry(TASK, watched, status(**measured(**changes)))

    html = tab(entry, now=BEGUN + 6020)

    assert text_of(html, "progress") == "Step 4,200 of 10,000"
    assert "Rank 517 kept the other ranks waiting" in text_of(html, "stragglers")
    assert "last measured" in text_of(html, "ranks")
    assert "Peak memory of a pod 114Gi" in text_of(html, "usage")
    assert "min left" not in listed(entry)


def test_a_rank_that_has_ended_has_steps_but_no_rate():
    ended = Rank(0, "pod", is_running=False, steps=9, steps_per_second=0)
    html = tab(Entry(TASK, True, status(overview=Overview(BEGUN + 6000, 1, (ended,)))))
    assert text_of(html, "ranks").endswith("Rank Pod Steps 0 pod ended 9")


def test_an_estimate_that_has_run_out_is_not_shown():
    assert Entry(TASK, True, status(**measured())).seconds_left(BEGUN + 6000 + 4081) is None


def test_what_was_not_measured_is_left_out():
    ranks = (Rank(0, "pod", steps=0, steps_per_second=0, cpus=0.5, memory_bytes=2**20),)
    history = (Point(BEGUN, 0.5, 2**20), Point(BEGUN + 5, 0, 2**20))
    job = status(overview=Overview(BEGUN + 6000, 1, ranks, history=history))

    html = tab(Entry(TASK, True, job))

    assert text_of(html, "ranks").endswith("Rank Pod CPU Memory 0 pod 0.50 1Mi")
    assert [plot.title for plot in figures.usage_plots(job)] == ["CPU cores", "Pod memory"]
    assert not re.search('id="(progress|stragglers|rank-stacks)"', html)
    assert not re.search('id="(usage|ranks)"', tab(Entry(TASK, True, status())))


def test_loading_the_plugin_loads_neither_the_pages_nor_the_database_models():
    code = (
        "import sys, airflow_mpi_provider._airflow.compat.plugin_api; before = set(sys.modules);"
        "import airflow_mpi_provider.ui.plugin; print(*set(sys.modules) - before)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert loaded <= {f"airflow_mpi_provider{name}" for name in ("", ".ui", ".ui.plugin")}
