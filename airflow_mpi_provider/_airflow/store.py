"""One value for a task instance, which outlasts its tries.

It is kept in the task state store. Before Airflow 3.3 there is none, and a Variable stands in.
"""

from airflow.sdk import Context, Variable

from airflow_mpi_provider._airflow import VERSION
from airflow_mpi_provider._airflow.task_state import FINISHED, task_key, task_state
from airflow_mpi_provider.exceptions import TrainingJobError
from airflow_mpi_provider.state.tracking import TaskKey

KEY = "airflow-mpi"
USES_VARIABLES = VERSION < (3, 3)


def load(context: Context, *, resuming: bool) -> str | None:
    task = task_key(context["ti"])
    if USES_VARIABLES:
        return _variable(task)
    if value := context["task_state_store"].get(KEY):
        return str(value)
    # The task may have begun before Airflow was upgraded.
    if (resuming or context["ti"].try_number > 1) and (earlier := _variable(task)):
        save(context, earlier)
        Variable.delete(_name(task))
        return earlier
    return None


def save(context: Context, value: str) -> None:
    if not USES_VARIABLES:
        from airflow.sdk import NEVER_EXPIRE  # type: ignore[attr-defined]

        context["task_state_store"].set(KEY, value, retention=NEVER_EXPIRE)
        return
    task = task_key(context["ti"])
    Variable.set(_name(task), value, f"The training job of {task.dag_id}.{task.task_id} in {task.run_id}")
    if _variable(task) != value:  # Airflow only logs a failure to set it.
        raise TrainingJobError(
            f"Airflow did not store the Variable {_name(task)}, which names the task's job."
        )


def delete_variable(task: TaskKey) -> None:
    """Unlike an entry of the state store, a Variable does not go with its DAG run."""
    if _variable(task):
        Variable.delete(_name(task))


def delete_variable_if_finished(task: TaskKey) -> None:
    """For a process other than the task's own, which must not take it from a later try."""
    if task_state(task) in FINISHED:
        delete_variable(task)


def _name(task: TaskKey) -> str:
    return f"{KEY}-{task.label}"


def _variable(task: TaskKey) -> str | None:
    value: str | None = Variable.get(_name(task), None)
    return value
