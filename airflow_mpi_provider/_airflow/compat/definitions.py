"""Reading a DAG's tasks before any run: their mapping, their references to other tasks, and their params."""

import copy
import inspect
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from airflow.sdk import DAG, BaseOperator, Param, XComArg

from airflow_mpi_provider._airflow.compat import needed_for

__all__ = ["DAG", "Param"]

Task = Any
"""An operator, or the ``MappedOperator`` that ``expand`` makes of one."""

_FEATURE = "checking a DAG"
_NOT_IN_TEMPLATES = {
    "exception",
    "expanded_ti_count",
    "reason",
    "start_date",
    "templates_dict",
    "test_mode",
    "try_number",
}
"""Airflow's `Context` declares these, but a task's templates are rendered without them."""


@dataclass(frozen=True)
class Expansion:
    """What one task instance gets from ``expand`` or ``expand_kwargs``, the task's own or its group's."""

    index: int | None = -1
    """None if an upstream output decides how many instances there are."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """An upstream output stands here for one of its elements."""
    rest: XComArg | None = None
    """The upstream output that holds all arguments, so that not even their names are known."""

    @property
    def needs_upstream(self) -> bool:
        return self.rest is not None or any(map(upstream_ids, self.arguments.values()))


class DeclaredParam(NamedTuple):
    schema: dict[str, Any]
    default: Any
    """None if it has none."""


def operator_class(task: Task) -> type:
    return task.operator_class if task.is_mapped else type(task)


def expansions(task: Task) -> list[Expansion]:
    """One for each of the task's instances. Instances that differ only by an upstream output share one."""
    with needed_for(_FEATURE):
        if task.is_mapped:
            source = task._get_specified_expand_input()
        elif group := task.get_closest_mapped_task_group():
            source = group._expand_input
        else:
            return [Expansion()]
        given = source.value
    if isinstance(given, XComArg):
        return [Expansion(None, rest=given)]
    if isinstance(given, Mapping):
        return list(_combinations(given))
    return [
        Expansion(index, rest=each) if isinstance(each, XComArg) else Expansion(index, each)
        for index, each in enumerate(given)
    ]


def _combinations(given: Mapping[str, Any]) -> Iterator[Expansion]:
    has_indexes = not any(isinstance(each, XComArg) for each in given.values())
    for index, values in enumerate(itertools.product(*map(_elements, given.values()))):
        yield Expansion(index if has_indexes else None, dict(zip(given, values, strict=True)))


def _elements(values: Any) -> list[Any]:
    if isinstance(values, XComArg):
        return [values]
    return list(values.items() if isinstance(values, Mapping) else values)


def instance(task: Task, expansion: Expansion) -> BaseOperator:
    """The operator that this instance would run. Setting its fields changes nothing in the DAG.

    :raises Exception: whatever the operator's constructor raises.
    """
    if not task.is_mapped:
        return cast(BaseOperator, task.prepare_for_execution())
    mapped = copy.copy(task)
    # Airflow writes an expansion's params into the task's own `Param` objects.
    mapped.params = copy.deepcopy(task.params)
    function = getattr(task, "python_callable", None)
    if function:
        bound = inspect.signature(function).bind_partial(*task.partial_kwargs["op_args"]).arguments
        given = {*bound, *task.partial_kwargs["op_kwargs"], *context_keys()}
        arguments = {"op_kwargs": _with_required(expansion, function, given)}
    else:
        given = {"self", "task_id", *task.partial_kwargs}
        arguments = _with_required(expansion, task.operator_class.__init__, given)
        # BaseOperator checks its own arguments at once, and would refuse an upstream output.
        for name in inspect.signature(BaseOperator).parameters.keys() | {"params"}:
            if isinstance(arguments.get(name), XComArg):
                del arguments[name]
    with needed_for(_FEATURE):
        unmap = mapped.unmap
    return cast(BaseOperator, unmap(arguments))


def _with_required(expansion: Expansion, callee: Any, given: set[str]) -> dict[str, Any]:
    """The expansion's arguments. Required ones that only its upstream output can give are that output."""
    arguments = dict(expansion.arguments)
    if expansion.rest is None:
        return arguments
    for name, parameter in inspect.signature(callee).parameters.items():
        takes_keyword = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if takes_keyword and parameter.default is parameter.empty and name not in given:
            arguments[name] = expansion.rest
    return arguments


def upstream_ids(value: Any) -> list[str]:
    """The tasks whose output this value is. Any other value has none."""
    if not isinstance(value, XComArg):
        return []
    return list(dict.fromkeys(operator.task_id for operator, _ in value.iter_references()))


def group_argument_name(value: Any) -> str | None:
    """Which argument of a mapped task group this value is, if it is one."""
    with needed_for(_FEATURE):
        from airflow.sdk.definitions._internal.expandinput import MappedArgument

        return value._key if isinstance(value, MappedArgument) else None


def dag_param_name(value: Any) -> str | None:
    """Which param this value refers to, if it is an argument of a ``@dag`` function or a ``dag.param()``."""
    with needed_for(_FEATURE):
        from airflow.sdk.definitions.param import DagParam

        return value._name if isinstance(value, DagParam) else None


def declared_params(owner: Any) -> dict[str, DeclaredParam]:
    """The params of a DAG or an operator."""
    not_set = type(Param().value)
    declared = {}
    for name, given in owner.params.items():
        param = given if isinstance(given, Param) else Param(given)
        default = None if isinstance(param.value, not_set) else param.value
        declared[name] = DeclaredParam(param.schema, default)
    return declared


def context_keys() -> set[str]:
    """The names that templates can use in this version of Airflow."""
    with needed_for(_FEATURE):
        from airflow.sdk.definitions.context import Context
    return set(Context.__annotations__) - _NOT_IN_TEMPLATES


def macros_module() -> Any:
    with needed_for(_FEATURE):
        from airflow.sdk.execution_time import macros
    return macros
