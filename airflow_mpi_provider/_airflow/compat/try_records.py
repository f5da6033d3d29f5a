"""Where the record of a try waits for the later tries, which put it on the page.

Before Airflow 3.4 each try begins by deleting the task's XComs. A try that ends by itself leaves its record
in the task state store. A trigger cannot write there, and neither can a worker whose task has been cleared.
So the record of a try that was stopped from outside goes into a Variable, which the runs of a task share.
"""

import hashlib
import json
import threading
from collections.abc import Sequence
from typing import Literal, TypeVar

from airflow.sdk import Context, Variable

from airflow_mpi_provider._airflow.compat import VERSION, store
from airflow_mpi_provider.job.stored.status import EarlierTry, Status
from airflow_mpi_provider.job.stored.tracking import Stored, TaskKey

T = TypeVar("T")

ARE_NEEDED = (3, 1) <= VERSION < (3, 4)
"""Airflow 3.0 has no page, and 3.4 keeps the XComs of every try."""
_MAX_STOPPED = 5
"""How many records a task's Variable holds. Those of tasks that nobody clears would otherwise pile up."""
_MAX_POINTS = 32
_MAX_PODS = 8
_MAX_RANKS = 8
_MAX_STACKS = 4
_MAX_RESULT_LENGTH = 4096
_VARIABLE_LOCK = threading.Lock()
"""A triggerer may stop several runs of one task at once."""


class _StoppedTry(Stored):
    run_id: str
    record: EarlierTry


class _StoppedTries(Stored):
    version: Literal[1] = 1
    tries: tuple[_StoppedTry, ...] = ()


def shortened(status: Status) -> Status:
    """The status with its whole report and all its figures, but with fewer points, pods and ranks."""
    change: dict[str, object] = {
        "history": {name: _thinned(points) for name, points in status.history.items()},
        "pods": status.pods[:_MAX_PODS],
        "overview": status.overview and status.overview.with_ranks(_MAX_RANKS, _MAX_STACKS),
    }
    if len(json.dumps(status.result)) > _MAX_RESULT_LENGTH:
        change["result"] = "Too large to keep for an earlier try."
    return status.model_copy(update=change)


def _thinned(points: Sequence[T]) -> tuple[T, ...]:
    if len(points) <= _MAX_POINTS:
        return tuple(points)
    last = len(points) - 1
    return tuple(points[last * number // (_MAX_POINTS - 1)] for number in range(_MAX_POINTS))


def write_state(context: Context, record: EarlierTry) -> None:
    """Each try has a key of its own, since Airflow warns of values above 64 KiB."""
    store.write_state(context, record.model_dump_json(), _state_key(record.number))


def read_state(context: Context, number: int) -> EarlierTry | None:
    stored = store.read_state(context, _state_key(number))
    return EarlierTry.model_validate_json(stored) if stored else None


def _state_key(number: int) -> str:
    return f"{store.KEY}-try-{number}"


def leave_stopped(task: TaskKey, record: EarlierTry) -> None:
    if not ARE_NEEDED:
        return
    with _VARIABLE_LOCK:
        tries = (*_read_variable(task), _StoppedTry(run_id=task.run_id, record=record))
        _write_variable(task, tries[-_MAX_STOPPED:])


def take_stopped(task: TaskKey) -> list[EarlierTry]:
    """The records that this task instance has in the Variable. They are removed from it."""
    tries = _read_variable(task)
    own = [each.record for each in tries if each.run_id == task.run_id]
    if own:
        _write_variable(task, [each for each in tries if each.run_id != task.run_id])
    return own


def _read_variable(task: TaskKey) -> tuple[_StoppedTry, ...]:
    stored = Variable.get(_variable_name(task), None)
    return _StoppedTries.model_validate_json(stored).tries if stored else ()


def _write_variable(task: TaskKey, tries: Sequence[_StoppedTry]) -> None:
    if not tries:
        Variable.delete(_variable_name(task))
        return
    description = (
        f"The figures of stopped tries of task {task.task_id} in DAG {task.dag_id}, "
        "for the job's page after a clear. It is safe to delete."
    )
    Variable.set(_variable_name(task), _StoppedTries(tries=tuple(tries)).model_dump_json(), description)


def _variable_name(task: TaskKey) -> str:
    digest = hashlib.sha256(f"{task.series}/{task.map_index}".encode()).hexdigest()
    return f"{store.KEY}-stopped-{digest[:32]}"
