"""Task loops under a real scheduler, API server and triggerer. Each pass has a job of its own."""

import json
import re
import signal
from dataclasses import replace
from datetime import timedelta

import pytest
from playwright.sync_api import expect

from tests.support.airflow import needs_3_4
from tests.support.browser import browser

pytestmark = [pytest.mark.timeout(900), pytest.mark.matrix, needs_3_4]
native = pytest.mark.parametrize("stage", ["native"], indirect=True)
either_way = pytest.mark.parametrize("deferrable", [False, True], ids=["blocking", "deferred"])

_DAG = """\
import datetime
from airflow.sdk import DAG, task, task_group
from airflow_mpi_provider import MPIJobOperator, MPIJobSensor

PARAMETERS = {parameters!r}

with DAG({dag_id!r}, default_args={defaults!r}):

    @task_group
    def loop():
        {body}

    passes = loop.loop(max_iterations={passes})
    {after}
"""
_TRAIN = "MPIJobOperator(**PARAMETERS)"
_REPORT = """echo "::metric::{\\"loss\\": $PASS}"; echo "::result::$PASS"; exit 0"""


def start(stage, body=_TRAIN, after="", passes=2, **parameters):
    stage.connect()
    parameters = stage.parameters(env_vars={"PASS": "{{ loop.index }}"}) | parameters
    stage.deploy(_DAG, parameters=parameters, body=body, after=after, passes=passes)
    return stage.trigger(stage.name)


def job_number(stage, number):
    """The id of the job whose program is the ``number``-th to start."""
    return stage.wait_until(lambda: stage.starts()[number - 1 :], f"job {number}")[0]


def attended(stage, task, number, deferrable, try_number=1):
    """Like `job_number`, once a worker or a trigger follows that job for the task."""
    job_id = job_number(stage, number)
    task.wait("deferred" if deferrable else "running", try_number=try_number)
    task.wait_for_log("the program began", try_number)
    return job_id


def end(stage, number):
    stage.tell_job(job_number(stage, number), _REPORT)


@either_way
def test_passes_with_the_same_parameters_each_train_once_and_keep_their_own_status(stage, deferrable):
    stage.tell("""echo "::result::\\"$AIRFLOW_MPI_JOB_ID\\""; exit 0""")

    run = start(stage, passes=3, env_vars={}, deferrable=deferrable)

    assert run.wait() == "success"
    tasks = [run.loop_task("loop.train", iteration) for iteration in (1, 2, 3)]
    assert [task.xcom("result") for task in tasks] == stage.starts()
    assert [task.xcom("mpi_status")["result"] for task in tasks] == stage.starts()
    assert len(set(stage.starts())) == 3
    stage.wait_until(lambda: not stage.variables(), "the Variables to go")


_FUNCTIONS = """
        job = {name: PARAMETERS[name] for name in ("image", "backend")}

        @task.mpi(**job)
        def double(before):
            return 2 * int(before)

        @task.mpi(deferrable=True, **job)
        def add_one(value):
            return value + 1

        add_one(double("{{ loop.previous or 1 }}"))
"""


@native
def test_decorated_tasks_go_on_from_the_pass_before(stage):
    run = start(stage, _FUNCTIONS)

    assert run.wait() == "success"
    assert [run.loop_task("loop.add_one", iteration).xcom() for iteration in (1, 2)] == [3, 7]


@native
def test_a_retry_in_a_pass_adopts_that_pass_s_job_and_replaces_a_failed_one(stage):
    run = start(stage, retries=2)
    second = run.loop_task("loop.train", 2)
    end(stage, 1)
    job_id = attended(stage, second, 2, deferrable=False)

    assert stage.airflow.signal_task(second, signal.SIGTERM, supervisor=True)
    second.wait_for_log("adopting it", try_number=2)
    stage.tell_job(job_id, "[ -e /stage/failed ] || { touch /stage/failed; exit 3; }")
    second.wait_for_log("the program began", try_number=3)
    end(stage, 3)

    assert run.wait() == "success"
    assert stage.starts()[1:] == [job_id, job_id]
    assert second.xcom("result") == 2


