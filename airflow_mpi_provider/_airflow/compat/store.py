"""The two places for a value that outlasts a task instance's tries: the task state store and a Variable.

Airflow has the state store from 3.3. Only the task instance itself can read it, and from 3.4 a clear
usually empties it. Any task can read a Variable, but that stays until it is deleted.
"""

from airflow.sdk import Context, Variable

from airflow_mpi_provider._airflow.compat import VERSION
from airflow_mpi_provider._airflow.compat.task_state import FINISHED, task_key, task_state
from airflow_mpi_provider.exceptions import TrainingJobError
from airflow_mpi_provider.job.stored.tracking import TaskKey

KEY = "airflow-mpi"
HAS_STATE_STORE = VERSION >= (3, 3)
CLEAR_NEEDS_VARIABLE = VERSION != (3, 3)
"""Whether the try after a clear has only the Variable to learn of the earlier job from."""


def read_state(context: Context, key: str = KEY) -> str | None:
    if not HAS_STATE_STORE:
        return None
    value = context["task_state_store"].get(key)
    return str(value) if value else None


def write_state(context: Context, value: str, key: str = KEY) -> None:
    from airflow.sdk import NEVER_EXPIRE  # type: ignore[attr-defined]

    context["task_state_store"].set(key, value, retention=NEVER_EXPIRE)


def read_through_clears(context: Context, key: str) -> str | None:
    """What `write_through_clears` has stored, also under an earlier version of Airflow."""
    return read_state(context, key) or read_variable(task_key(context["ti"]), key)


def write_through_clears(context: Context, key: str, value: str) -> None:
    if HAS_STATE_STORE:
        write_state(context, value, key)
    if CLEAR_NEEDS_VARIABLE:
        write_variable(task_key(context["ti"]), value, key)


def read_variable(task: TaskKey, key: str = KEY) -> str | None:
    value: str | None = Variable.get(_name(task, key), None)
    return value


def write_variable(task: TaskKey, value: str, key: str = KEY) -> None:
    description = f"The training job of {task.dag_id}.{task.task_id} in {task.run_id}"
    if task.loop_pass:
        description += f", pass {task.loop_pass.iteration}"
    Variable.set(_name(task, key), value, description)
    if read_variable(task, key) != value:  # Airflow only logs a failure to set it.
        raise TrainingJobError(
            f"Airflow did not store the Variable {_name(task, key)}, which names the task's job."
        )


def delete_variable(task: TaskKey) -> None:
    if read_variable(task):
        Variable.delete(_name(task))


def delete_variable_if_finished(task: TaskKey) -> None:
    """Delete the Variable unless a later try may need it. Other processes than the task's own use this."""
    if task_state(task) in FINISHED:
        delete_variable(task)


def _name(task: TaskKey, key: str = KEY) -> str:
    return f"{key}-{task.instance}"
