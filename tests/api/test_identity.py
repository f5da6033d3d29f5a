"""One job id, one job: through lost replies, crashes, changed parameters and names that are taken."""

import pytest

from airflow_mpi_provider import exceptions
from airflow_mpi_provider.agent.output.lines import BEGIN
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.job.stored.tracking import Attempt, TaskKey, new_job_id
from tests.support.kube import wait_for
from tests.support.stage import Stage

BACKENDS = pytest.mark.parametrize("where", ["native", "kubeflow"])


@pytest.fixture(autouse=True)
def log(proxy):
    return proxy.script_log()


def roots(kube):
    return [job for plural in ("jobs", "mpijobs") for job in kube.list(plural, tracking.KIND)]


@BACKENDS
def test_a_second_try_adopts_the_live_job(runner, kube, where):
    first = runner.start(backend=where)
    Stage(kube, first).run()
    assert runner.start(backend=where) == first
    assert len(roots(kube)) == 1


@BACKENDS
@pytest.mark.parametrize("recorded", [False, True])
def test_a_second_try_takes_a_success(runner, kube, log, where, recorded):
    stage = Stage(kube, runner.start(backend=where)).run()
    log.write(BEGIN, "::result::42")
    stage.finish()
    if recorded:
        runner.finalize(runner.supervise(stage.ref).result())
    outcome = runner.run(backend=where).result()
    assert (outcome.job, outcome.state, outcome.result) == (stage.ref, "Succeeded", 42)
    assert len(roots(kube)) == 1


@BACKENDS
def test_a_second_try_reports_a_failure_that_nobody_saw_and_starts_anew(runner, kube, log, where):
    stage = Stage(kube, runner.start(backend=where)).run()
    log.write(BEGIN, "disk on fire")
    stage.finish(code=1)
    second = runner.starting(backend=where)
    assert second.result().uid != stage.ref.uid
    assert second.lines == ["disk on fire"]
    assert "disk on fire" in stage.root["metadata"]["annotations"][tracking.OUTCOME]


@BACKENDS
def test_a_changed_image_stops_the_old_job_before_the_new_one_is_made(runner, kube, where):
    old = Stage(kube, runner.start(backend=where)).run()
    second = runner.starting(backend=where, image="other:2").wait_for("left by an earlier attempt")
    assert roots(kube) == []
    for pod in kube.names("pods"):
        kube.delete("pods", pod)
    assert second.result().name != old.ref.name
    assert "other:2" in str(roots(kube)[0]["spec"])


def test_a_change_that_cannot_run_leaves_the_old_job_alone(runner, kube):
    old = runner.start()
    with pytest.raises(exceptions.TrainingJobError, match=r"(?i)kueue"):
        runner.start(scheduling={"kueue": "team"})
    assert [job["metadata"]["uid"] for job in roots(kube)] == [old.uid]


@BACKENDS
def test_lost_replies_to_every_create_and_patch_make_one_job(runner, kube, proxy, where):
    paths = ("/jobs", "/mpijobs", "/secrets", "/configmaps", "/services")
    rules = [proxy.lose_reply(method="POST", path=path, times=1) for path in paths]
    rules.append(proxy.lose_reply(method="PATCH", times=1))
    ref = runner.start(backend=where)
    assert sum(rule.hits for rule in rules) >= 3
    [root] = roots(kube)
    assert root["metadata"]["uid"] == ref.uid
    assert tracking.INCOMPLETE not in root["metadata"]["annotations"]


def test_two_tries_at_the_same_moment_make_one_job(runner, kube):
    first, second = runner.starting(), runner.starting()
    assert first.result() == second.result()
    assert len(roots(kube)) == 1


@pytest.mark.parametrize("last", ["/secrets", "/services", r"/jobs\?"])
def test_a_submission_that_died_between_two_objects_is_completed(runner, kube, proxy, last):
    with proxy.hang(method="POST", path=last, skip=int("jobs" in last)) as rule:
        dying = runner.starting(workers=2)
        wait_for(lambda: rule.hits)
        dying.interrupt()
    [half] = roots(kube)
    assert half["spec"]["suspend"]

    assert runner.start(workers=2).uid == half["metadata"]["uid"]
    assert not roots(kube)[0]["spec"]["suspend"]
    assert [len(kube.list(plural, tracking.JOB)) for plural in ("jobs", "secrets", "services")] == [2, 2, 2]


def test_all_pods_have_the_same_try_number_when_a_retry_has_completed_the_job(runner, kube, proxy):
    name = "AIRFLOW_CTX_TRY_NUMBER"
    runner.attempt = runner.attempt.model_copy(update={"context": {name: "1"}})
    with proxy.hang(method="POST", path="/services") as rule:
        dying = runner.starting(kind="pytorch", workers=2)
        wait_for(lambda: rule.hits)
        dying.interrupt()

    runner.attempt = runner.attempt.model_copy(update={"context": {name: "2"}})
    runner.start(kind="pytorch", workers=2)

    containers = [job["spec"]["template"]["spec"]["containers"][0] for job in kube.list("jobs", tracking.JOB)]
    assert [each["value"] for main in containers for each in main["env"] if each["name"] == name] == [
        "1",
        "1",
    ]


def test_a_submission_that_is_refused_half_way_is_removed(runner, kube, proxy):
    proxy.answer(422, method="POST", path="/services")
    with pytest.raises(exceptions.InvalidJobError, match="Service"):
        runner.start()
    assert roots(kube) == []


def test_a_name_held_by_our_terminating_job_is_waited_for(runner, kube):
    old = runner.start(backend="kubeflow")
    kube.patch("mpijobs", old.name, {"metadata": {"finalizers": ["example.org/hold"]}})
    kube.delete("mpijobs", old.name)
    second = runner.starting(backend="kubeflow").wait_for(f"Waiting for {old.name}")
    assert not second.done
    kube.patch("mpijobs", old.name, {"metadata": {"finalizers": None}})
    assert second.result().uid != old.uid


def test_a_name_held_by_someone_else_fails_without_touching_it(runner, kube):
    container = {"name": "main", "image": "theirs"}
    template = {"spec": {"restartPolicy": "Never", "containers": [container]}}
    theirs = kube.add("Job", f"{runner.attempt.name(None)}-launcher", spec={"template": template})
    with pytest.raises(exceptions.ClusterError, match="belongs to someone else"):
        runner.start()
    assert kube.list("jobs")[0]["metadata"] == theirs["metadata"]


@BACKENDS
def test_odd_ids_mapped_tasks_and_two_deployments_get_a_valid_job_each(runner, kube, where):
    odd = {
        "dag_id": "dag." + "x" * 240,
        "task_id": "訓練.模型" * 40,
        "run_id": "scheduled__2026-01-01T00:00:00+00:00 é",
    }
    tasks = [
        TaskKey(**odd),
        TaskKey(**odd),
        TaskKey(**odd, map_index=0),
        TaskKey(**odd | {"task_id": "9_" * 99}),
    ]
    for task in tasks:
        runner.attempt = Attempt(job_id=new_job_id(), task=task)
        runner.start(backend=where, workers=1000)
    jobs = [job["metadata"] for job in roots(kube)]
    stored = [tracking.Record.model_validate_json(job["annotations"][tracking.RECORD]).task for job in jobs]
    assert sorted(map(repr, stored)) == sorted(map(repr, tasks))
    assert len({job["labels"][tracking.TASK] for job in jobs}) == 3
    assert all(len(f"{tracking.stem(job['name'])}-worker-999") <= 63 for job in jobs)
