"""Reads jobs from Airflow's XCom table. Values are parsed as plain JSON and never deserialized."""

import json
from collections.abc import Sequence
from typing import Any

from airflow.utils.state import State
from sqlalchemy import and_, func, or_, select
from sqlalchemy.orm import Session
from sqlalchemy.sql.expression import ColumnElement

from airflow_mpi_provider._airflow import needed_for
from airflow_mpi_provider._airflow.xcom import MANIFEST, STATUS, TRIES
from airflow_mpi_provider.state.status import EarlierTry, Status
from airflow_mpi_provider.state.tracking import TaskKey

with needed_for("the job pages"):
    from airflow.models.taskinstance import TaskInstance
    from airflow.models.xcom import XComModel

    _TASK = (XComModel.dag_id, XComModel.task_id, XComModel.run_id, XComModel.map_index)
    _WATCHED = or_(TaskInstance.state.is_(None), TaskInstance.state.not_in(State.finished))
    _ENTRIES = (
        select(*_TASK, XComModel.value, _WATCHED.label("watched"), TaskInstance.end_date)
        .join(TaskInstance, and_(*(column == getattr(TaskInstance, column.key) for column in _TASK)))
        .where(XComModel.key == STATUS)
    )

Row = tuple[TaskKey, bool, Status | None, float | None]
"""A task, whether it has yet to end, its job's status if this release can read it, and when the task
ended."""


def entry(session: Session, task: TaskKey) -> Row | None:
    row = session.execute(_ENTRIES.where(*_of(task))).first()
    return None if row is None else _entry(row)


def manifest(session: Session, task: TaskKey) -> str | None:
    text = _value(session, task, MANIFEST).get("yaml")
    return None if text is None else str(text)


def parameters(session: Session, task: TaskKey) -> dict[str, str]:
    found = _value(session, task, MANIFEST).get("parameters")
    return {name: str(text) for name, text in found.items()} if isinstance(found, dict) else {}


def earlier_tries(session: Session, task: TaskKey) -> list[EarlierTry]:
    try:
        return [EarlierTry.model_validate(each) for each in _value(session, task, TRIES).get("tries", ())]
    except (ValueError, TypeError):
        return []


def operator_name(session: Session, task: TaskKey) -> str | None:
    own = (getattr(TaskInstance, column.key) == getattr(task, column.key) for column in _TASK)
    return session.scalar(select(TaskInstance.operator).where(*own))


def _value(session: Session, task: TaskKey, key: str) -> dict[str, Any]:
    value = _plain(session.scalar(select(XComModel.value).where(XComModel.key == key, *_of(task))))
    return value if isinstance(value, dict) else {}


def dags_with_jobs(session: Session) -> Sequence[str]:
    return session.scalars(select(XComModel.dag_id).where(XComModel.key == STATUS).distinct()).all()


def entries(
    session: Session, dag_ids: Sequence[str], search: str, active: bool, *, offset: int, limit: int
) -> list[Row]:
    """The jobs of these DAGs, newest run first."""
    query = _ENTRIES.where(XComModel.dag_id.in_(dag_ids))
    for word in search.lower().split():
        query = query.where(or_(*(func.lower(each).contains(word, autoescape=True) for each in _TASK[:3])))
    if active:
        query = query.where(_WATCHED)
    query = query.order_by(XComModel.dag_run_id.desc(), XComModel.task_id, XComModel.map_index)
    return [_entry(row) for row in session.execute(query.offset(offset).limit(limit))]


def _of(task: TaskKey) -> "list[ColumnElement[bool]]":
    return [column == getattr(task, column.key) for column in _TASK]


def _entry(row: Any) -> Row:
    try:
        status = Status.model_validate(_plain(row.value))
    except ValueError:
        status = None
    return (
        TaskKey.model_validate(row, from_attributes=True),
        bool(row.watched),
        status,
        row.end_date and row.end_date.timestamp(),
    )


def _plain(value: object) -> object:
    """Airflow stores an XCom as JSON, or as JSON text within JSON, depending on who set it."""
    try:
        return _plain(json.loads(value)) if isinstance(value, str) else value
    except ValueError:
        return None
