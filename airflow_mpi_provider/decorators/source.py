"""A function's source, cut out of its file so that it runs where that file does not exist."""

import __future__

import ast
import builtins
import dis
import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from airflow_mpi_provider.exceptions import InvalidJobError, TrainingJobError


def standalone_source(function: Callable[..., Any]) -> str:
    """A module that defines only this function.

    Nothing in it depends on where the function stands in its file. Otherwise an edit elsewhere in the DAG
    file would change the job, and a retry would train again instead of adopting it.

    :raises InvalidJobError: if the function cannot run by itself.
    """
    name = getattr(function, "__name__", repr(function))
    if hasattr(function, "__wrapped__"):
        raise InvalidJobError(
            f"{name} has a decorator beneath the task's, which would not run on the ranks. "
            "Apply it to a function defined inside instead."
        )
    plain = inspect.isfunction(function) and name.isidentifier()
    if not plain or inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise InvalidJobError(
            f"This task needs a plain `def` function that returns its value; {name} is not one."
        )
    try:
        lines, _ = inspect.getsourcelines(function)
    except OSError:
        raise InvalidJobError(f"The source of {name} cannot be found. Define it in a .py file.") from None

    # Removing the indentation would change multi-line strings, so an indented function gets a block instead.
    header = ["if True:\n"] if lines[0][0].isspace() else []
    definition = _first_definition("".join(header + lines))
    if definition is None or definition.name != name:
        # The source is found by line number. Another try loads the file again, so this error allows one.
        raise TrainingJobError(f"{name} is no longer where it was in its file, which changed after loading.")
    decorator_lines = definition.lineno - 1 - len(header)
    source = "".join(header + lines[decorator_lines:])

    outside = sorted(set(function.__code__.co_freevars) - {name})
    if not outside:
        outside = _undefined(source, name, function)
    if outside:
        raise InvalidJobError(
            f"{name} uses {', '.join(outside)} from outside its body, and only the function itself is sent "
            "to the ranks. Import modules inside it, pass values as arguments, and ship helpers with "
            'code={"path": …}.'
        )
    return source


def place_of(function: Callable[..., Any]) -> tuple[str, int]:
    """The function's file, and what to add to a line number in `standalone_source` to get the file's."""
    lines, first_line = inspect.getsourcelines(function)
    last_line_in_file = first_line + len(lines) - 1
    last_line_in_source = standalone_source(function).rstrip("\n").count("\n") + 1
    return inspect.getfile(function), last_line_in_file - last_line_in_source


def _first_definition(source: str) -> ast.FunctionDef | None:
    try:
        return next((node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)), None)
    except SyntaxError:
        return None


def _undefined(source: str, name: str, function: Callable[..., Any]) -> list[str]:
    """The global names that the source reads and nothing on a rank defines. Annotations are not run."""
    module = compile(source, name, "exec", __future__.annotations.compiler_flag, dont_inherit=True)
    defined = {"__name__"}
    read: set[str] = set()
    for code in _nested(module):
        stored_here = {"__annotations__"}
        loaded_here = set()
        for instruction in dis.get_instructions(code):
            if instruction.opname == "STORE_GLOBAL":
                defined.add(instruction.argval)
            elif instruction.opname == "STORE_NAME":
                stored_here.add(instruction.argval)
            elif instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                loaded_here.add(instruction.argval)
        read |= loaded_here - stored_here
    # `from numpy import sum` at the top of the file must not quietly become the built-in.
    built_in = {key for key, value in vars(builtins).items() if function.__globals__.get(key, value) is value}
    return sorted(read - defined - built_in - {name})


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
