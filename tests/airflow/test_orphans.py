"""A task ends while nothing attends its job. Its next run stops that job, and no other."""

import json
import signal
from datetime import timedelta
from urllib.parse import parse_qs, urlsplit

import pytest

from sandbox.airflow_api import poll
from sandbox.proxy import Proxy
from tests.support.airflow import AIRFLOW, running_airflow
from tests.support.airflow_stage import Stage

pytestmark = pytest.mark.timeout(900)
matrix = pytest.mark.matrix
native = pytest.mark.parametrize("stage", ["native"], indirect=True)

BY_CONF = {
    "retries": 1,
    "retry_delay": timedelta(hours=1),
    "wait": "{{ dag_run.conf.get('wait', true) }}",
    "delete_on_kill": "{{ dag_run.conf.get('delete_on_kill', true) }}",
}
SEARCH = "stops-with-task"
COULD_NOT_CHECK = "Could not check for jobs that this task's other runs have left"


def job_id(stage, task):
    """Of the task's job, once its program runs."""
    name = poll(lambda: task.xcom("mpi_status"), "the task's job")["job"]["name"]
    found = stage.kube.get(stage.plural, name)["metadata"]["labels"]["airflow-mpi/job-id"]
    stage.wait_until(lambda: found in stage.starts(), "the program")
    return found


def leave_for_retry(stage, task):
    """Shut the task's worker down, and return the id of the job that then waits for the retry."""
    left = job_id(stage, task)
    assert stage.airflow.signal_task(task, signal.SIGTERM)
    task.wait("up_for_retry")
    return left


def orphan(stage, task):
    left = leave_for_retry(stage, task)
    task.mark("failed")
    return left


def another_run(stage, conf=None, run_id=None):
    return stage.trigger(stage.name, conf, run_id).task("train")


def next_run(stage):
    """A run that has looked for orphans, and has started its own job."""
    task = another_run(stage, {"wait": False})
    assert task.wait("success", "up_for_retry") == "success"
    return task


def test_the_next_run_stops_the_job_of_an_ended_task_and_no_other(stage):
    ends = stage.submit(**BY_CONF)
    retries = another_run(stage)
    keeps = another_run(stage, {"delete_on_kill": False})
    detaches = another_run(stage, {"wait": False})
    detaches.wait("success")
    others = {leave_for_retry(stage, retries), orphan(stage, keeps), job_id(stage, detaches)}
    orphaned = orphan(stage, ends)
    assert stage.running_job_ids() == others | {orphaned}

    task = next_run(stage)

    assert f"since its task in run {ends.run.run_id} has ended" in task.log()
    assert stage.job_ids() == others | {job_id(stage, task)}
    stage.wait_until(lambda: orphaned not in stage.running_job_ids(), "its pods to go")
    assert others <= stage.running_job_ids()
    assert [text for text in stage.variables() if ends.run.run_id in text] == []


@matrix
@native
def test_a_deferred_task_that_no_triggerer_has_seen_leaves_a_job_that_is_stopped(stage):
    """A trigger that only waits stands in for ours, which thus hears of no kill."""
    unheard = "from airflow_mpi_provider.triggers.training_job import TrainingJobTrigger as T; "
    unheard += "T.serialize = lambda self: ('airflow.providers.standard.triggers.temporal.TimeDeltaTrigger', "
    unheard += "{'delta': datetime.timedelta(hours=1)})"
    ends = stage.submit(deferrable=True, more=unheard, **BY_CONF)
    ends.wait("deferred")
    (orphaned,) = stage.wait_until(stage.starts, "the program")
    ends.mark("success")

    next_run(stage)

    assert orphaned not in stage.job_ids()


@matrix
@native
def test_the_jobs_of_a_live_task_and_of_a_deleted_run_are_left(stage):
    live = stage.submit(**BY_CONF)
    deleted = another_run(stage)
    left = {job_id(stage, live), orphan(stage, deleted)}
    deleted.run.wait()
    deleted.run.delete()

    task = next_run(stage)

    assert stage.job_ids() == left | {job_id(stage, task)}
    assert live.state() == "running"


@matrix
@native
def test_an_orphan_that_has_ended_keeps_its_result_and_is_not_looked_at_again(stage):
    with Proxy(stage.kubeconfig, stage.folder / "proxy") as proxy:
        ends = stage.submit(connection={"kube_config_path": str(proxy.kubeconfig)}, **BY_CONF)
        orphaned = orphan(stage, ends)
        stage.tell_job(orphaned, "echo ::result::7; exit 0")
        stage.wait_until(lambda: not stage.running_job_ids(), "the job's end")
        (name,) = stage.kube.names("jobs", "airflow-mpi/kind")

        next_run(stage)

        outcome = json.loads(stage.kube.get("jobs", name)["metadata"]["annotations"]["airflow-mpi/outcome"])
        assert (outcome["state"], outcome["result"]) == ("Succeeded", 7)
        # What the API server selects is neither that job nor the next run's, which has wait=False.
        search = proxy.seen("GET", f"/jobs.*{SEARCH}")[-1]
        (selector,) = parse_qs(urlsplit(search.path).query)["labelSelector"]
        assert stage.kube.names("jobs", selector) == []