@native
@either_way
def test_a_clear_in_a_pass_stops_its_job_and_waits_for_its_pods(stage, deferrable):
    run = start(stage, deferrable=deferrable)
    second = run.loop_task("loop.train", 2)
    end(stage, 1)
    old = attended(stage, second, 2, deferrable)
    stage.tell_job(old, "trap 'sleep 20; exit' TERM; echo 'slow to stop'")
    second.wait_for_log("slow to stop")

    second.clear()

    assert job_number(stage, 3) != old
    assert old not in stage.running_job_ids()
    end(stage, 3)
    assert run.wait() == "success"
    assert second.xcom("result") == 2
    assert run.loop_task("loop.train", 1).info()["try_number"] == 1


@native
@either_way
def test_a_clear_of_the_gate_stops_the_job_of_a_later_pass_before_that_is_repeated(stage, deferrable):
    run = start(stage, deferrable=deferrable, retries=1)
    second = run.loop_task("loop.train", 2)
    end(stage, 1)
    old = attended(stage, second, 2, deferrable)
    stage.tell_job(old, "trap 'sleep 20; exit' TERM; echo 'slow to stop'")
    second.wait_for_log("slow to stop")

    run.loop_task("loop.__loop_gate", 1).clear()

    assert job_number(stage, 3) != old
    assert old not in stage.running_job_ids()
    end(stage, 3)
    assert run.wait() == "success"
    assert len(stage.starts()) == 3


@native
@either_way
def test_a_kill_in_an_earlier_pass_deletes_that_job_and_leaves_the_latest(stage, deferrable):
    """Airflow reports only the latest pass's state, which here says that the task goes on."""
    run = start(stage, deferrable=deferrable, retries=1)
    first, second = (run.loop_task("loop.train", iteration) for iteration in (1, 2))
    end(stage, 1)
    latest = attended(stage, second, 2, deferrable)
    first.clear()
    repeated = attended(stage, first, 3, deferrable, try_number=2)

    first.mark("failed")

    stage.wait_until(lambda: repeated not in stage.job_ids(), "the job to be deleted")
    assert latest in stage.running_job_ids()
    second.mark("failed")
    stage.wait_until(lambda: not stage.live_pods(), "the other job to be deleted")


@native
def test_a_worker_shut_down_in_an_earlier_pass_leaves_its_job_to_the_retry(stage):
    """The latest pass has succeeded, which must not be taken for this one's end."""
    run = start(stage, retries=1)
    first = run.loop_task("loop.train", 1)
    end(stage, 1)
    end(stage, 2)
    run.wait()
    first.clear()
    attended(stage, first, 3, deferrable=False, try_number=2)

    assert stage.airflow.signal_task(first, signal.SIGTERM, supervisor=True)

    first.wait_for_log("adopting it", try_number=3)
    end(stage, 3)
    first.wait("success", try_number=3)
    assert len(stage.starts()) == 3


_WATCHED = """
        train = MPIJobOperator(**PARAMETERS)
        watch = MPIJobSensor(task_id="watch", job={"task_id": "loop.train"}, %s)
        [train, watch] >> task(lambda: None, task_id="join")()
"""


@native
@pytest.mark.parametrize("mode", ["deferrable=True", "mode='reschedule', poke_interval=3"])
def test_a_sensor_in_the_loop_follows_its_own_pass_also_when_a_clear_repeats_that(stage, mode):
    """The pool holds the task back, so the sensor first looks when only other passes have a job."""
    api = stage.airflow.api
    api.request("POST", "pools", {"name": stage.name, "slots": 1})

    def resize(slots):
        pool = {"pool": stage.name, "slots": slots, "include_deferred": False, "description": ""}
        api.request("PATCH", f"pools/{stage.name}", pool)

    def follow_second_pass(number, trajectory):
        sensor = replace(run.loop_task("loop.watch", 2), trajectory=trajectory)
        sensor.wait_for_log("to make its job in pass 2")
        resize(1)
        end(stage, number)
        assert run.wait() == "success"
        assert job_number(stage, number)[:10] in sensor.xcom()["name"]

    run = start(stage, _WATCHED % mode, pool=stage.name)
    job_number(stage, 1)
    resize(0)
    end(stage, 1)
    follow_second_pass(2, trajectory=1)
    resize(0)
    run.loop_task("loop.__loop_gate", 1).clear()
    follow_second_pass(3, trajectory=2)
    assert run.loop_task("loop.watch", 1).xcom("result") == 1


_SENSORS_OUTSIDE = """
    train = {"task_id": "loop.train"}
    MPIJobSensor(task_id="beside", job=train, retries=2)
    MPIJobSensor(task_id="second", job=train | {"iteration": 2}, poke_interval=3)
    passes >> MPIJobSensor(task_id="after", job=train)
    passes >> MPIJobSensor(task_id="first", job=train | {"iteration": "{{ 2 - 1 }}"})
"""


