"""Reads jobs from Airflow's XCom table. Values are parsed as plain JSON and never deserialized."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

from airflow.utils.state import State
from sqlalchemy import Text, cast, func, or_, select
from sqlalchemy.orm import Session

from airflow_mpi_provider._airflow.compat.task_table import TASKS, TaskInstance, XComModel
from airflow_mpi_provider._airflow.compat.xcom import ERROR, MANIFEST, MAX_TRIES, STATUS, TRIES
from airflow_mpi_provider.job.stored.status import EarlierTry, Status, TaskError
from airflow_mpi_provider.job.stored.tracking import Region, Stored, TaskKey

_Form = TypeVar("_Form", bound=Stored)

_IS_UNFINISHED = or_(TaskInstance.state.is_(None), TaskInstance.state.not_in(State.finished))
_REPLACED_NUMBER, _REPLACED_END = TASKS.replaced_try()
_TRY = (
    _IS_UNFINISHED.label("is_unfinished"),
    TaskInstance.operator,
    TaskInstance.try_number,
    TaskInstance.end_date,
    _REPLACED_NUMBER.label("replaced_number"),
    _REPLACED_END.label("replaced_end"),
)
_JOB_NAME = r'job\\?": ?[{][^}]*name\\?": ?\\?"[a-z0-9.-]*'
"""Matches up to any place in the job's name in a status, which is JSON, or JSON text within JSON."""


class Row(NamedTuple):
    """The last try of a task instance that has left something for the page."""

    task: TaskKey
    operator: str | None
    number: int
    is_under_way: bool
    """The try has not ended."""
    is_next_try_due: bool
    """The try has ended, and the task waits for the next one."""
    ended_at: float | None
    status: Status | None
    """The job's status, if this release can read it."""


class Instance(NamedTuple):
    task: TaskKey
    operator: str | None
    state: str | None


class Submitted(Stored):
    """What the task has stored when it made its job."""

    yaml: str | None = None
    parameters: dict[str, str] = {}
    arguments: dict[str, str] = {}
    """Those of the task's function."""


def instance(session: Session, task: TaskKey, region: Region | None) -> Instance | None:
    """The task instance, with its pass if it is in a loop. Without a region that is the latest pass."""
    query = TASKS.instances(TaskInstance.operator, TaskInstance.state).where(TASKS.matching(task, region))
    row = session.execute(query.order_by(*TASKS.order_in_run()).limit(1)).first()
    return None if row is None else Instance(TASKS.key(row), row.operator, row.state)


def entry(session: Session, task: TaskKey) -> Row | None:
    row = _first(session, TASKS.xcoms(STATUS, *_TRY), task)
    return None if row is None else _row(row, _opened(Status, row))


def error(session: Session, task: TaskKey) -> tuple[Row, TaskError] | None:
    """The error that has ended the task's last try, and that try without its status."""
    row = _first(session, TASKS.xcoms(ERROR, *_TRY), task)
    found = _opened(TaskError, row)
    return None if found is None else (_row(row, None), found)


def submitted(session: Session, task: TaskKey) -> Submitted:
    return _opened(Submitted, _first(session, TASKS.xcoms(MANIFEST), task)) or Submitted()


class _ListedTries(Stored):
    tries: tuple[EarlierTry, ...] = ()


def earlier_tries(session: Session, task: TaskKey) -> list[EarlierTry]:
    """The tries that the task has listed, and those whose XComs Airflow has kept."""
    listed = _opened(_ListedTries, _first(session, TASKS.xcoms(TRIES), task)) or _ListedTries()
    tries = {each.number: each for each in listed.tries}
    statuses = _earlier_rows(session, task, STATUS)
    errors = _earlier_rows(session, task, ERROR)
    for number, row in (statuses | errors).items():
        tries[number] = EarlierTry(
            number=number,
            status=_opened(Status, statuses.get(number)),
            error=_opened(TaskError, errors.get(number)),
            ended_at=_unix_time(row.end_date),
        )
    return [tries[number] for number in sorted(tries)[-MAX_TRIES:]]


def _earlier_rows(session: Session, task: TaskKey, key: str) -> dict[int, Any]:
    query = TASKS.earlier_xcoms(key)
    if query is None:
        return {}
    return {row.try_number: row for row in session.execute(query.where(TASKS.matching(task, task.region)))}


def dags_with_jobs(session: Session) -> Sequence[str]:
    query = select(XComModel.dag_id).where(XComModel.key == STATUS).distinct()
    return session.scalars(query.execution_options(include_all_attempts=True)).all()


def entries(
    session: Session, dag_ids: Sequence[str], search: str, active: bool, *, offset: int, limit: int
) -> list[Row]:
    """The jobs of these DAGs, newest run first."""
    query = TASKS.xcoms(STATUS, *_TRY).where(XComModel.dag_id.in_(dag_ids))
    for word in search.lower().split():
        query = query.where(_has_word(word))
    if active:
        query = query.where(_IS_UNFINISHED)
    query = query.order_by(XComModel.dag_run_id.desc(), *TASKS.order_in_run())
    return [_row(row, _opened(Status, row)) for row in session.execute(query.offset(offset).limit(limit))]


def _has_word(word: str) -> Any:
    ids = (TaskInstance.dag_id, TaskInstance.task_id, TaskInstance.run_id)
    matches = [func.lower(each).contains(word, autoescape=True) for each in ids]
    if re.fullmatch("[a-z0-9.-]+", word):
        matches.append(cast(XComModel.value, Text).regexp_match(_JOB_NAME + word.replace(".", "[.]")))
    return or_(*matches)


def _first(session: Session, query: Any, task: TaskKey) -> Any:
    return session.execute(query.where(TASKS.matching(task, task.region))).first()


def _row(row: Any, status: Status | None) -> Row:
    is_replaced = row.replaced_number is not None
    return Row(
        task=TASKS.key(row),
        operator=row.operator,
        number=row.replaced_number if is_replaced else row.try_number,
        is_under_way=bool(row.is_unfinished) and not is_replaced,
        is_next_try_due=bool(row.is_unfinished) and is_replaced,
        ended_at=_unix_time(row.replaced_end if is_replaced else row.end_date),
        status=status,
    )


def _unix_time(moment: datetime | None) -> float | None:
    return moment.timestamp() if moment else None


def _opened(form: type[_Form], row: Any) -> _Form | None:
    """The row's XCom. It is None without a row, and if this release cannot read the value."""
    try:
        return None if row is None else form.model_validate(_plain(row.value))
    except ValueError:
        return None


def _plain(value: object) -> object:
    """Airflow stores an XCom as JSON, or as JSON text within JSON, depending on who set it."""
    try:
        return _plain(json.loads(value)) if isinstance(value, str) else value
    except ValueError:
        return None
