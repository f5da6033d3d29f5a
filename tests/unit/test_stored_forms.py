"""What a release has stored opens whole in every later one. The samples are never edited, only added to."""

import json
from importlib import import_module
from pathlib import Path

import pytest

from airflow_mpi_provider._airflow.compat import store, xcom
from airflow_mpi_provider._airflow.compat.page_values import manifest_value
from airflow_mpi_provider._airflow.tasks import checkpoint_folders, identity
from airflow_mpi_provider.exceptions import ClusterError, InvalidJobError
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.job.stored.status import Pause, Progress, Status
from airflow_mpi_provider.kubernetes.backend.positions import noted
from airflow_mpi_provider.kubernetes.renderer import Target, render
from airflow_mpi_provider.runner.follow import Address
from airflow_mpi_provider.runner.parsing.job_file import load_job_file
from airflow_mpi_provider.runner.parsing.parse import parse_job, parse_task
from airflow_mpi_provider.triggers.events import read_event

STORED = Path(__file__).with_name("stored")
V1 = json.loads((STORED / "forms-v1.json").read_text())
RELEASED = json.loads((STORED / "forms-f7b5c75.json").read_text())
"""Version 1 too, with every field that has been added to it."""
CHECKPOINTS = json.loads((STORED / "checkpoints-v1.json").read_text())
CAPACITY = json.loads((STORED / "capacity-v1.json").read_text())


def stored_plan():
    spec = parse_task(None, load_job_file(STORED / "job-v1.yaml"), STORED).spec
    attempt = tracking.Attempt(job_id=V1["record"]["job_id"], number=1, task=V1["record"]["task"])
    return render(spec, attempt, Target("native", "training"))


@pytest.mark.parametrize(
    ("model", "sample"),
    [
        (tracking.Record, V1["record"]),
        (Status, V1["status"]),
        (Progress, V1["progress"] | {"status": V1["status"]}),
        (identity.Identity, V1["identity"] | {"success": V1["status"]}),
        (Address, V1["address"]),
        (tracking.Record, RELEASED["record"]),
        (Status, RELEASED["status"]),
        (Progress, RELEASED["progress"]),
        (identity.Identity, RELEASED["identity"]),
        (checkpoint_folders.Choice, CHECKPOINTS["choice"]),
        (checkpoint_folders.Success, CHECKPOINTS["success"]),
        (Pause, CAPACITY["pause"]),
        (identity.Identity, CAPACITY["identity"]),
        (checkpoint_folders.Choice, CAPACITY["choice"]),
    ],
)
def test_a_sample_opens_whole_also_with_keys_of_a_later_release(model, sample):
    opened = model.model_validate_json(json.dumps(sample | {"added_later": True}))
    dumped = opened.model_dump(mode="json", exclude_unset=True)
    if "agent" in sample and model is Progress:
        # The agent's state is no model, so it is dumped with the fields that have been added since.
        agent = sample["agent"]
        dumped["agent"] = {key: dumped["agent"][key] for key in agent}
        faults = zip(dumped["agent"]["faults"], agent["faults"], strict=True)
        dumped["agent"]["faults"] = [{key: new[key] for key in old} for new, old in faults]
    assert dumped == sample


def test_a_job_file_gives_the_same_name_labels_and_hash_so_that_running_jobs_are_adopted():
    metadata = stored_plan().root["metadata"]
    assert metadata["name"] == V1["status"]["job"]["name"]
    assert metadata["labels"] == V1["labels"]
    assert json.loads(metadata["annotations"]["airflow-mpi/record"])["spec_hash"] == V1["record"]["spec_hash"]


def test_a_job_file_of_a_later_version_is_refused(tmp_path):
    (tmp_path / "job.yaml").write_text("version: 2\nkind: mpi\n")
    with pytest.raises(InvalidJobError, match="this release reads version 1"):
        load_job_file(tmp_path / "job.yaml")


@pytest.mark.parametrize(
    ("name", "job"), [("TrainingJobTrigger", V1["status"]["job"]), ("JobSensorTrigger", V1["address"])]
)
def test_a_serialized_trigger_opens_whole(name, job):
    module, arguments = "airflow_mpi_provider.triggers.training_job", V1["trigger"] | {"job": json.dumps(job)}
    path, again = getattr(import_module(module), name)(**arguments).serialize()
    assert path == f"{module}.{name}"
    assert again.items() >= arguments.items()


def test_a_serialized_trigger_keeps_the_sources_of_its_secrets():
    stored = RELEASED["trigger"]
    module, _, name = stored["classpath"].rpartition(".")
    path, again = getattr(import_module(module), name)(**stored["kwargs"]).serialize()
    assert path == stored["classpath"]
    assert again.items() >= stored["kwargs"].items()


def test_shared_log_positions_open_whole():
    progress = Progress.model_validate(RELEASED["progress"])
    assert noted([RELEASED["positions"]], progress.status.job, progress.reader) == progress.cursors


@pytest.mark.parametrize("forms", [V1, RELEASED], ids=["c4185fe", "f7b5c75"])
def test_events_open_and_give_the_same_return_value(forms):
    summary = read_event({"version": 1, "outcome": json.dumps(forms["status"])}).summary()
    assert {key: summary[key] for key in forms["return_value"]} == forms["return_value"]
    with pytest.raises(ClusterError, match="Cannot reach the cluster"):
        read_event(V1["error_event"])


def test_the_keys_under_which_things_are_stored_stay():
    assert (xcom.STATUS, xcom.MANIFEST, store.KEY) == ("mpi_status", "mpi_manifest", "airflow-mpi")
    manifest = manifest_value("kind: Job", parse_job("mpi", {"image": "a", "command": "b"}, Path()))
    assert (manifest["version"], manifest["yaml"]) == (1, "kind: Job")
    for name in ("progress", "outcome", "incomplete", "wrapped", "role", "expires", "shared", "pause"):
        assert getattr(tracking, name.upper()) == f"airflow-mpi/{name}"
