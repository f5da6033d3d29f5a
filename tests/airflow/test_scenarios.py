"""What users and machines do to a task, under a real scheduler, API server and triggerer."""

import base64
import json
import secrets
import signal
from contextlib import ExitStack
from datetime import timedelta

import pytest
import yaml

from sandbox.proxy import Proxy
from tests.support.airflow import AIRFLOW, query, trigger_arguments
from tests.support.jobs import IMAGE
from tests.support.volumes import claim

pytestmark = pytest.mark.timeout(900)
matrix = pytest.mark.matrix
BLOCKING, DEFERRED = pytest.param(False, id="blocking"), pytest.param(True, id="deferred")
MATRIX_BLOCKING = pytest.param(False, id="blocking", marks=matrix)
MATRIX_DEFERRED = pytest.param(True, id="deferred", marks=matrix)


def uid(job):
    return job["metadata"]["uid"]


@pytest.mark.parametrize("stage", ["native"], indirect=True)
@pytest.mark.matrix
def test_the_example_dags_train_and_an_evicted_one_resumes_to_the_same_loss(stage):
    """One test, because both DAGs use the connection ``kubernetes_default``."""
    stage.connect("kubernetes_default")
    with claim(stage.kube, "checkpoints", stage.folder) as volume:
        undisturbed = stage.trigger("mpi_train", {"epochs": 30})
        evicted = stage.trigger("checkpoint_train", {"epochs": 30}).task("train")
        (checkpoint,) = stage.wait_until(lambda: list(volume.glob("?" * 32 + ".npz")), "a checkpoint")
        workers = stage.kube.names("pods", f"airflow-mpi/role=worker,airflow-mpi/job-id={checkpoint.stem}")
        stage.kube.evict(workers[-1])
        evicted.wait("success")

    assert undisturbed.wait() == "success"
    demo = undisturbed.task("train")
    result = demo.xcom("result")
    assert result["loss"] < result["first_loss"] / 5
    assert len(set(result["hosts"])) == 2
    assert all("worker" in host for host in result["hosts"])
    assert demo.xcom("metrics") == {"epoch": 30, "loss": round(result["loss"], 5)}
    assert "Pausing task as DEFERRED" in demo.log()
    assert "The loss fell from" in undisturbed.task("report").log()

    resumed = evicted.xcom()
    assert (resumed["restarts"], evicted.info()["try_number"]) == (1, 1)
    assert "restart 1 of 5 follows" in evicted.log()
    assert 0 < resumed["result"]["resumed_after"] < 30
    assert resumed["result"]["loss"] == result["loss"]
    stage.kube.wait_for_no_pods()


@pytest.mark.parametrize("deferrable", [BLOCKING, DEFERRED])
def test_execution_timeout_stops_the_job(stage, deferrable):
    task = stage.submit(
        deferrable=deferrable, execution_timeout=timedelta(seconds=60), clean_pod_policy="None"
    )
    stage.wait_until(stage.live_pods, "the job's pods")

    task.wait("failed")

    assert "JobTimeoutError" in task.log()
    assert "execution_timeout" in task.log()
    stage.wait_until(lambda: not stage.live_pods(), "the pods to stop")


def test_clearing_a_success_trains_again_and_so_does_making_its_run_again(stage):
    stage.tell("exit 0")
    task = stage.submit()
    task.wait("success")
    names = [task.xcom()["name"]]

    # Airflow never schedules a task that is cleared just as its run is being marked finished.
    task.run.wait()
    task.clear()
    task.wait("success", try_number=2)
    names.append(task.xcom()["name"])

    task.run.wait()
    task.run.delete()
    stage.trigger(task.run.dag_id, run_id=task.run.run_id)
    task.wait("success")
    names.append(task.xcom()["name"])

    assert len(set(names)) == len(set(stage.starts())) == len(stage.starts()) == 3