_MAPPED = """\
import datetime
from airflow.sdk import DAG
from airflow_mpi_provider import MPIJobOperator

with DAG({dag_id!r}, default_args={defaults!r}):
    MPIJobOperator.partial(**{parameters!r}).expand(name=["first", "second"])
"""


@matrix
@native
def test_each_instance_of_a_mapped_task_is_judged_by_its_own_state(stage):
    stage.connect()
    stage.deploy(_MAPPED, parameters=stage.parameters(**BY_CONF))
    run = stage.trigger(stage.name)
    retried = leave_for_retry(stage, run.task("train", 0))
    orphaned = orphan(stage, run.task("train", 1))

    assert stage.trigger(stage.name, {"wait": False}).wait() == "success"

    assert stage.job_ids() & {retried, orphaned} == {retried}


@matrix
@native
@pytest.mark.parametrize("fault", ["hang", "refuse"])
def test_a_cluster_that_does_not_answer_the_search_neither_fails_nor_holds_up_the_run(stage, fault):
    with Proxy(stage.kubeconfig, stage.folder / "proxy") as proxy:
        ends = stage.submit(connection={"kube_config_path": str(proxy.kubeconfig)}, **BY_CONF)
        orphaned = orphan(stage, ends)
        rule = proxy.hang(path=SEARCH) if fault == "hang" else proxy.answer(403, path=SEARCH)

        task = next_run(stage)

        assert COULD_NOT_CHECK in task.log()
        assert orphaned in stage.running_job_ids()
        rule.cancel()
        next_run(stage)
        assert orphaned not in stage.job_ids()


_SILENT_AIRFLOW = """
import os, time
from airflow.sdk.execution_time.comms import CommsDecoder, GetTaskStates

def send(self, msg, send=CommsDecoder.send):
    if isinstance(msg, GetTaskStates) and os.environ["AIRFLOW_CTX_DAG_RUN_ID"] == "silent":
        while len(open({ledger!r}).read().split()) < 2:
            time.sleep(0.5)
        raise TimeoutError
    return send(self, msg)

CommsDecoder.send = send
"""


@matrix
@native
def test_an_airflow_that_does_not_answer_neither_fails_nor_holds_up_the_new_job(stage):
    """The question stays open until the new job's program runs."""
    ends = stage.submit(more=_SILENT_AIRFLOW.format(ledger=str(stage.ledger)), **BY_CONF)
    orphaned = orphan(stage, ends)

    task = another_run(stage, {"wait": False}, "silent")

    task.wait("success")
    assert COULD_NOT_CHECK in task.log()
    assert orphaned in stage.running_job_ids()


@matrix
@pytest.mark.skipif(AIRFLOW >= (3, 4), reason="The release does not run on Airflow 3.4.")
def test_the_jobs_of_the_release_are_left_since_they_do_not_say_whether_they_were_to_be_kept(
    release, kube, tmp_path
):
    with running_airflow(tmp_path, variables={"PYTHONPATH": str(release)}) as airflow:
        stage = Stage(airflow, kube, tmp_path, "native")
        kept = orphan(stage, stage.submit(conf={"delete_on_kill": False}, **BY_CONF))
        del airflow.environment["PYTHONPATH"]
        airflow.restart("scheduler")

        new = job_id(stage, another_run(stage))

        assert stage.job_ids() == {kept, new}
        assert len(kube.names("jobs", f"airflow-mpi/{SEARCH}")) == 1, "One job is of each release."


@matrix
@pytest.mark.parametrize("new_stage", ["native"], indirect=True)
def test_two_deployments_with_the_same_dag_and_run_stop_only_their_own_jobs(new_stage, tmp_path):
    ours = new_stage()
    ends = ours.submit(**BY_CONF)
    our_job = orphan(ours, ends)
    with running_airflow(tmp_path) as other_airflow:
        theirs = Stage(other_airflow, ours.kube, tmp_path, "native")
        theirs.submit(conf={"wait": False}, **BY_CONF).wait("success")
        assert our_job in ours.job_ids(), "They do not know its run."
        their_job = orphan(theirs, another_run(theirs, run_id=ends.run.run_id))

        next_run(theirs)

        assert ours.job_ids() & {our_job, their_job} == {our_job}
