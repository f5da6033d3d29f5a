"""The pages in a real Airflow, seen in Chromium. Screenshots are left in pytest's temporary folder."""

import json
import re
from urllib.parse import quote

import httpx
import pytest
from playwright.sync_api import expect

from sandbox.airflow import Airflow
from tests.support.airflow import AIRFLOW
from tests.support.browser import browser
from tests.support.statuses import MARKUP, status

pytestmark = [pytest.mark.timeout(900), pytest.mark.skipif(AIRFLOW < (3, 1), reason="Plugins have no views.")]

RUN_ID = "night:2026-01-01T00:00:00+00:00"

JOBS = '''
from airflow.sdk import DAG, literal
from airflow_mpi_provider import MPIJobOperator

TRAIN = """
import json, os, time
restart = int(os.environ["AIRFLOW_MPI_RESTART"])
for epoch in range(1 + 10 * restart, 11 + 10 * restart):
    print("::metric::" + json.dumps(dict(loss=1 / epoch)), flush=True)
    time.sleep(0.05)
time.sleep(0 if restart else 3600)
print("::result::" + json.dumps("trained"))
"""
FAIL = """
import os, sys, time
if os.environ["OMPI_COMM_WORLD_RANK"] == "1":
    raise ValueError(sys.argv[1])
time.sleep(3600)
"""

with DAG("page_jobs"):
    job = dict(image="airflow-mpi-demo:dev", backend="native", kubernetes_conn_id=CONNECTION)
    MPIJobOperator(task_id="train", command=["python", "-c", TRAIN], deferrable=True, **job)
    fail = MPIJobOperator.partial(task_id="fail", command=["python", "-c", FAIL, literal(MARKUP)], **job)
    fail.expand(workers=[2])
'''

HISTORY = '''
from datetime import timedelta
from airflow.sdk import DAG
from airflow_mpi_provider import MPIJobOperator, PyTorchJobOperator

HANGS_ONCE = """
import sys, time
from mpi4py import MPI
if sys.argv[1] == "1" and MPI.COMM_WORLD.rank == 1:
    time.sleep(3600)
MPI.COMM_WORLD.barrier()
"""
SWEEP = "for step in 1 2 3; do echo loss $((RATE * step)); sleep 0.3; done"

job = dict(image="airflow-mpi-demo:dev", backend="native", kubernetes_conn_id=CONNECTION)
with DAG("page_history", default_args={"retry_delay": timedelta(0)}):
    MPIJobOperator(task_id="waits", command="true", pod={"node_selector": {"a": "b"}}, deferrable=True, **job)
    MPIJobOperator(
        task_id="hangs",
        command=["python", "-c", HANGS_ONCE, "{{ ti.try_number }}"],
        slots_per_worker=2,
        time_limits={"stall": 15},
        retries=1,
        **job,
    )
    job |= dict(command=SWEEP, metric_patterns={"loss": "loss (.*)"})
    sweep = PyTorchJobOperator.partial(task_id="sweep", **job)
    sweep.expand(env_vars=[{"RATE": "3", "SAME": "1"}, {"RATE": "7", "SAME": "1"}])
'''

# These tasks end at once; the tests then give them XComs through the REST API.
IDLE = """
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG

for dag_id, tasks in [("page_open", 53), ("page_hidden", 1), ("page_no_xcom", 1)]:
    with DAG(dag_id):
        for number in range(tasks):
            EmptyOperator(task_id=f"t{number:02}")
"""

AUTH_MANAGER = """
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager

class PerDag(SimpleAuthManager):
    def is_authorized_dag(self, *, method, user, access_entity=None, details=None):
        denied = [("page_hidden", None), ("page_no_xcom", DagAccessEntity.XCOM)]
        return user.username == "admin" or (details and details.id, access_entity) not in denied
"""


@pytest.fixture
def window(airflow):
    with browser(airflow.url) as opened:
        opened.log_in(airflow.url, "viewer", airflow.passwords["viewer"])
        yield opened
        assert opened.problems == []