@native
def test_a_sensor_outside_the_loop_follows_the_pass_that_it_names_or_else_the_last(stage):
    run = start(stage, after=_SENSORS_OUTSIDE, passes=3)

    run.task("beside").wait("failed")
    stage.tell(_REPORT)

    run.wait()
    assert "is in a loop that has not ended" in run.task("beside").log()
    assert run.task("beside").info()["try_number"] == 1
    assert [run.task(name).xcom("result") for name in ("first", "second", "after")] == [1, 2, 3]


_MAPPED = """
        train = MPIJobOperator.partial(**PARAMETERS).expand(name=["first", "second"])
        watch = MPIJobSensor(task_id="watch", job={"task_id": "loop.train", "map_index": 1})
        train >> watch
"""


@native
def test_a_mapped_task_has_a_job_for_each_index_of_each_pass(stage):
    stage.tell(_REPORT)

    run = start(stage, _MAPPED, deferrable=True)

    assert run.wait() == "success"
    assert len(set(stage.starts())) == len(stage.starts()) == 4
    for iteration in (1, 2):
        value = run.loop_task("loop.train", iteration, map_index=1).xcom()
        assert value["result"] == iteration
        assert run.loop_task("loop.watch", iteration).xcom()["name"] == value["name"]


@native
def test_the_next_pass_stops_the_job_of_a_pass_that_ended_unattended(stage):
    run = start(stage, retries=1, retry_delay=timedelta(hours=1))
    first = run.loop_task("loop.train", 1)
    orphaned = attended(stage, first, 1, deferrable=False)
    assert stage.airflow.signal_task(first, signal.SIGTERM)
    first.wait("up_for_retry")
    other_run = stage.trigger(stage.name)
    attended(stage, other_run.loop_task("loop.train", 1), 2, deferrable=False)
    assert orphaned in stage.job_ids(), "Its pass has a retry left."

    first.mark("success")

    others = {job_number(stage, 2), job_number(stage, 3)}
    assert stage.job_ids() == others


_PLAIN_AND_MAPPED = """
        sweep = MPIJobOperator.partial(**PARAMETERS | {"task_id": "sweep"}).expand(name=["only"])
        MPIJobOperator(**PARAMETERS) >> sweep
"""


@pytest.mark.parametrize("new_stage", ["native"], indirect=True)
def test_the_pages_show_each_pass(airflow, new_stage, tmp_path):
    stage = new_stage()
    stage.tell(_REPORT)
    run = start(stage, _PLAIN_AND_MAPPED)
    assert run.wait() == "success"

    with browser(airflow.url) as window:
        window.log_in(airflow.url, "viewer", airflow.passwords["viewer"])
        page = window.page
        frame = window.frame
        rows = frame.locator("tr", has_text=stage.name)
        for name, iteration in (("loop.sweep [0]", 1), ("loop.train", 2), ("loop.train", 1)):
            page.get_by_role("link", name="MPI Jobs").click()
            expect(rows).to_have_count(4)
            rows.filter(has_text=name).filter(has_text=f"pass {iteration}").get_by_role("link").click()
            expect(frame.locator("#pass")).to_have_text(f"· pass {iteration}")
            expect(frame.locator("#result pre")).to_have_text(json.dumps(iteration))
        page.screenshot(path=tmp_path / "pass.png")

        # Airflow's own way to another pass, and from its details back to the job.
        page.get_by_test_id("switch-iteration").click()
        page.get_by_role("button", name=re.compile(r"^2\s*Success")).click()
        expect(frame.locator("#result pre")).to_have_text("2")
        link = run.loop_task("loop.train", 1).xcom("_link_JobPageLink")
        page.goto(link)
        expect(frame.locator("#result pre")).to_have_text("1")

        page.get_by_role("link", name="MPI Jobs").click()
        for row in (0, 1):
            rows.filter(has_text="loop.train").nth(row).get_by_role("checkbox").check()
        frame.get_by_role("button", name="Compare chosen").click()
        expect(frame.locator("td.parameter")).to_have_text(["2", "1"])

        # Airflow empties the task's state store at a clear, and the page still has the earlier try.
        run.loop_task("loop.train", 1).clear()
        page.goto(link)
        expect(frame.locator("#try-1 summary")).to_contain_text("Succeeded")
        assert window.problems == []