def test_clearing_a_success_after_retries_was_lowered_trains_again(stage):
    stage.tell("exit 0")
    task = stage.submit(retries=1)
    task.wait("success")
    task.run.wait()
    dag_file = stage.airflow.dags / f"{stage.name}.py"
    dag_file.write_text(dag_file.read_text().replace("'retries': 1", "'retries': 0"))
    path = f"dags/{stage.name}/tasks/train"
    stage.wait_until(lambda: stage.airflow.api.request("GET", path)["retries"] == 0, "the changed DAG")

    task.clear()

    task.wait("success", try_number=2)
    assert task.info()["max_tries"] == 1, "Had it changed, it would have shown the clear."
    assert len(set(stage.starts())) == 2
    wait_for_no_variable(stage)


def wait_for_no_variable(stage):
    stage.wait_until(lambda: not stage.variables(), "the Variable to go")


@pytest.mark.parametrize("deferrable", [MATRIX_BLOCKING, DEFERRED])
def test_clearing_a_live_task_deletes_its_job_and_starts_a_new_one(stage, deferrable):
    task = stage.begin(deferrable=deferrable)
    old_job, old_pods = uid(stage.job()), stage.live_pods()
    stage.tell("trap 'sleep 20; exit' TERM; echo 'slow to stop'")
    task.wait_for_log("slow to stop")

    task.clear()
    if AIRFLOW < (3, 1) and not deferrable:  # It leaves any running task that was cleared "restarting".
        task.wait_for_log("Stopping the job")
        task.mark("failed")
        task.clear()

    task.wait_for_log("the program began", try_number=2)
    assert uid(stage.job()) != old_job
    assert not old_pods & stage.live_pods(), "The new job must wait for the old one's pods to end."
    stage.tell("exit 0")
    task.wait("success", try_number=2)
    assert len(set(stage.starts())) == len(stage.starts()) == 2


@matrix
def test_clearing_a_task_that_did_not_wait_stops_its_job_and_starts_a_new_one(stage):
    """Nothing hears of this clear, and Airflow 3.4 empties the task's state store at it."""
    task = stage.submit(wait=False)
    task.run.wait()
    (old,) = stage.wait_until(stage.starts, "the first job")

    task.clear()

    task.wait("success", try_number=2)
    assert old not in stage.job_ids() | stage.running_job_ids()
    stage.wait_until(lambda: len(set(stage.starts())) == 2, "the second job")


@pytest.mark.parametrize("deferrable", [BLOCKING, DEFERRED])
def test_marking_a_task_failed_deletes_its_job_though_a_retry_is_left(stage, deferrable):
    """Logging in takes longer than the five seconds that Airflow gives a killed task."""
    config = yaml.safe_load(stage.kubeconfig.read_text())
    (account,) = config["users"]
    version = "client.authentication.k8s.io/v1"
    answer = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": account["user"]})
    account["user"] = {
        "exec": {"apiVersion": version, "command": "sh", "args": ["-c", f"sleep 6; echo '{answer}'"]}
    }
    task = stage.begin(deferrable=deferrable, retries=1, connection={"kube_config": json.dumps(config)})

    task.mark("failed")

    stage.wait_for_nothing_left()
    assert task.state() == "failed"
    if deferrable:  # A blocking task is killed before it learns that its job is gone.
        wait_for_no_variable(stage)


_SENSOR = """
MPIJobSensor(task_id="watch", job=train.output, delete_on_kill=True, poke_interval=3600, dag=train.dag)
"""
_SIGTERM_IN_A_CALL = """
import os, signal
from airflow.sdk.execution_time.comms import CommsDecoder

def read_frame(*arguments, read_frame=CommsDecoder._read_frame, **options):
    if os.environ.get("AIRFLOW_CTX_TASK_ID") == "watch":
        CommsDecoder._read_frame = read_frame
        signal.raise_signal(signal.SIGTERM)
    return read_frame(*arguments, **options)

CommsDecoder._read_frame = read_frame
"""


