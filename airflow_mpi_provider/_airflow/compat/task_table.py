"""How Airflow's database ties XComs to task instances.

From Airflow 3.4 each try has a row of its own, which owns that try's XComs. The row's ``map_index`` is then
its place in a region, and for a task in a loop that is the number of the pass.
"""

from typing import TYPE_CHECKING, Any
from uuid import UUID

from sqlalchemy import and_, case, func, or_, select
from sqlalchemy.orm import aliased
from sqlalchemy.sql import Select
from sqlalchemy.sql.expression import ColumnElement

from airflow_mpi_provider._airflow.compat import VERSION, needed_for
from airflow_mpi_provider.job.stored.tracking import LoopPass, Region, TaskKey

if TYPE_CHECKING:
    TaskInstance: Any
    XComModel: Any
else:
    with needed_for("the job pages"):
        from airflow.models.taskinstance import TaskInstance
        from airflow.models.xcom import XComModel

__all__ = ["TASKS", "TaskInstance", "XComModel"]


class TaskTable:
    """The tables before Airflow 3.4."""

    def __init__(self) -> None:
        self.map_index: Any = TaskInstance.map_index

    def instances(self, *columns: Any) -> "Select[Any]":
        """Selects these columns for each task instance, and those that `key` reads."""
        own = (TaskInstance.dag_id, TaskInstance.task_id, TaskInstance.run_id)
        return select(*own, self.map_index.label("map_index"), *columns).select_from(TaskInstance)

    def xcoms(self, key: str, *columns: Any) -> "Select[Any]":
        """Like `instances`, for those that have this XCom. It is selected as ``value``."""
        same_task = _same(XComModel, "dag_id", "task_id", "run_id", "map_index")
        return self.instances(XComModel.value, *columns).join(
            XComModel, and_(same_task, XComModel.key == key)
        )

    def replaced_try(self) -> tuple[Any, Any]:
        """Columns for `xcoms`: the number and the end of the try that wrote the XCom.

        They are NULL unless a retry or a clear has replaced that try. The XCom stays until the next one runs.
        """
        with needed_for("the job pages"):
            from airflow.models.taskinstancehistory import TaskInstanceHistory
        past: Any = TaskInstanceHistory
        # A task instance keeps the start of its last try for as long as it waits for the next.
        is_writer = or_(past.start_date == TaskInstance.start_date, XComModel.timestamp <= past.end_date)
        is_same_task = _same(past, "dag_id", "task_id", "run_id", "map_index")

        def of_first_writer(column: Any) -> Any:
            query = select(func.min(column)).where(is_same_task, is_writer)
            return query.correlate(TaskInstance, XComModel).scalar_subquery()

        return of_first_writer(past.try_number), of_first_writer(past.end_date)

    def earlier_xcoms(self, key: str) -> "Select[Any] | None":
        """Like `xcoms`, for earlier tries, each with its ``try_number`` and its ``end_date``.

        It is None if Airflow keeps none.
        """
        return None

    def key(self, row: Any) -> TaskKey:
        return TaskKey(dag_id=row.dag_id, task_id=row.task_id, run_id=row.run_id, map_index=row.map_index)

    def matching(self, task: TaskKey, region: Region | None) -> "ColumnElement[bool]":
        """Without a region, every pass of a task in a loop matches."""
        return and_(
            TaskInstance.dag_id == task.dag_id,
            TaskInstance.task_id == task.task_id,
            TaskInstance.run_id == task.run_id,
            self.map_index == task.map_index,
        )

    def order_in_run(self) -> tuple[Any, ...]:
        return (TaskInstance.task_id, self.map_index)


class RegionalTaskTable(TaskTable):
    """The tables from Airflow 3.4 on."""

    def __init__(self) -> None:
        with needed_for("the job pages"):
            from airflow.models.dynamic_region import DynamicRegion  # type: ignore[import-not-found]
            from airflow.models.task_coordinates import public_map_index_expression  # type: ignore[import-not-found]
        self.map_index = public_map_index_expression(TaskInstance)
        self._region = aliased(DynamicRegion)
        self._try = aliased(TaskInstance)
        # A task's own region holds its mapped instances, and lies in the region of the loop, if any.
        self._is_mapped = self._region.node_id == TaskInstance.task_id
        self.iteration = case(
            (self._is_mapped, self._region.parent_region_index),
            (self._region.id.is_not(None), TaskInstance.region_index),
        )

    def instances(self, *columns: Any) -> "Select[Any]":
        region = (TaskInstance.region_id, self._region.parent_region_id, self._is_mapped.label("is_mapped"))
        query = super().instances(*region, self.iteration.label("iteration"), *columns)
        query = query.outerjoin(self._region, self._region.id == TaskInstance.region_id)
        return query.where(TaskInstance.working_set.is_(True))

    def xcoms(self, key: str, *columns: Any) -> "Select[Any]":
        return self._xcoms_of_tries(key, *columns).where(self._try.try_number == self._last_begun_try())

    def replaced_try(self) -> tuple[Any, Any]:
        is_replaced = self._try.id != TaskInstance.id
        return case((is_replaced, self._try.try_number)), case((is_replaced, self._try.end_date))

    def earlier_xcoms(self, key: str) -> "Select[Any]":
        query = self._xcoms_of_tries(key, self._try.try_number, self._try.end_date)
        return query.where(self._try.try_number < self._last_begun_try())

    def key(self, row: Any) -> TaskKey:
        if row.iteration is None:
            return super().key(row)
        if row.is_mapped:
            loop_pass = LoopPass(
                iteration=row.iteration, region_id=str(row.parent_region_id), expansion_id=str(row.region_id)
            )
        else:
            loop_pass = LoopPass(iteration=row.iteration, region_id=str(row.region_id))
        return super().key(row).model_copy(update={"loop_pass": loop_pass})

    def matching(self, task: TaskKey, region: Region | None) -> "ColumnElement[bool]":
        any_pass = super().matching(task, region)
        if region is None:
            return any_pass
        return and_(
            any_pass, TaskInstance.region_id == UUID(region.id), TaskInstance.region_index == region.index
        )

    def order_in_run(self) -> tuple[Any, ...]:
        return (TaskInstance.task_id, self.iteration.desc(), self.map_index)

    def _xcoms_of_tries(self, key: str, *columns: Any) -> "Select[Any]":
        same_task = _same(self._try, "dag_id", "task_id", "run_id", "region_id", "region_index")
        query = self.instances(XComModel.value, *columns).join(self._try, same_task)
        query = query.join(XComModel, and_(XComModel.task_instance_id == self._try.id, XComModel.key == key))
        return query.execution_options(include_all_attempts=True)

    def _last_begun_try(self) -> Any:
        """A try gets its row when the one before it fails or is cleared, and no XComs until it runs."""
        number = TaskInstance.try_number
        has_not_begun = and_(TaskInstance.pid.is_(None), number > 1)
        return case((has_not_begun, number - 1), else_=number)


def _same(other: Any, *names: str) -> "ColumnElement[bool]":
    return and_(*(getattr(other, name) == getattr(TaskInstance, name) for name in names))


TASKS = RegionalTaskTable() if VERSION >= (3, 4) else TaskTable()
