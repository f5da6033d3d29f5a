"""Jinja environments that pass values that only a run knows through filters, tests and calls."""

import functools
from collections.abc import Callable
from typing import Any

import jinja2
from airflow.sdk import BaseOperator
from jinja2.runtime import Context

from airflow_mpi_provider._airflow.tasks.dry_run.run_time_value import Uses, run_time_part

_CHOOSING_FILTERS = ("default", "d")
"""They return one of their arguments as it is, which may be the known one."""


class Environments:
    """The environments of one DAG's tasks. Similar tasks share one, which compiles each template once."""

    def __init__(self) -> None:
        self.uses = Uses()
        self._by_kind: dict[tuple[type, bool | None], jinja2.Environment] = {}

    def of(self, operator: BaseOperator) -> jinja2.Environment:
        kind = (type(operator), getattr(operator, "render_template_as_native_obj", None))
        if kind not in self._by_kind:
            # Airflow makes a new environment at each call, so these changes reach no run.
            environment = operator.get_template_env()
            _allow_run_time_values(environment, self.uses)
            environment.from_string = functools.cache(environment.from_string)  # type: ignore[assignment]
            self._by_kind[kind] = environment
        return self._by_kind[kind]


def _allow_run_time_values(environment: jinja2.Environment, uses: Uses) -> None:
    """From now on, no function is called with such a value. Its result is such a value instead."""

    def guarded(function: Any) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            found = run_time_part((args, kwargs), uses)
            return function(*args, **kwargs) if found is None else found

        return call

    class GuardedContext(Context):
        def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            receiver = getattr(function, "__self__", None)
            text = receiver if isinstance(receiver, str) else ""
            # Jinja passes a loop's and a block's variables in keywords of its own.
            given = [value for name, value in kwargs.items() if name not in ("_loop_vars", "_block_vars")]
            found = run_time_part((text, args, given), uses)
            return super().call(function, *args, **kwargs) if found is None else found

    plain_getitem = environment.getitem

    def getitem(obj: Any, argument: Any) -> Any:
        found = run_time_part(argument, uses)
        return plain_getitem(obj, argument) if found is None else found

    for name, function in environment.filters.items():
        if name not in _CHOOSING_FILTERS:
            environment.filters[name] = guarded(function)
    for name, test in environment.tests.items():
        environment.tests[name] = guarded(test)
    environment.context_class = GuardedContext
    environment.getitem = getitem  # type: ignore[method-assign]