@pytest.fixture(scope="module")
def stored(airflow):
    """In ``page_open``, t00 has no job, t01 one from a later release, and t02 one full of markup."""
    (airflow.dags / "page_idle.py").write_text(IDLE)
    runs = [airflow.api.trigger(f"page_{name}", run_id=RUN_ID) for name in ("hidden", "no_xcom", "open")]
    assert [run.wait() for run in runs] == ["success"] * 3
    plain = status(outlives_task=True).model_dump(mode="json")
    for run in runs[:2]:
        put(run.task("t00"), "mpi_status", plain)
    values = [
        plain | {"version": 2},
        status(MARKUP, outlives_task=True).model_dump(mode="json"),
        *[plain] * 50,
    ]
    for number, value in enumerate(values, 1):
        put(runs[2].task(f"t{number:02}"), "mpi_status", value)
    put(runs[2].task("t02"), "mpi_manifest", {"version": 1, "yaml": MARKUP})
    return runs[2]


def put(task, key, value):
    task.run.api.request("POST", f"{task.path}/xcomEntries", {"key": key, "value": value})


def open_tab(window, url, run, task):
    window.page.goto(f"{url}/dags/{run.dag_id}/runs/{quote(run.run_id)}/tasks/{task}/plugin/mpi-job")


def test_a_job_is_followed_live_and_outlives_its_pods(airflow, kube, kubeconfig, window, tmp_path):
    airflow.api.add_connection(
        kube.namespace, {"kube_config_path": str(kubeconfig), "namespace": kube.namespace}
    )
    (airflow.dags / "page_jobs.py").write_text(f"CONNECTION, MARKUP = {kube.namespace!r}, {MARKUP!r}{JOBS}")
    run, page, frame = airflow.api.trigger("page_jobs", run_id=RUN_ID), window.page, window.frame

    # From the list to a mapped task's failure.
    page.get_by_role("link", name="MPI Jobs").click()
    row = frame.locator("tr", has_text="page_jobs / fail [0]")
    expect(row.locator(".badge")).to_have_text("Failed")
    row.get_by_role("link").click()
    expect(page).to_have_url(re.compile("/tasks/fail/mapped/0/plugin/mpi-job$"))
    expect(frame.locator("#report pre")).to_contain_text(f"ValueError: {MARKUP}")
    expect(frame.locator("#pods .blamed")).to_contain_text(re.compile(r"worker-1.*rank 1 failed", re.S))
    page.screenshot(path=tmp_path / "failed.png")

    open_tab(window, airflow.url, run, "train")
    expect(frame.locator("#head .badge.live")).to_have_text("Running")
    expect(frame.locator("figcaption")).to_have_text("loss 0.1")
    frame.locator("#manifest summary").click()
    (worker,) = [
        pod for pod in kube.pods("worker", "Running") if pod["metadata"]["name"].startswith("train-")
    ]
    expect(frame.locator("#pods tr", has_text=worker["metadata"]["name"])).to_contain_text(
        re.compile(rf"worker\s+{worker['spec']['nodeName']}\s+Running")
    )
    page.screenshot(path=tmp_path / "running.png")

    # No reload from here on.
    kube.evict(worker["metadata"]["name"])
    expect(frame.locator("#head .badge")).to_have_text("Succeeded")
    expect(frame.locator("figcaption")).to_have_text("loss 0.05")
    expect(frame.locator("figure circle")).to_have_count(20)
    expect(frame.locator("figure .restart")).to_have_count(1)
    expect(frame.locator("#timeline tr")).to_contain_text(["Running", "Disrupted", "restart 1", "Succeeded"])
    expect(frame.locator("#manifest pre")).to_be_visible()

    assert run.wait() == "failed"
    kube.wait_for_no_pods()
    for name in kube.names("jobs"):
        kube.delete("jobs", name)
    page.reload()
    expect(frame.locator("#result pre")).to_have_text('"trained"')
    expect(frame.locator("#pods tr")).to_contain_text(["launcher", "worker"])
    expect(frame.locator("#manifest pre")).to_contain_text("kind: Job")
    page.screenshot(path=tmp_path / "succeeded.png")


