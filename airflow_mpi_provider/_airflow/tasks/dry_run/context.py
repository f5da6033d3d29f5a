"""The names that a task's templates see in a run that has not happened."""

from datetime import datetime, timezone
from typing import Any

import jinja2
import pendulum
from airflow.sdk import BaseOperator

from airflow_mpi_provider._airflow.compat.definitions import DAG, context_keys, macros_module
from airflow_mpi_provider._airflow.tasks.dry_run.params import RunParams
from airflow_mpi_provider._airflow.tasks.dry_run.run_time_value import PLACEHOLDER, RunTimeValue, Uses

_DEFAULT_DATE = datetime(2026, 1, 1, tzinfo=timezone.utc)


def run_date(dag: DAG | None, given: datetime | None) -> pendulum.DateTime:
    """The logical date. It does not depend on the clock, so that a DAG always gives the same manifests."""
    start = dag.start_date if dag else None
    return pendulum.instance(given or start or _DEFAULT_DATE).in_timezone("UTC")


def run_id(date: datetime) -> str:
    return f"manual__{date.isoformat()}"


def template_params(params: RunParams, uses: Uses, *, may_have_more: bool) -> dict[str, Any]:
    """:param may_have_more: an upstream output can add params to the task."""
    values = _OpenParams(uses) if may_have_more else {}
    values.update(params.values)
    for name in (*params.missing, *params.refused):
        values[name] = RunTimeValue(f"params.{name}", uses)
    return values


def template_context(
    task: BaseOperator, map_index: int | None, date: pendulum.DateTime, params: dict[str, Any], uses: Uses
) -> dict[str, Any]:
    """:param map_index: None if only a run knows it."""
    of_run = {
        "run_id": run_id(date),
        "logical_date": date,
        "data_interval_start": date,
        "data_interval_end": date,
    }
    of_instance = {"dag_id": task.dag_id, "task_id": task.task_id, "run_id": run_id(date), "task": task}
    if map_index is not None:
        of_instance["map_index"] = map_index
    instance = RunTimeValue("ti", uses, of_instance)
    known = {
        **of_run,
        "ds": date.strftime("%Y-%m-%d"),
        "ds_nodash": date.strftime("%Y%m%d"),
        "ts": date.isoformat(),
        "ts_nodash": date.strftime("%Y%m%dT%H%M%S"),
        "ts_nodash_with_tz": date.isoformat().replace("-", "").replace(":", ""),
        "dag": task.get_dag(),
        "dag_run": RunTimeValue("dag_run", uses, {**of_run, "dag_id": task.dag_id, "run_after": date}),
        "task": task,
        "ti": instance,
        "task_instance": instance,
        "task_instance_key_str": f"{task.dag_id}__{task.task_id}__{date.strftime('%Y%m%d')}",
        "task_reschedule_count": 0,
        "map_index_template": task.map_index_template,
        "inlets": task.inlets,
        "outlets": task.outlets,
        "params": params,
        "macros": _Macros(uses),
        "var": {form: RunTimeValue(f"var.{form}", uses) for form in ("value", "json")},
    }
    return {name: RunTimeValue(name, uses) for name in context_keys()} | known


def function_context(context: dict[str, Any]) -> dict[str, Any]:
    """The context for a decorated function. What could be sent to the ranks in a run can be sent here."""
    params = {
        name: PLACEHOLDER if isinstance(value, RunTimeValue) else value
        for name, value in context["params"].items()
    }
    texts = {name: PLACEHOLDER for name in ("partition_key",) if name in context}
    return context | texts | {"params": params}


class _OpenParams(dict[str, Any]):
    def __init__(self, uses: Uses) -> None:
        super().__init__()
        self._uses = uses

    def __missing__(self, name: str) -> RunTimeValue:
        return RunTimeValue(f"params.{name}", self._uses)


class _Macros:
    """Airflow's ``macros``. Those of plugins are not loaded, since that would change the whole process."""

    def __init__(self, uses: Uses) -> None:
        self.__uses = uses

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or hasattr(macros_module(), name):
            return getattr(macros_module(), name)
        uses = self.__uses

        class Plugin(jinja2.StrictUndefined):
            """``macros.NAME.function`` may be a plugin's macro. Any other use of the name is a mistake."""

            def __getattr__(self, function: str) -> Any:
                return getattr(RunTimeValue(f"macros.{name}", uses), function)

        return Plugin(hint=f"macros has no {name!r}")
