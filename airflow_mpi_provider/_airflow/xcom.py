"""What a task keeps in XCom: its results, and all that the page shows."""

from typing import Any

import yaml
from airflow.sdk import Context
from airflow.sdk.bases.xcom import BaseXCom

from airflow_mpi_provider._airflow import VERSION
from airflow_mpi_provider._airflow.masking import redact
from airflow_mpi_provider.backends.base import JobPlan
from airflow_mpi_provider.state.tracking import TaskKey

STATUS = "mpi_status"
MANIFEST = "mpi_manifest"
_MAX_MANIFEST = 48 * 1024


def push(context: Context, key: str, value: Any) -> None:
    # Airflow 3.0 refuses None, which is also what pulling a missing key gives.
    if value is not None or VERSION >= (3, 1):
        context["ti"].xcom_push(key, value)


def push_for_page(task: TaskKey, key: str, value: Any) -> None:
    """Into the database, where the page reads it. A custom XCom backend may make an object of every value."""
    BaseXCom.set(key, value, **task.model_dump())


def manifest_value(plan: JobPlan) -> dict[str, Any]:
    """The job's objects as YAML, without the contents of Secrets or anything that Airflow masks."""
    text = yaml.dump_all(
        [_masked(manifest) for manifest in plan.shown()], Dumper=yaml.CSafeDumper, sort_keys=False
    )
    return {
        "version": 1,
        "yaml": text if len(text) <= _MAX_MANIFEST else f"{text[:_MAX_MANIFEST]}\n# cut here\n",
    }


def _masked(value: Any) -> Any:
    if isinstance(value, dict):
        if isinstance(value.get("name"), str) and isinstance(value.get("value"), str):
            # Airflow masks by a key's name, which a variable has in a field of its own.
            return value | {"value": redact(value["value"], value["name"])}
        return {key: _masked(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(item) for item in value]
    return redact(value) if isinstance(value, str) else value
