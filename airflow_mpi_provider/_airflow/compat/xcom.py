"""What a task keeps in XCom: its results, and all that the page shows."""

from typing import Any

import yaml
from airflow.sdk import Context
from airflow.sdk.bases.xcom import BaseXCom

from airflow_mpi_provider._airflow.compat import VERSION
from airflow_mpi_provider._airflow.compat.masking import redact
from airflow_mpi_provider.job.backend_values import JobPlan
from airflow_mpi_provider.job.stored.status import Status
from airflow_mpi_provider.job.stored.tracking import TaskKey
from airflow_mpi_provider.kubernetes.render.wrapper import OUR_SOURCES

STATUS = "mpi_status"
MANIFEST = "mpi_manifest"
TRIES = "mpi_tries"
ERROR = "mpi_error"
CHECKPOINTS = "mpi_checkpoints"
MAX_TRIES = 10
"""How many earlier tries the page shows."""
_MAX_MANIFEST = 48 * 1024


def push(context: Context, key: str, value: Any) -> None:
    # Airflow 3.0 refuses None, which is also what pulling a missing key gives.
    if value is not None or VERSION >= (3, 1):
        context["ti"].xcom_push(key, value)


def push_for_page(task: TaskKey, key: str, value: Any) -> None:
    """Write to the database, where the page reads. A custom XCom backend might store the value elsewhere."""
    # In a task loop, Airflow gives the value to the pass of the task or trigger that sends it.
    BaseXCom.set(key, value, **task.model_dump(exclude={"loop_pass"}))


def shown_status(task: TaskKey) -> Status | None:
    """The status that this try, or its trigger, has last put on the page."""
    value = BaseXCom.get_one(key=STATUS, **task.model_dump(exclude={"loop_pass"}))
    return None if value is None else Status.model_validate(value)


def of_earlier_runs(task: TaskKey, key: str) -> list[Any]:
    """What `push_for_page` has stored for this task, in its run and in all that are not later."""
    values = BaseXCom.get_all(
        key=key, dag_id=task.dag_id, task_id=task.task_id, run_id=task.run_id, include_prior_dates=True
    )
    return list(values or ())


def manifest_text(plan: JobPlan) -> str:
    """The job's objects as YAML, without our scripts, the contents of Secrets or anything that Airflow
    masks."""
    shown = [_masked(_without_our_sources(manifest)) for manifest in plan.shown()]
    text: str = yaml.dump_all(shown, Dumper=yaml.CSafeDumper, sort_keys=False)
    return text if len(text) <= _MAX_MANIFEST else f"{text[:_MAX_MANIFEST]}\n# cut here\n"


def _without_our_sources(manifest: dict[str, Any]) -> dict[str, Any]:
    if "agent.zip" not in manifest.get("binaryData", ()):
        return manifest
    data = {name: text for name, text in manifest["data"].items() if text and name not in OUR_SOURCES}
    shown = manifest | {"data": data}
    del shown["binaryData"]
    return shown


def _masked(value: Any) -> Any:
    if isinstance(value, dict):
        if isinstance(value.get("name"), str) and isinstance(value.get("value"), str):
            # Airflow masks by a key's name, which a variable has in a field of its own.
            return value | {"value": redact(value["value"], value["name"])}
        return {key: _masked(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(item) for item in value]
    return redact(value) if isinstance(value, str) else value