def test_stopped_jobs_earlier_tries_and_a_comparison(airflow, kube, kubeconfig, stored, window, tmp_path):
    airflow.api.add_connection(
        kube.namespace, {"kube_config_path": str(kubeconfig), "namespace": kube.namespace}
    )
    (airflow.dags / "page_history.py").write_text(f"CONNECTION = {kube.namespace!r}{HISTORY}")
    run, page, frame = airflow.api.trigger("page_history", run_id=RUN_ID), window.page, window.frame

    open_tab(window, airflow.url, stored, "t00")
    expect(frame.locator("#empty")).to_have_text(
        "This task runs EmptyOperator, and has started no training job."
    )

    run.task("waits").wait("deferred")
    page.goto(f"{airflow.url}/dags/page_history/runs/{quote(RUN_ID)}/tasks/waits/details")
    page.goto(page.get_by_role("link", name="Training job").get_attribute("href"))
    expect(frame.locator("#head .badge")).to_have_text("Starting")
    run.task("waits").mark("failed")
    expect(frame.locator("#head .badge")).to_have_text("Stopped")
    expect(frame.locator("#pods")).not_to_contain_text(re.compile("Running|Pending"))

    run.wait()
    open_tab(window, airflow.url, run, "hangs")
    expect(frame.locator("#head .badge")).to_have_text("Succeeded")
    expect(frame.locator("#goodput")).to_have_text("100%")
    frame.locator("#try-1 summary").click()
    expect(frame.locator("#try-1 summary")).to_contain_text(re.compile(r"Failed\s+Rank 1 .* hangs at"))
    expect(frame.locator("#try-1 pre")).to_contain_text("rank 0, innermost call first")
    page.screenshot(path=tmp_path / "tries.png")

    page.get_by_role("link", name="MPI Jobs").click()
    expect(frame.locator("tr", has_text="/ waits").locator(".badge")).to_have_text("Stopped")
    for index in (0, 1):
        frame.get_by_label("Compare sweep").nth(index).check()
    frame.get_by_role("button", name="Compare chosen").click()
    expect(frame.locator("#charts figure polyline")).to_have_count(2)
    expect(frame.locator("#jobs th", has_text="env_vars")).to_have_text(["env_vars.RATE"])
    assert sorted(frame.locator("td.parameter").all_inner_texts()) == ["3", "7"]

    page.set_viewport_size({"width": 700, "height": 1000})
    for view in ("compare", "hangs"):
        for theme in ("light", "dark"):
            page.evaluate(
                f"dispatchEvent(new StorageEvent('storage', {{key: 'theme', newValue: '{theme}'}}))"
            )
            expect(frame.locator("html")).to_have_attribute("data-theme", theme)
            assert frame.locator("html").evaluate("all => all.scrollWidth <= all.clientWidth"), view
            page.screenshot(path=tmp_path / f"narrow-{view}-{theme}.png")
        open_tab(window, airflow.url, run, "hangs")


def test_the_tab_shows_text_as_text_in_airflows_theme_and_time_zone(airflow, stored, window, tmp_path):
    page, frame = window.page, window.frame
    page.evaluate("localStorage.timezone = JSON.stringify('Asia/Tokyo'); localStorage.theme = 'light'")
    # Airflow's own choice counts, not the system's.
    page.emulate_media(color_scheme="dark")
    open_tab(window, airflow.url, stored, "t02")
    for part in ("h1", ".reason", "figcaption", "#timeline", "#pods", "#tensorboard", "#manifest"):
        expect(frame.locator(part)).to_contain_text(MARKUP)
    expect(frame.locator("main img, main script")).to_have_count(0)
    expect(frame.locator("#gpu-hours")).to_have_text("12.00")
    expect(frame.locator("#pods")).to_contain_text("And 99 more")
    expect(frame.locator("#head .notice")).to_contain_text("and left it running")
    expect(frame.locator("#facts time")).to_have_text("2023-11-15 07:23:20")
    expect(frame.locator("html")).to_have_css("color", "rgb(26, 34, 51)")
    page.screenshot(path=tmp_path / "light.png")

    # As Airflow hears of a choice made in another of its windows.
    page.evaluate("dispatchEvent(new StorageEvent('storage', {key: 'theme', newValue: 'dark'}))")
    expect(frame.locator("html")).to_have_css("color", "rgb(232, 236, 245)")
    page.screenshot(path=tmp_path / "dark.png")

    page.get_by_role("link", name="MPI Jobs").click()
    expect(frame.locator("#jobs a").first).to_be_visible()
    frame.get_by_role("searchbox").fill("PAGE_OPEN night")
    frame.get_by_role("button", name="Filter").click()
    expect(frame.get_by_role("link", name="Older")).to_have_attribute("href", re.compile("search=PAGE_OPEN"))
    expect(frame.locator("#jobs a")).to_have_count(50)
    expect(frame.locator("tr", has_text="/ t01")).to_contain_text("cannot be read")
    page.screenshot(path=tmp_path / "list.png")
    frame.get_by_role("link", name="Older").click()
    expect(frame.locator("#jobs a")).to_have_text(["page_open / t51", "page_open / t52"])
    frame.get_by_label("Active only").check()
    frame.get_by_role("button", name="Filter").click()
    expect(frame.locator("#jobs")).to_have_text("No jobs match.")

    page.route("**/mpi/jobs?*", lambda request: request.fulfill(status=401))
    expect(frame.get_by_role("alert")).to_contain_text("not being updated: log in again")
    window.problems.remove(
        "Failed to load resource: the server responded with a status of 401 (Unauthorized)"
    )


