"""Which folders a task gets, through retries, clears, mapping and a backfill, under the real Airflow."""

import json
from pathlib import Path

import pytest

from sandbox.airflow_api import Run

pytestmark = pytest.mark.timeout(900)
matrix = pytest.mark.matrix
native = pytest.mark.parametrize("stage", ["native"], indirect=True)

# Each try takes its parameters from a file, as if someone had edited the DAG. The job is a local one.
DAG = """\
import datetime, json, pathlib
from airflow.sdk import DAG
from airflow_mpi_provider import PyTorchJobOperator

def now(name):
    return json.loads(pathlib.Path({settings!r}).read_text())[name]

PROGRAM = '''
echo "$AIRFLOW_CTX_TRY_NUMBER" >> /checkpoints/tries
echo "$NAME" > /checkpoints/name
echo "::result::\\\\"$(cat /previous/name 2>/dev/null)\\\\""
while [ -e "{first_success}-$AIRFLOW_CTX_DAG_RUN_ID" ]; do sleep 0.2; done
[ "$AIRFLOW_CTX_TRY_NUMBER" -ge "$(cat {first_success})" ]
'''

with DAG({dag_id!r}, default_args={defaults!r}, user_defined_macros={{"now": now}}):
    PyTorchJobOperator.partial(
        task_id="train",
        backend="local",
        command=PROGRAM,
        resources_per_worker={{"cpu": "{{{{ now('cpu') }}}}"}},
        env_vars={{"RATE": "{{{{ now('rate') }}}}", "NAME": "{{{{ run_id }}}}[{{{{ ti.map_index }}}}]"}},
        checkpoints={{"host_path": {volume!r}, "previous": True, "resume": "{{{{ now('resume') }}}}"}},
        retries={retries},
    ).expand(name={names!r})
"""
UNMAPPED = DAG.replace(".partial(", "(").replace(".expand(name={names!r})", "")


class Nightly:
    def __init__(self, stage, *, retries=0, names=None):
        self.stage = stage
        self.volume = stage.folder / "volume"
        self.settings = {"cpu": 1, "rate": 0.1, "resume": "unchanged"}
        self.change()
        self.succeed_from_try(1)
        paths = {name: str(stage.folder / name) for name in ("settings", "first_success", "volume")}
        stage.deploy(DAG if names else UNMAPPED, retries=retries, names=names, **paths)

    def change(self, **settings):
        self.settings |= settings
        (self.stage.folder / "settings").write_text(json.dumps(self.settings))

    def succeed_from_try(self, number):
        (self.stage.folder / "first_success").write_text(str(number))

    def run(self, run_id, day=None):
        self.stage.runs.append(self.stage.airflow.api.trigger(self.stage.name, {}, run_id, day))
        return self.stage.runs[-1]

    def tries_by_folder(self):
        return sorted(path.read_text().split() for path in self.volume.rglob("tries"))

    def folder(self, task):
        mount = task.xcom("checkpoints")
        assert mount == task.xcom()["checkpoints"]
        return Path(mount["host_path"], mount["sub_path"])


def again(task, try_number, state):
    # The scheduler could otherwise end the run just after the clear.
    task.run.wait()
    task.clear()
    assert task.wait("success", "failed", try_number=try_number) == state
    return task.log(try_number)


@native
def test_retries_and_clears_keep_the_folder_of_an_unfinished_and_unchanged_training(stage):
    nightly = Nightly(stage, retries=1)
    nightly.succeed_from_try(3)
    task = nightly.run("one").task("train")
    task.wait("failed", try_number=2)

    nightly.change(cpu=2)
    assert "since the training is the same" in again(task, 3, "success")
    first = nightly.folder(task)
    first_job = task.xcom()["job_id"]
    assert nightly.tries_by_folder() == [["1", "2", "3"]]

    log = again(task, 4, "success")
    assert "had succeeded before it was cleared" in log
    assert f"The old folder stays as it is: {first.relative_to(nightly.volume)}" in log
    assert (nightly.folder(task) / "tries").read_text() == "4\n"
    assert nightly.tries_by_folder() == [["1", "2", "3"], ["4"]]
    assert task.xcom()["job_id"] != first_job


@matrix
@native
def test_a_changed_training_gets_a_new_folder_unless_told_to_resume(stage):
    nightly = Nightly(stage)
    nightly.succeed_from_try(3)
    task = nightly.run("one").task("train")
    task.wait("failed")

    nightly.change(rate=0.2)
    assert "variables, files, code or function have changed" in again(task, 2, "failed")
    nightly.change(rate=0.3, resume="always")
    assert 'since checkpoints.resume is "always"' in again(task, 3, "success")
    again(task, 4, "success")

    assert nightly.tries_by_folder() == [["1"], ["2", "3"], ["4"]]


@native
def test_previous_is_the_latest_earlier_success_in_a_backfill_out_of_order(stage):
    nightly = Nightly(stage)

    def previous(run):
        assert run.wait() == "success"
        return run.task("train").xcom("result")

    third = nightly.run("third", "2025-01-03")
    assert previous(third) == ""
    assert previous(nightly.run("first", "2025-01-01")) == ""
    # A run without a logical date is ordered by when it was due.
    assert previous(nightly.run("by_hand")) == "third[-1]"
    third.task("train").mark("failed")
    assert previous(nightly.run("fourth", "2025-01-04")) == "first[-1]"


@matrix
@native
def test_mapped_tasks_have_their_own_folders_and_their_own_previous(stage):
    nightly = Nightly(stage, names=["a", "b"])
    assert nightly.run("first", "2025-01-01").wait() == "success"
    second = nightly.run("second", "2025-01-02")
    assert second.wait() == "success"
    second.task("train", 1).mark("failed")
    third = nightly.run("third", "2025-01-03")
    assert third.wait() == "success"

    assert [third.task("train", index).xcom("result") for index in (0, 1)] == ["second[0]", "first[1]"]
    assert nightly.tries_by_folder() == [["1"]] * 6


@matrix
@native
def test_previous_is_chosen_once_for_a_job(stage):
    nightly = Nightly(stage, retries=1)
    nightly.succeed_from_try(2)
    (hold := stage.folder / "first_success-second").touch()
    second = nightly.run("second", "2025-01-02").task("train")
    second.wait_for_log("/previous is empty")
    assert nightly.run("first", "2025-01-01").wait() == "success"
    hold.unlink()

    second.wait("success", try_number=2)
    assert second.xcom("result") == ""
    again(second, 3, "success")
    assert second.xcom("result") == "first[-1]"


@matrix
@native
def test_a_deleted_run_leaves_its_folder_to_no_other_of_its_id(stage):
    nightly = Nightly(stage)
    nightly.succeed_from_try(2)
    assert nightly.run("one").wait() == "failed"
    Run(stage.airflow.api, stage.name, "one").delete()

    assert nightly.run("one").wait() == "failed"

    assert nightly.tries_by_folder() == [["1"], ["1"]]
