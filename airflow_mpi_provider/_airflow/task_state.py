"""Asking Airflow what has become of a task, since a kill does not say why it came."""

from typing import Any, cast

from airflow_mpi_provider._airflow import needed_for
from airflow_mpi_provider.state.tracking import TaskKey

FINISHED = ("success", "failed", "skipped", "upstream_failed", "removed")
_WILL_RETRY: dict[str | None, tuple[bool | None, bool]] = {
    # The task's state: the answer for a killed worker, and for a cancelled trigger. None: it does not say.
    "deferred": (True, True),
    "up_for_retry": (True, True),
    # A worker that was given up for dead may hear of it only when the retry is under way, whereas a deferred
    # task gets here by a clear.
    "scheduled": (True, False),
    "queued": (True, False),
    "running": (None, False),
    "unknown": (None, True),
}


def will_retry(state: str | None, *, in_trigger: bool = False, otherwise: bool = False) -> bool:
    """Whether a later try, or another trigger, will look for the job of a task that was told to stop."""
    answer = _WILL_RETRY.get(state, (False, False))[in_trigger]
    return otherwise if answer is None else answer


def task_key(ti: Any) -> TaskKey:
    """Of a task instance, for which workers and triggerers have different classes in each version."""
    index = -1 if ti.map_index is None else ti.map_index
    return TaskKey(dag_id=ti.dag_id, task_id=ti.task_id, run_id=ti.run_id, map_index=index)


def task_state(task: TaskKey) -> str | None:
    """The task instance's state now: "removed" if it is gone, "unknown" if Airflow does not answer."""
    with needed_for("telling why a task was stopped"):
        from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

        get_task_states = RuntimeTaskInstance.get_task_states
    index = task.map_index if task.map_index >= 0 else None
    try:
        states = get_task_states(task.dag_id, index, [task.task_id], run_ids=[task.run_id])
    except Exception:
        return "unknown"
    name = task.task_id if index is None else f"{task.task_id}_{index}"
    return cast(str | None, states.get(task.run_id, {}).get(name, "removed"))