@pytest.mark.parametrize("moment", ["in a call", pytest.param("between pokes", marks=matrix)])
def test_a_killed_sensor_with_delete_on_kill_deletes_the_job(stage, moment):
    task = stage.submit(wait=False, more=_SENSOR + _SIGTERM_IN_A_CALL * (moment == "in a call"))
    sensor = task.run.task("watch")
    task.wait("success")

    if moment == "between pokes":
        stage.wait_until(lambda: sensor.xcom("mpi_status"), "the first poke")
        sensor.mark("failed")

    sensor.wait("failed")
    stage.wait_for_nothing_left()


def test_a_deferred_job_keeps_its_output_across_a_restart_and_its_secrets_are_masked(stage):
    password, token = (f"{word}-{secrets.token_hex(8)}" for word in ("first", "second"))
    api, name = stage.airflow.api, stage.name
    api.request(
        "POST", "connections", {"connection_id": f"{name}-db", "conn_type": "http", "password": password}
    )
    api.request("POST", "variables", {"key": f"{name}-token", "value": token})
    words = {"A": f"{{{{ conn['{name}-db'].password }}}}", "B": f"{{{{ var.value.get('{name}-token') }}}}"}
    api.request("POST", "variables", {"key": f"{name}-plain", "value": (plain := secrets.token_hex(8))})
    task = stage.begin(deferrable=True, env_vars=words | {"C": {"variable": f"{name}-plain"}})
    stage.tell('echo "restart $AIRFLOW_MPI_RESTART says $A and $B and $C"')
    task.wait_for_log("restart 0 says")
    stored = trigger_arguments(stage.airflow)
    assert f"{name}-db" in stored, "Encrypted, they would prove nothing."

    stage.kube.evict(stage.kube.names("pods", "airflow-mpi/role=worker")[0])
    task.wait_for_log("restart 1 says")
    stage.tell("exit 3")
    task.wait("failed")

    lines = [str(record["event"]) for record in task.records() if record["level"] == "info"]
    said = [line[line.index("restart") :] for line in lines if " says " in line and "Failed" not in line]
    assert said == [f"restart {number} says *** and *** and ***" for number in (0, 1)]
    report = json.dumps(task.xcom("mpi_status"))
    assert "says *** and ***" in report
    stored += report + json.dumps([task.records(), stage.kube.list("jobs"), stage.kube.list("configmaps")])
    assert [text for text in (password, token, plain) if text in stored] == []


@pytest.mark.parametrize("deferrable", [MATRIX_BLOCKING, DEFERRED])
def test_marking_a_task_failed_keeps_its_job_without_delete_on_kill(stage, deferrable):
    task = stage.begin(deferrable=deferrable, delete_on_kill=False)
    pods = stage.live_pods()

    task.mark("failed")

    task.wait_for_log("delete_on_kill")
    stage.tell("echo still here")
    launcher = stage.kube.names("pods", "airflow-mpi/role=launcher")[0]
    stage.wait_until(lambda: "still here" in stage.kube.log(launcher), "the program to answer")
    assert stage.live_pods() == pods
    assert stage.jobs()


@pytest.mark.parametrize("target", ["worker", pytest.param("task", marks=matrix)])
def test_sigterm_with_no_retry_left_is_no_success_and_deletes_the_job(stage, target):
    task = stage.begin()

    assert stage.airflow.signal_task(task, signal.SIGTERM, supervisor=target == "worker")

    task.wait("failed")
    assert task.xcom() is None
    stage.wait_for_nothing_left()


@pytest.mark.skipif(AIRFLOW < (3, 1), reason="Airflow 3.0 does not retry a task whose process was killed.")
def test_a_worker_shut_down_and_then_one_killed_with_retries_left_each_adopt_the_same_job(stage):
    task = stage.begin(retries=2)
    job, pods = uid(stage.job()), stage.live_pods()
    stage.tell("""echo '::metric::{"early": 1}'""")

    for tried, number in enumerate((signal.SIGTERM, signal.SIGKILL), 1):
        assert stage.airflow.signal_task(task, number, supervisor=number == signal.SIGTERM)
        stage.tell(f"echo line after try {tried}")
        task.wait_for_log(f"line after try {tried}", try_number=tried + 1)
        assert (uid(stage.job()), stage.live_pods()) == (job, pods)

    stage.tell("exit 0")
    task.wait("success", try_number=3)
    assert len(stage.starts()) == 1
    assert task.xcom("metrics") == {"early": 1}


