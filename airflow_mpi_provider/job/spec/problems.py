"""What is wrong with a job's parameters, and one error that lists all of it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from pydantic import ValidationError

from airflow_mpi_provider import exceptions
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


class InvalidJobError(exceptions.InvalidJobError):
    """The form of the error that still has each problem."""

    problems: tuple[Problem, ...] = ()


def invalid(found: Iterable[Problem]) -> InvalidJobError:
    problems = tuple(found)
    lines = list(dict.fromkeys(f"  {problem.path:.200}: {problem.text}" for problem in problems))
    heading = "The job is not valid, so nothing was created:"
    error = InvalidJobError("\n".join((heading, *lines[:_MOST_PROBLEMS])))
    error.problems = problems
    return error


def below(path: str, error: exceptions.InvalidJobError) -> list[Problem]:
    """The problems of an error about the parameters that stand at this path."""
    if isinstance(error, InvalidJobError):
        return [Problem(f"{path}.{problem.path}", problem.text) for problem in error.problems]
    return [Problem(path, str(error))]
