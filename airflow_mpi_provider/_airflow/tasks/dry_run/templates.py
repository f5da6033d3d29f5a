"""Renders an operator's templates as far as that can be done before a run."""

import copy
from collections.abc import Iterable
from typing import Any, cast

import jinja2
from airflow.sdk import BaseOperator, Context

from airflow_mpi_provider._airflow.compat import definitions
from airflow_mpi_provider._airflow.compat.definitions import Expansion
from airflow_mpi_provider._airflow.tasks.dry_run.environment import Environments
from airflow_mpi_provider._airflow.tasks.dry_run.paths import ValuePath, written
from airflow_mpi_provider._airflow.tasks.dry_run.report import Unknown
from airflow_mpi_provider._airflow.tasks.dry_run.run_time_value import PLACEHOLDER, RunTimeValue
from airflow_mpi_provider.job.spec.client_models import is_model, plain


def output_of(task_ids: Iterable[str]) -> str:
    return f"the output of {' and '.join(task_ids)}"


class Templates:
    """Renders each text by itself, so that a mistake in one hides none in another.

    `PLACEHOLDER` takes the place of what only a run knows, and of a template that has a mistake.
    """

    def __init__(
        self,
        operator: BaseOperator,
        expansion: Expansion,
        context: dict[str, Any],
        environments: Environments,
    ) -> None:
        self.mistakes: list[str] = []
        self.unknown: list[Unknown] = []
        self._operator = operator
        self._expansion = expansion
        self._context = context
        self._uses = environments.uses
        self._environment = environments.of(operator)

    def field(self, name: str) -> Any:
        value = getattr(self._operator, name)
        if callable(value):
            # It may ask Airflow for anything, so it is not called.
            return self._not_known((name,), "what its function returns")
        return self._rendered(value, (name,))

    def _rendered(self, value: Any, path: ValuePath, *, is_template: bool = True) -> Any:
        if value is None or isinstance(value, int | float):
            return value
        if is_model(value):
            value = plain(value)
        if isinstance(value, dict):
            rendered = {}
            for key, item in value.items():
                place = (*path, str(key))
                name = key if isinstance(key, tuple) else self._rendered(key, place, is_template=is_template)
                rendered[name] = self._rendered(item, place, is_template=is_template)
            return rendered
        if isinstance(value, list | tuple):
            return [self._rendered(item, (*path, i), is_template=is_template) for i, item in enumerate(value)]
        if task_ids := definitions.upstream_ids(value):
            return self._not_known(path, output_of(task_ids))
        if name := definitions.group_argument_name(value):
            return self._group_argument(name, path)
        if name := definitions.dag_param_name(value):
            return self._dag_param(name, path)
        return self._template(value, path) if is_template else value

    def _group_argument(self, name: str, path: ValuePath) -> Any:
        if name in self._expansion.arguments:
            return self._rendered(self._expansion.arguments[name], path, is_template=False)
        if self._expansion.rest is not None:
            return self._rendered(self._expansion.rest, path)
        return self._mistake(path, f"the task group is expanded without {name}")

    def _dag_param(self, name: str, path: ValuePath) -> Any:
        self._uses.clear()
        value = self._context["params"].get(name, RunTimeValue(f"params.{name}", self._uses))
        return self._noted(_with_placeholders(value), path)

    def _template(self, template: Any, path: ValuePath) -> Any:
        if hasattr(template, "template_fields"):
            # Airflow renders such an object in place.
            template = copy.deepcopy(template)
        self._uses.clear()
        context = cast(Context, self._context)
        try:
            value = _with_placeholders(self._operator.render_template(template, context, self._environment))
        except jinja2.TemplateSyntaxError as error:
            return self._mistake(path, f"its template is not valid, in line {error.lineno}: {error.message}")
        except jinja2.UndefinedError as error:
            return self._mistake(path, f"its template cannot be rendered: {error}")
        except Exception as error:
            if not self._uses.has_guessed:
                return self._mistake(path, f"its template raises {type(error).__name__}: {error}")
            value = PLACEHOLDER
        return self._noted(value, path)

    def _noted(self, value: Any, path: ValuePath) -> Any:
        """The value that a template gave, after noting which values of a run it has used."""
        if not self._uses.sources:
            return value
        placeholder = self._not_known(path, ", ".join(dict.fromkeys(self._uses.sources)))
        is_reliable = not self._uses.has_guessed and PLACEHOLDER in str(value)
        return value if is_reliable else placeholder

    def _not_known(self, path: ValuePath, source: str) -> str:
        self.unknown.append(Unknown(written(path), source))
        return PLACEHOLDER

    def _mistake(self, path: ValuePath, text: str) -> str:
        self.mistakes.append(f"{written(path)}: {text}")
        return PLACEHOLDER


def _with_placeholders(value: Any) -> Any:
    """Native rendering returns objects as they are. A strict undefined one raises its error here."""
    if isinstance(value, RunTimeValue | jinja2.Undefined):
        return str(value)
    if isinstance(value, dict):
        return {_with_placeholders(key): _with_placeholders(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_placeholders(item) for item in value]
    return value
