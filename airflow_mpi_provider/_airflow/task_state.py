"""Asking Airflow what has become of a task, since a kill does not say why it came."""

from typing import Any

from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance


def task_state(ti: Any) -> str | None:
    """The task instance's state now: None if it has none or is gone, "unknown" if Airflow does not answer."""
    mapped = ti.map_index is not None and ti.map_index >= 0
    try:
        states = RuntimeTaskInstance.get_task_states(
            ti.dag_id, ti.map_index if mapped else None, [ti.task_id], run_ids=[ti.run_id]
        )
    except Exception:
        return "unknown"
    state: str | None = states.get(ti.run_id, {}).get(
        f"{ti.task_id}_{ti.map_index}" if mapped else ti.task_id
    )
    return state