def test_an_image_changed_between_tries_stops_the_old_job_and_runs_a_new_one(stage):
    other = "airflow-mpi-entrypoint:dev"
    task = stage.begin(retries=1, image=f"{{{{ {IMAGE!r} if ti.try_number == 1 else {other!r} }}}}")
    old_pods = stage.live_pods()

    assert stage.airflow.signal_task(task, signal.SIGTERM, supervisor=True)

    task.wait_for_log("the program began", try_number=2)
    assert not old_pods & stage.live_pods()
    live = [pod for pod in stage.kube.pods() if pod["status"]["phase"] in ("Pending", "Running")]
    assert {pod["spec"]["containers"][0]["image"] for pod in live} == {other}
    stage.tell("exit 0")
    task.wait("success", try_number=2)
    assert len(stage.starts()) == 2


def test_a_job_that_succeeds_and_is_deleted_before_the_task_resumes_is_a_success_with_its_asset(stage):
    api = stage.airflow.api
    api.request("POST", "pools", {"name": stage.name, "slots": 1})
    task = stage.begin(deferrable=True, pool=stage.name, more=f"train.outlets = [Asset({stage.name!r})]")

    def resize(slots):
        pool = {"pool": stage.name, "slots": slots, "include_deferred": False, "description": ""}
        api.request("PATCH", f"pools/{stage.name}", pool)

    resize(0)
    stage.tell("""echo '::metric::{"loss": 0.5}'; echo '::result::{"model": "m1"}'; exit 0""")
    task.wait("scheduled")
    stage.kube.delete(stage.plural, stage.job()["metadata"]["name"])
    stage.wait_for_nothing_left()
    resize(1)

    task.wait("success")
    assert task.xcom("result") == {"model": "m1"}
    assert len(stage.starts()) == 1
    (event,) = api.request("GET", "assets/events", source_dag_id=task.run.dag_id)["asset_events"]
    assert (event["extra"]["result"], event["extra"]["metrics"]) == ({"model": "m1"}, {"loss": 0.5})


@pytest.mark.parametrize("deferrable", [MATRIX_BLOCKING, MATRIX_DEFERRED])
def test_a_job_deleted_while_it_runs_fails_the_task_saying_so(stage, deferrable):
    task = stage.begin(deferrable=deferrable)

    stage.kube.delete(stage.plural, stage.job()["metadata"]["name"])

    task.wait("failed")
    assert "JobFailedError" in task.log()
    assert "was deleted" in task.log()
    stage.wait_for_nothing_left()
    assert len(stage.starts()) == 1


_SLOW_WORKERS = """
import atexit, os, time
from airflow_mpi_provider._airflow.tasks.operator_run import OperatorRun
os.environ["AIRFLOW__MPI__MIN_DEFERRAL"] = "50"

def defer(self, job, defer=OperatorRun._defer):
    while not os.path.exists({ledger!r}):
        time.sleep(0.2)
    atexit.register(time.sleep, 15)
    defer(self, job)

def resume(self, event, resume=OperatorRun.resume):
    time.sleep(15)
    return resume(self, event)

OperatorRun._defer, OperatorRun.resume = defer, resume
"""


def test_a_job_that_ends_before_its_deferring_worker_has_exited_is_a_success(stage):
    """Had the task resumed at once, the scheduler would take that worker's exit for the task's death."""
    stage.tell("exit 0")
    task = stage.submit(deferrable=True, more=_SLOW_WORKERS.format(ledger=str(stage.ledger)))

    task.wait("success")

    assert task.info()["try_number"] == len(stage.starts()) == 1


