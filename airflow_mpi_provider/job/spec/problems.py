"""What is wrong with a job's parameters, and one error that lists all of it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from pydantic import ValidationError

from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.job.spec.values import parse_literal

_MOST_PROBLEMS = 50


class Problem(NamedTuple):
    path: str
    text: str
    depends_on: tuple[str, ...] = ()
    """If one of these parameters is invalid itself, this problem may be a consequence, and is not shown."""


def located(error: ValidationError, data: Any) -> list[Problem]:
    return [Problem(_path(each["loc"], data), each["msg"]) for each in error.errors()]


def _path(location: tuple[str | int, ...], params: Any) -> str:
    """The path as the user wrote it, without the steps that a short form leaves out."""
    path = ""
    for step in location:
        params = parse_literal(params)
        if isinstance(params, list) and isinstance(step, int):
            path += f"[{step}]"
            params = params[step]
        elif isinstance(params, dict) and step in params:
            path += f".{step}"
            params = params[step]
        elif isinstance(params, dict | list) and step not in ("[key]", "requests", "limits"):
            path += f".{step}"
            params = None
    return path.removeprefix(".")


def invalid(found: Iterable[Problem]) -> InvalidJobError:
    lines = list(dict.fromkeys(f"  {problem.path:.200}: {problem.text}" for problem in found))
    heading = "The job is not valid, so nothing was created:"
    return InvalidJobError("\n".join((heading, *lines[:_MOST_PROBLEMS])))
