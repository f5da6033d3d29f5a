"""The pages in a real Airflow, seen in Chromium. Screenshots are left in pytest's temporary folder."""

import json
import re
import secrets
from urllib.parse import quote

import httpx
import pytest
from playwright.sync_api import expect

from sandbox.airflow import Airflow
from tests.support.airflow import AIRFLOW, query
from tests.support.browser import browser
from tests.support.matrix import usually
from tests.support.statuses import MARKUP, measured, status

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

TRIES = '''
from datetime import timedelta
from airflow.sdk import DAG
from airflow_mpi_provider import MPIJobOperator

BY_TRY = """
import sys
if sys.argv[1] == "2":
    raise FileNotFoundError("no shard, " + "for a long reason " * 30 + "/data/shard-17.bin")
if sys.argv[1] == "3":
    print("the vocabulary is empty\\\\nso there is nothing to learn")
    sys.exit(4)
"""

job = dict(image="airflow-mpi-demo:dev", backend="native", kubernetes_conn_id=CONNECTION)
with DAG("page_tries", default_args={"retry_delay": timedelta(0)}):
    MPIJobOperator(
        task_id="fails",
        namespace="{{ 'default' if ti.try_number == 1 else '%s' }}" % CONNECTION,
        command=["python", "-c", BY_TRY, "{{ ti.try_number }}"],
        retries=3,
        **job,
    )
    MPIJobOperator(task_id="invalid", command="true", workers="{{ -1 }}", **job)
    MPIJobOperator(task_id="leaves", command="true", wait=False, **job)
'''

STOPPED = """
from airflow.sdk import DAG
from airflow_mpi_provider import MPIJobOperator

with DAG(DAG_ID):
    MPIJobOperator(
        task_id="train",
        image="airflow-mpi-demo:dev",
        backend="native",
        kubernetes_conn_id=CONNECTION,
        command="echo loss 0.{{ ti.try_number }}5; sleep 3600",
        metric_patterns={"loss": "loss (.*)"},
        deferrable=DEFERRABLE,
    )
"""

SECRETS = '''
from airflow.sdk import DAG, task
from airflow_mpi_provider import MPIJobOperator

REPORTS = """
import json, os, time
found = {os.environ["A"]: "postgres://me:" + os.environ["B"] + "@db"}
print("::metric::" + json.dumps(found), flush=True)
print("::result::" + json.dumps([found]), flush=True)
while not os.path.exists("/stage/end"):
    time.sleep(0.2)
"""

job = dict(image="airflow-mpi-demo:dev", backend="native", kubernetes_conn_id=CONNECTION)
with DAG("page_secrets"):
    MPIJobOperator(
        task_id="reports",
        command=["python", "-c", REPORTS],
        env_vars={"A": "{{ conn.page_a.password }}", "B": {"connection": "page_b", "field": "password"}},
        mounts={"/stage": {"host_path": FOLDER}},
        deferrable=True,
        **job,
    )

    @task.mpi(**job)
    def sweep(rate, login):
        import json

        print("::metric::" + json.dumps(dict(loss=2.30253 + rate / 1000)), flush=True)
        return login

    sweep.partial(login="{{ conn.page_a.password }}").expand(rate=[0.1, 0.05])
'''