def test_a_trigger_that_crashes_with_no_retry_left_has_its_job_deleted(stage):
    spoil = "from airflow_mpi_provider.triggers.training_job import TrainingJobTrigger as T; "
    spoil += "T.serialize = lambda self: (f'{T.__module__}.{T.__name__}', "
    spoil += "{'job': 'not JSON', 'not_before': self.not_before + 10})"
    task = stage.submit(deferrable=True, more=spoil)

    task.wait("failed")

    assert "Created job" in task.log()
    assert "because of [mpi] min_deferral" in task.log()
    assert "TaskDeferralError" in task.log()
    stage.wait_for_nothing_left()


def test_several_connections_in_one_triggerer_keep_their_credentials_and_no_secret_is_stored(stage):
    """A failing task and a sensor reach one job through two servers, each with a token of its own."""
    tokens = [f"token-{secrets.token_hex(8)}" for _ in range(2)]
    # The name is no hint to Airflow's masking, which would hide what we leak.
    value = f"value-{secrets.token_hex(8)}"
    stage.kube.add("Secret", "given", stringData={"word": value})
    with ExitStack() as stack:
        proxies = [stack.enter_context(Proxy(stage.kubeconfig, stage.folder / name)) for name in "ab"]
        configs = []
        for proxy, token in zip(proxies, tokens, strict=True):
            proxy.accept_tokens(token)
            configs.append(proxy.write_kubeconfig(stage.folder / "inline", {"token": token}).read_text())
        stage.connect(f"{stage.name}-2", kube_config=configs[1])
        task = stage.begin(
            deferrable=True,
            connection={"kube_config": configs[0]},
            env_vars={"WORD": {"secret": "given", "key": "word"}},
            more=f"MPIJobSensor(task_id='watch', kubernetes_conn_id='{stage.name}-2', deferrable=True, "
            f"job={{'dag_id': '{stage.name}', 'task_id': 'train', 'run_id': '{{{{ run_id }}}}'}})",
        )
        sensor = task.run.task("watch")
        sensor.wait("deferred")
        stage.wait_until(lambda: proxies[1].open_streams("watch="), "the sensor's trigger")
        hidden = [*tokens, value, *private_key_lines(stage.kube)]
        stored = everything_stored(stage)
        assert stage.name in trigger_arguments(stage.airflow), "Encrypted, they would prove nothing."

        stage.tell('echo "the word has ${#WORD} letters"; exit 3')
        task.wait("failed")
        sensor.wait("failed")

    assert f"the word has {len(value)} letters" in task.log()
    for proxy, token in zip(proxies, tokens, strict=True):
        assert {request.token for request in proxy.requests} == {token}
    stored += everything_stored(stage)
    for secret in hidden:
        assert secret not in stored
        assert base64.b64encode(secret.encode()).decode()[:-4] not in stored


def private_key_lines(kube):
    """A line of each private key in the namespace that is past the header all keys share, and its base64."""
    encoded = [value for secret in kube.list("secrets") for value in secret.get("data", {}).values()]
    keys = {value: text.decode() for value in encoded if b"PRIVATE KEY" in (text := base64.b64decode(value))}
    assert keys
    return [*keys, *(text.splitlines()[3] for text in keys.values())]


def everything_stored(stage):
    """Airflow's logs and database, and the cluster's objects bar Secrets."""
    airflow = stage.airflow
    texts = [trigger_arguments(airflow)]
    for (table,) in query(airflow, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'"):
        rows = query(airflow, f'SELECT whole::text FROM "{table}" AS whole')
        # Airflow 3.1's audit log keeps the request with which the test added its connection.
        texts += [row for (row,) in rows if not (table == "log" and "post_connection" in row)]
    logs = [*airflow.folder.glob("*.log"), *airflow.folder.glob(f"logs/dag_id={stage.name}/**/*.log")]
    texts += [log.read_text(errors="replace") for log in logs]
    plurals = {stage.plural, "jobs", "pods", "configmaps", "events"}
    return "\n".join(texts + [json.dumps(stage.kube.list(plural)) for plural in plurals])
