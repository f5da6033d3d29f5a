"""Reads jobs from Airflow's XCom table. Values are parsed as plain JSON and never deserialized."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from airflow.utils.state import State
from sqlalchemy import func, or_, select
from sqlalchemy.orm import Session

from airflow_mpi_provider._airflow.compat.task_table import TASKS, TaskInstance, XComModel
from airflow_mpi_provider._airflow.compat.xcom import MANIFEST, MAX_TRIES, STATUS, TRIES
from airflow_mpi_provider.job.stored.status import EarlierTry, Status
from airflow_mpi_provider.job.stored.tracking import Region, TaskKey

_WATCHED = or_(TaskInstance.state.is_(None), TaskInstance.state.not_in(State.finished))
_ENTRIES = TASKS.xcoms(STATUS, _WATCHED.label("watched"), TaskInstance.end_date)


class Row(NamedTuple):
    """A task instance that has a job."""

    task: TaskKey
    watched: bool
    """Whether the task has yet to end."""
    status: Status | None
    """The job's status, if this release can read it."""
    task_ended_at: float | None


def instance(session: Session, task: TaskKey, region: Region | None) -> TaskKey | None:
    """The task's key with its pass, if it is in a loop. Without a region that is the latest pass."""
    query = TASKS.instances().where(TASKS.matching(task, region)).order_by(*TASKS.order_in_run())
    row = session.execute(query.limit(1)).first()
    return None if row is None else TASKS.key(row)


def entry(session: Session, task: TaskKey) -> Row | None:
    row = _first(session, _ENTRIES, task)
    return None if row is None else _entry(row)


def manifest(session: Session, task: TaskKey) -> str | None:
    text = _value(session, task, MANIFEST).get("yaml")
    return None if text is None else str(text)


def parameters(session: Session, task: TaskKey) -> dict[str, str]:
    found = _value(session, task, MANIFEST).get("parameters")
    return {name: str(text) for name, text in found.items()} if isinstance(found, dict) else {}


def earlier_tries(session: Session, task: TaskKey) -> list[EarlierTry]:
    """The tries that the task has listed, and those from before a clear if Airflow keeps their XComs."""
    tries = {each.number: each for each in (*_kept_tries(session, task), *_listed_tries(session, task))}
    return [tries[number] for number in sorted(tries)[-MAX_TRIES:]]


def _listed_tries(session: Session, task: TaskKey) -> list[EarlierTry]:
    try:
        return [EarlierTry.model_validate(each) for each in _value(session, task, TRIES).get("tries", ())]
    except (ValueError, TypeError):
        return []


def _kept_tries(session: Session, task: TaskKey) -> list[EarlierTry]:
    query = TASKS.earlier_xcoms(STATUS)
    if query is None:
        return []
    tries = []
    for row in session.execute(query.where(TASKS.matching(task, task.region))):
        status = _status(row)
        job_ended = status is not None and status.state.terminal
        tries.append(EarlierTry(number=row.try_number, status=status if job_ended else None))
    return tries


def operator_name(session: Session, task: TaskKey) -> str | None:
    row = _first(session, TASKS.instances(TaskInstance.operator), task)
    return None if row is None else row.operator


def _value(session: Session, task: TaskKey, key: str) -> dict[str, Any]:
    row = _first(session, TASKS.xcoms(key), task)
    value = None if row is None else _plain(row.value)
    return value if isinstance(value, dict) else {}


def dags_with_jobs(session: Session) -> Sequence[str]:
    query = select(XComModel.dag_id).where(XComModel.key == STATUS).distinct()
    return session.scalars(query.execution_options(include_all_attempts=True)).all()


def entries(
    session: Session, dag_ids: Sequence[str], search: str, active: bool, *, offset: int, limit: int
) -> list[Row]:
    """The jobs of these DAGs, newest run first."""
    query = _ENTRIES.where(XComModel.dag_id.in_(dag_ids))
    searched = (TaskInstance.dag_id, TaskInstance.task_id, TaskInstance.run_id)
    for word in search.lower().split():
        query = query.where(or_(*(func.lower(each).contains(word, autoescape=True) for each in searched)))
    if active:
        query = query.where(_WATCHED)
    query = query.order_by(XComModel.dag_run_id.desc(), *TASKS.order_in_run())
    return [_entry(row) for row in session.execute(query.offset(offset).limit(limit))]


def _first(session: Session, query: Any, task: TaskKey) -> Any:
    return session.execute(query.where(TASKS.matching(task, task.region))).first()


def _entry(row: Any) -> Row:
    ended_at = row.end_date.timestamp() if row.end_date else None
    return Row(TASKS.key(row), bool(row.watched), _status(row), ended_at)


def _status(row: Any) -> Status | None:
    try:
        return Status.model_validate(_plain(row.value))
    except ValueError:
        return None


def _plain(value: object) -> object:
    """Airflow stores an XCom as JSON, or as JSON text within JSON, depending on who set it."""
    try:
        return _plain(json.loads(value)) if isinstance(value, str) else value
    except ValueError:
        return None
