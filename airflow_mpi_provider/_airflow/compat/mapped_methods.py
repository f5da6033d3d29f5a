"""Gives the mapped tasks of one operator a method, without changing any class of Airflow's."""

import contextlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from airflow.sdk import BaseOperator


class PartialWithMethod:
    """Takes the place of an operator's ``partial``. The tasks that are expanded from it get the method."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name = name
        self._function = function

    def __get__(self, task: BaseOperator | None, operator_class: type[BaseOperator]) -> Callable[..., Any]:
        airflows = vars(BaseOperator)["partial"].__get__(task, operator_class)

        def make(**arguments: Any) -> Any:
            unexpanded = airflows(**arguments)
            # If a later Airflow does not allow this, the DAG must still load.
            with contextlib.suppress(TypeError):
                unexpanded.__class__ = _adding_method(unexpanded.__class__, self._name, self._function)
            return unexpanded

        return make


@cache
def _adding_method(base: Any, name: str, function: Callable[..., Any]) -> type:
    """A subclass of Airflow's ``OperatorPartial``."""

    def with_method(task: Any) -> Any:
        # The task keeps its class, which Airflow's serialization depends on.
        with contextlib.suppress(AttributeError):
            setattr(task, name, partial(function, task))
        return task

    class OperatorPartial(base):  # type: ignore[misc]
        __slots__ = ()

        def expand(self, **arguments: Any) -> Any:
            return with_method(super().expand(**arguments))

        def expand_kwargs(self, *arguments: Any, **options: Any) -> Any:
            return with_method(super().expand_kwargs(*arguments, **options))

    return OperatorPartial