@pytest.fixture(scope="module")
def guarded(airflow, stored, tmp_path_factory):
    """A second API server on the same database: below a path, with an auth manager that tells DAGs apart."""
    settings = {
        "core.auth_manager": "per_dag.PerDag",
        "database.sql_alchemy_conn": airflow.environment["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"],
    }
    server = Airflow(
        tmp_path_factory.mktemp("guarded"),
        settings=settings,
        components=["api-server"],
        program=airflow.program,
    )
    (server.folder / "config/per_dag.py").write_text(AUTH_MANAGER)
    server.url = server.environment["AIRFLOW__API__BASE_URL"] = f"{server.url}/team/airflow"
    with server:
        yield server


def test_the_pages_need_a_login_and_the_right_to_read_the_dag(guarded):
    admin, viewer = guarded.api.token, guarded.login("viewer").token

    def get(path, token, **query):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        url = f"{guarded.url}/mpi/{path}"
        return httpx.get(url, params=query, headers=headers, timeout=120, trust_env=False)

    def job(token, dag_id, task_id="t00", **query):
        return get("job", token, dag_id=dag_id, run_id=RUN_ID, task_id=task_id, **query)

    assert job(None, "page_open").status_code == get("jobs", None).status_code == 401
    assert job("nonsense", "page_open").status_code == get("jobs", "nonsense").status_code == 403
    for dag_id in ("page_hidden", "page_no_xcom"):
        assert "GPU-hours" in job(admin, dag_id).text
        assert job(viewer, dag_id).status_code == 403
        assert f"{dag_id} / t00" in get("jobs", admin, search=dag_id).text
        assert "No jobs match" in get("jobs", viewer, search=dag_id).text
    assert "page_open / t02" in get("jobs", viewer, search="page_open").text
    assert "No jobs match" in get("jobs", viewer, search="%").text

    chosen = json.dumps({"dag_id": "page_hidden", "run_id": RUN_ID, "task_id": "t00"})
    assert [get("compare", each, job=chosen).status_code for each in (admin, viewer, None)] == [200, 403, 401]
    assert get("compare", admin, job="{").status_code == 422
    assert "no training job" in job(viewer, "page_open").text
    assert "cannot be read" in job(viewer, "page_open", "t01").text
    assert "default-src 'none'" in job(viewer, "page_open", "t02").headers["Content-Security-Policy"]
    assert job(viewer, "page_open", map_index="first").status_code == 422
    assert get("jobs", viewer, page=0).status_code == 422


def test_the_pages_work_below_a_path(guarded):
    with browser(guarded.url) as window:
        window.log_in(f"{guarded.url}/", "viewer", guarded.passwords["viewer"])
        window.page.get_by_role("link", name="MPI Jobs").click()
        window.frame.get_by_role("link", name="page_open / t03").click()
        expect(window.frame.locator("#gpu-hours")).to_have_text("12.00")
        assert window.page.url.startswith(f"{guarded.url}/dags/page_open/")
        assert window.problems == []