INSIDE = '''
from airflow.sdk import DAG
from airflow_mpi_provider import PyTorchJobOperator

TRAIN = """
import os, time, torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

def load(rows):
    time.sleep(0.3 if os.environ["RANK"] == "1" else 0.1)
    return dict(input_ids=torch.stack(rows), labels=torch.stack(rows))

class EndsWhenTold(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        is_told = torch.tensor(float(os.path.exists("/stage/end")))
        torch.distributed.all_reduce(is_told)
        control.should_training_stop |= bool(is_told)

model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=1))
rows = [torch.arange(start, start + 8) % 50 for start in range(4000)]
options = TrainingArguments("/tmp/out", max_steps=5000, learning_rate=0.003, logging_steps=5)
Trainer(model, options, load, rows, callbacks=[EndsWhenTold()]).train()
"""

with DAG("page_inside"):
    PyTorchJobOperator(
        task_id="train",
        image="airflow-mpi-torch:dev",
        backend="native",
        kubernetes_conn_id=CONNECTION,
        command="python /train.py",
        files={"/train.py": {"text": TRAIN}},
        workers=2,
        mounts={"/stage": {"host_path": FOLDER}},
        deferrable=True,
    )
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
    """In ``page_open``, t00 has no job, t01 one from a later release, and t02 one full of markup.

    t04 has 1,024 ranks, and t51, on the list's second page, has the only ``loss``.
    """
    (airflow.dags / "page_idle.py").write_text(IDLE)
    runs = [airflow.api.trigger(f"page_{name}", run_id=RUN_ID) for name in ("hidden", "no_xcom", "open")]
    assert [run.wait() for run in runs] == ["success"] * 3
    plain = status(outlives_task=True).model_dump(mode="json")
    for run in runs[:2]:
        put(run.task("t00"), "mpi_status", plain)
    values = [
        plain | {"version": 2},
        status(MARKUP, outlives_task=True, **measured(MARKUP)).model_dump(mode="json"),
        *[plain] * 50,
    ]
    values[3] = status(**measured(outlives_task=True)).model_dump(mode="json")
    values[50] = plain | {"job": plain["job"] | {"name": "needle-0123456789-0"}, "metrics": {"loss": 0.25}}
    for number, value in enumerate(values, 1):
        put(runs[2].task(f"t{number:02}"), "mpi_status", value)
    put(runs[2].task("t02"), "mpi_manifest", {"version": 1, "yaml": MARKUP})
    return runs[2]


def put(task, key, value):
    task.run.api.request("POST", f"{task.path}/xcomEntries", {"key": key, "value": value})


def deploy(airflow, kube, kubeconfig, dag_id, source, **constants):
    """Run a DAG whose source finds these constants, and in ``CONNECTION`` the test's namespace."""
    extra = {"kube_config_path": str(kubeconfig), "namespace": kube.namespace}
    airflow.api.add_connection(kube.namespace, extra)
    lines = [f"{name} = {value!r}" for name, value in (constants | {"CONNECTION": kube.namespace}).items()]
    (airflow.dags / f"{dag_id}.py").write_text("\n".join((*lines, source)))
    return airflow.api.trigger(dag_id, run_id=RUN_ID)


def in_both_themes(window, path):
    for theme in ("light", "dark"):
        window.page.evaluate(
            f"dispatchEvent(new StorageEvent('storage', {{key: 'theme', newValue: '{theme}'}}))"
        )
        expect(window.frame.locator("html")).to_have_attribute("data-theme", theme)
        assert window.frame.locator("html").evaluate("all => all.scrollWidth <= all.clientWidth"), path.name
        window.page.screenshot(path=f"{path}-{theme}.png")


def open_tab(window, url, run, task):
    window.page.goto(f"{url}/dags/{run.dag_id}/runs/{quote(run.run_id)}/tasks/{task}/plugin/mpi-job")


def test_a_job_is_followed_live_and_outlives_its_pods(airflow, kube, kubeconfig, window, tmp_path):
    run = deploy(airflow, kube, kubeconfig, "page_jobs", JOBS, MARKUP=MARKUP)
    page, frame = window.page, window.frame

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
    expect(frame.locator("#metrics figcaption")).to_have_text("loss 0.1")
    frame.locator("#manifest summary").click()
    (worker,) = [
        pod for pod in kube.pods("worker", "Running") if pod["metadata"]["name"].startswith("train-")
    ]
    expect(frame.locator("#pods tr", has_text=worker["metadata"]["name"])).to_contain_text(
        re.compile(rf"worker\s+{worker['spec']['nodeName']}\s+Running")
    )
    page.screenshot(path=tmp_path / "running.png")

    # No reload from here on.
    kube.add("ResourceQuota", "full", spec={"hard": {"pods": "0"}})
    kube.evict(worker["metadata"]["name"])
    expect(frame.locator("#head .badge.live")).to_have_text("Starting")
    lost_at_first = frame.locator("#time-lost").inner_text()
    expect(frame.locator("#time-lost")).not_to_have_text(lost_at_first)
    kube.delete("resourcequotas", "full")
    expect(frame.locator("#head .badge")).to_have_text("Succeeded")
    expect(frame.locator("#metrics figcaption")).to_have_text("loss 0.05")
    expect(frame.locator("#metrics circle")).to_have_count(20)
    expect(frame.locator("#metrics .restart")).to_have_count(1)
    expect(frame.locator("#timeline tr")).to_contain_text(["Running", "Disrupted", "restart 1", "Succeeded"])
    expect(frame.locator("#manifest pre")).to_be_visible()

    assert run.wait() == "failed"
    kube.wait_for_no_pods()
    for name in kube.names("jobs"):
        kube.delete("jobs", name)
    page.reload()
    expect(frame.locator("#result pre")).to_have_text('"trained"')
    expect(frame.locator("#pods tr")).to_contain_text(["launcher", "worker"])
    expect(frame.locator("#pods")).not_to_contain_text(re.compile(f"Running|{worker['metadata']['name']}"))
    expect(frame.locator("#pod-count")).to_have_text("2")
    expect(frame.locator("#manifest pre")).to_contain_text("kind: Job")
    page.screenshot(path=tmp_path / "succeeded.png")


@pytest.mark.matrix
def test_stopped_jobs_earlier_tries_and_a_comparison(airflow, kube, kubeconfig, stored, window, tmp_path):
    run = deploy(airflow, kube, kubeconfig, "page_history", HISTORY)
    page, frame = window.page, window.frame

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
    expect(frame.locator("#try-1-stacks")).to_contain_text("rank 0, innermost call first")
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
        in_both_themes(window, tmp_path / f"narrow-{view}")
        open_tab(window, airflow.url, run, "hangs")


def test_each_try_keeps_its_report_and_a_task_without_a_job_says_why(
    airflow, kube, kubeconfig, window, tmp_path
):
    run = deploy(airflow, kube, kubeconfig, "page_tries", TRIES)
    frame = window.frame

    run.task("invalid").wait("failed")
    open_tab(window, airflow.url, run, "invalid")
    expect(frame.locator("#head .badge")).to_have_text("Failed")
    expect(frame.locator("#error")).to_contain_text(re.compile("InvalidJobError.*workers", re.S))
    in_both_themes(window, tmp_path / "invalid")

    open_tab(window, airflow.url, run, "leaves")
    expect(frame.locator("#head .notice")).to_contain_text(re.compile(r"submitted the job at \d{4}-"))
    expect(frame.locator("#facts")).to_have_count(0)

    run.task("fails").wait("success", try_number=4)
    open_tab(window, airflow.url, run, "fails")
    expect(frame.locator(".try .badge")).to_have_text(["Failed"] * 3)
    expect(frame.locator("#try-2 summary")).to_contain_text("/data/shard-17.bin")
    for number in (1, 2, 3):
        frame.locator(f"#try-{number} summary").click()
    expect(frame.locator("#try-1-error")).to_contain_text(re.compile("ClusterError.*default", re.S))
    expect(frame.locator("#try-2-report pre")).to_contain_text("Traceback")
    expect(frame.locator("#try-3-report pre")).to_contain_text("the vocabulary is empty")
    expect(frame.locator("#try-3-pod-count")).to_have_text("2")
    expect(frame.locator("#try-3-error")).to_have_count(0)
    in_both_themes(window, tmp_path / "tries")


@pytest.mark.parametrize(
    ("deferrable", "is_marked"),
    usually([(True, True)], among=[(True, True), (True, False), (False, True), (False, False)]),
)
def test_a_stopped_task_that_is_cleared_waits_and_then_keeps_its_figures(
    airflow, kube, kubeconfig, window, tmp_path, deferrable, is_marked
):
    dag_id = f"page_stopped_{secrets.token_hex(3)}"
    run = deploy(airflow, kube, kubeconfig, dag_id, STOPPED, DAG_ID=dag_id, DEFERRABLE=deferrable)
    task, frame = run.task("train"), window.frame
    open_tab(window, airflow.url, run, "train")
    expect(frame.locator("#metrics")).to_contain_text("0.15")

    airflow.api.request("PATCH", f"dags/{dag_id}", {"is_paused": True})
    if is_marked:
        task.mark("failed")
        kube.wait_for_no_pods()
    task.clear()

    expect(frame.locator("#head .badge")).to_have_text("Waiting")
    figures = frame.locator("#facts").inner_text()
    for _ in range(2):
        window.page.wait_for_event("requestfinished", lambda request: "/mpi/job?" in request.url)
    assert frame.locator("#facts").inner_text() == figures
    in_both_themes(window, tmp_path / "waiting")

    airflow.api.request("PATCH", f"dags/{dag_id}", {"is_paused": False})
    expect(frame.locator("#metrics")).to_contain_text("0.25")
    expect(frame.locator("#head .badge.live")).to_have_text("Running")
    expect(frame.locator("#try-1 .badge")).to_have_text("Stopped")
    expect(frame.locator("#try-1-metrics")).to_contain_text("0.15")
    expect(frame.locator("#try-1-pod-count")).to_have_text("2")
    assert query(airflow, "SELECT key FROM variable WHERE description LIKE %s", f"%DAG {dag_id},%") == []
    task.mark("failed")


def test_passwords_are_masked_and_a_sweep_of_a_function_is_compared(
    airflow, kube, kubeconfig, window, tmp_path
):
    passwords = {f"page_{name}": f"{name}-{secrets.token_hex(8)}" for name in "ab"}
    for conn_id, password in passwords.items():
        connection = {"connection_id": conn_id, "conn_type": "http", "password": password}
        airflow.api.request("POST", "connections", connection)
    run = deploy(airflow, kube, kubeconfig, "page_secrets", SECRETS, FOLDER=str(tmp_path))
    page, frame = window.page, window.frame

    def assert_masked(task):
        stored = json.dumps([task.xcom(key) for key in ("mpi_status", "mpi_manifest", "mpi_tries")])
        assert "***" in stored
        assert [password for password in passwords.values() if password in stored] == []

    # The trigger writes the status of the running job, and the resumed task that of the ended one.
    open_tab(window, airflow.url, run, "reports")
    expect(frame.locator("#metrics .values")).to_have_text("***postgres://me:***@db")
    assert_masked(run.task("reports"))
    (tmp_path / "end").touch()
    assert run.wait() == "success"
    expect(frame.locator("#result")).to_contain_text('"***": "postgres://me:***@db"')
    assert_masked(run.task("reports"))
    assert_masked(run.task("sweep", 0))
    assert run.task("sweep", 0).xcom() == passwords["page_a"], "What the task returns is the user's data."

    page.get_by_role("link", name="MPI Jobs").click()
    frame.get_by_role("searchbox").fill(run.task("sweep", 1).xcom("mpi_status")["job"]["name"])
    frame.get_by_role("searchbox").press("Enter")
    expect(frame.locator("#jobs .task a")).to_have_text(["page_secrets / sweep [1]"])
    frame.get_by_role("searchbox").fill("page_secrets sweep")
    frame.get_by_role("searchbox").press("Enter")
    expect(frame.locator(".arguments")).to_contain_text(["rate=0.1", "rate=0.05"])
    expect(frame.locator("td.metric")).to_have_text(["loss 2.30263", "loss 2.30258"])
    for index in (0, 1):
        frame.get_by_label("Compare sweep").nth(index).check()
    in_both_themes(window, tmp_path / "list")
    frame.get_by_role("button", name="Compare chosen").click()
    expect(frame.locator("td.parameter")).to_have_text(["0.1", "0.05"])
    frame.get_by_role("link", name="loss").click()
    expect(frame.locator("td.metric")).to_have_text(["2.30258", "2.30263"])
    expect(frame.locator("td.parameter")).to_have_text(["0.05", "0.1"])
    in_both_themes(window, tmp_path / "compare")


def test_the_list_stays_as_the_reader_left_it(airflow, stored, window):
    page, frame = window.page, window.frame
    tasks = frame.locator("#jobs .task a")
    page.set_viewport_size({"width": 800, "height": 700})
    page.get_by_role("link", name="MPI Jobs").click()
    frame.get_by_role("searchbox").fill("page_open")
    frame.get_by_role("searchbox").press("Enter")
    expect(frame.get_by_role("link", name="Older")).to_have_attribute("href", re.compile("search=page_open"))
    frame.get_by_label("Compare t30").check()
    frame.locator("#jobs").evaluate("table => table.scrollLeft = 20")

    def scrolling():
        return frame.locator("#jobs").evaluate("table => [scrollY, table.scrollLeft]")

    def assert_is_kept():
        expect(frame.get_by_role("searchbox")).to_have_value("page_open")
        expect(frame.get_by_label("Compare t30")).to_be_checked()
        assert scrolling() == scrolled

    scrolled = scrolling()
    assert min(scrolled) > 0

    changed = status(outlives_task=True, pod_count=777).model_dump(mode="json")
    task = stored.task("t30")
    airflow.api.request("PATCH", f"{task.path}/xcomEntries/mpi_status", {"value": changed})
    expect(frame.locator("tr", has_text="/ t30")).to_contain_text("777")
    assert_is_kept()
    expect(frame.get_by_label("Compare t30")).to_be_focused()

    frame.get_by_role("link", name="page_open / t30").click()
    expect(frame.locator("#pod-count")).to_have_text("777")
    page.go_back()
    assert_is_kept()
    expect(frame.get_by_role("link", name="page_open / t30")).to_be_focused()

    frame.get_by_role("link", name="Older").click()
    frame.get_by_label("Compare t51").check()
    frame.get_by_role("link", name="Newer").click()
    expect(frame.get_by_label("Compare t30")).to_be_checked()
    frame.get_by_role("button", name="Compare chosen").click()
    expect(tasks).to_have_text(["page_open / t30", "page_open / t51"])
    frame.get_by_role("link", name="All jobs").click()
    expect(frame.get_by_role("searchbox")).to_have_value("page_open")
    frame.get_by_role("button", name="Untick 2").click()
    expect(frame.get_by_label("Compare t30")).not_to_be_checked()

    # The order and the filter take in the jobs of all pages.
    frame.get_by_role("link", name="Metric").click()
    expect(tasks.first).to_have_text("page_open / t51")
    frame.get_by_role("searchbox").fill("NEEDLE-0123456789")
    frame.get_by_role("searchbox").press("Enter")
    expect(tasks).to_have_text(["page_open / t51"])


@pytest.mark.matrix
def test_a_trainers_straggler_and_estimate_are_shown_and_outlive_its_pods(
    airflow, kube, kubeconfig, window, tmp_path
):
    run = deploy(airflow, kube, kubeconfig, "page_inside", INSIDE, FOLDER=str(tmp_path))
    frame = window.frame
    open_tab(window, airflow.url, run, "train")

    expect(frame.locator("#progress")).to_contain_text(re.compile(r"Step \d+\s+of 5,000"))
    expect(frame.locator("#estimate")).to_contain_text(re.compile(r"about \d+ (min|h).* left"))
    expect(frame.locator("#stragglers")).to_contain_text(
        re.compile(r"Rank 1 keeps.*train.py:\d+ in load", re.S)
    )
    expect(frame.locator("#rank-1")).to_contain_text("straggler")
    expect(frame.locator("#metrics figcaption")).to_contain_text(["loss"])
    in_both_themes(window, tmp_path / "training")

    (tmp_path / "end").touch()
    assert run.wait() == "success"
    for name in kube.names("jobs"):
        kube.delete("jobs", name)
    kube.wait_for_no_pods()
    window.page.reload()
    expect(frame.locator("#stragglers")).to_contain_text("Rank 1 kept")
    expect(frame.locator("#estimate")).to_have_count(0)
    expect(frame.locator("#ranks tr")).to_have_count(1 + 2)
    expect(frame.locator("#rank-stacks")).to_contain_text("train.py")
    expect(frame.locator("#usage figcaption")).to_contain_text(["Steps a second", "CPU cores", "Pod memory"])
    in_both_themes(window, tmp_path / "trained")


def test_a_job_of_1024_ranks_fits_the_tab(airflow, stored, window, tmp_path):
    open_tab(window, airflow.url, stored, "t04")
    frame = window.frame

    expect(frame.locator("#stragglers")).to_contain_text("Rank 517")
    expect(frame.locator("#ranks tr")).to_have_count(1 + 32)
    expect(frame.locator("#ranks .straggler")).to_contain_text("data.py:88 in decode")
    expect(frame.locator("#usage polyline")).to_have_count(5)
    for width in (1600, 700):
        window.page.set_viewport_size({"width": width, "height": 2400})
        in_both_themes(window, tmp_path / f"ranks-{width}")


def test_the_tab_shows_text_as_text_in_airflows_theme_and_time_zone(airflow, stored, window, tmp_path):
    page, frame = window.page, window.frame
    page.evaluate("localStorage.timezone = JSON.stringify('Asia/Tokyo'); localStorage.theme = 'light'")
    # Airflow's own choice counts, not the system's.
    page.emulate_media(color_scheme="dark")
    open_tab(window, airflow.url, stored, "t02")
    for part in ("h1", ".reason", "#metrics figcaption", "#timeline", "#pods", "#tensorboard", "#manifest"):
        expect(frame.locator(part)).to_contain_text(MARKUP)
    for part in ("#stragglers", "#ranks", "#rank-stacks"):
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
    expect(frame.locator("#jobs .task a").first).to_be_visible()
    frame.get_by_role("searchbox").fill("PAGE_OPEN night")
    frame.get_by_role("button", name="Filter").click()
    expect(frame.get_by_role("link", name="Older")).to_have_attribute("href", re.compile("search=PAGE_OPEN"))
    expect(frame.locator("#jobs .task a")).to_have_count(50)
    expect(frame.locator("tr", has_text="/ t01")).to_contain_text("cannot be read")
    page.screenshot(path=tmp_path / "list.png")
    frame.get_by_role("link", name="Older").click()
    expect(frame.locator("#jobs .task a")).to_have_text(["page_open / t51", "page_open / t52"])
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
