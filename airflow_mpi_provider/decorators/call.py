"""A function call as the parameters of a job, and the job's result as the call's value."""

import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from airflow_mpi_provider.decorators import on_rank
from airflow_mpi_provider.decorators.source import place_of, standalone_source
from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.job.spec import function_files

MAX_ARGUMENT_BYTES = 512 * 1024
"""This limit leaves room for ``code`` and ``files`` in what one job can carry."""


def call_files(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    other_files: Iterable[str] = (),
) -> dict[str, dict[str, str]]:
    """The ``files`` with which `function_files.COMMAND` makes this call.

    :param other_files: the paths of the task's own ``files``, whose lines a traceback must not quote.
    :raises InvalidJobError: if the function or an argument cannot be sent to the ranks.
    """
    source = standalone_source(function)
    name = function.__name__
    code = function.__code__
    names = dict(enumerate(code.co_varnames[: code.co_argcount]))
    try:
        arguments = {
            "args": [on_rank.plain(arg, names.get(i, f"number {i + 1}")) for i, arg in enumerate(args)],
            "kwargs": {key: on_rank.plain(value, key) for key, value in kwargs.items()},
        }
    except on_rank.NotJSONError as error:
        raise InvalidJobError(f"{name} cannot be called on the ranks: its argument {error}.") from None
    size = len(_json(arguments))
    if size > MAX_ARGUMENT_BYTES:
        raise InvalidJobError(
            f"The arguments of {name} take {size:,} bytes as JSON, and the limit is {MAX_ARGUMENT_BYTES:,}. "
            "Write the data to a volume or an object store, and pass its path."
        )
    file, lines_before = place_of(function)
    place = {"file": file, "lines_before": lines_before, "other_files": list(other_files)}
    return {
        function_files.PROGRAM: {"text": Path(on_rank.__file__).read_text(encoding="utf-8")},
        function_files.CALL: {"text": _json({"name": name, "source": source, **arguments})},
        function_files.PLACE: {"text": _json(place)},
    }


def from_context(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], context: Mapping[str, Any]
) -> dict[str, Any]:
    """The context's values for parameters that name them, such as ``ds``. ``**kwargs`` gets none."""
    signature = inspect.signature(function)
    given = signature.bind_partial(*args, **kwargs).arguments
    values = {}
    for name, parameter in signature.parameters.items():
        takes_keyword = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if takes_keyword and name not in given and name in context:
            values[name] = context[name]
    return values


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
