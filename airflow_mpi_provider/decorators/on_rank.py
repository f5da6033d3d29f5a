"""Runs the function of a ``@task.mpi`` task on one rank.

This file is copied into the job and run by the image's Python, so it keeps to the standard library of
Python 3.7. Airflow imports it too, so that both ends agree on what can travel.
"""

from __future__ import annotations

import json
import linecache
import math
import os
import sys
import traceback
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

MAX_RESULT_BYTES = 32000
"""Leaves room for the envelope in a ``::result::`` line of 32 KiB."""
MAX_DEPTH = 30
ENVELOPE = "returned"
"""The key around the result, which tells a function that returned None from a result that never arrived."""

_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")


class NotJSONError(ValueError):
    pass


def plain(value: Any, path: str, depth: int = 0) -> Any:
    """The value in JSON's types. What would not arrive as it was sent is refused, by its path."""
    if depth > MAX_DEPTH:
        raise NotJSONError(f"{path[:100]} is nested more than {MAX_DEPTH} deep")
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's arrays and scalars
        value = value.tolist()
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise NotJSONError(f"{path} has a key of type {type(key).__name__}; JSON's keys are strings")
        return {key: plain(item, f"{path}[{key!r}]", depth + 1) for key, item in value.items()}
    # The output of a mapped task is a sequence, but no list.
    if isinstance(value, Sequence) and not isinstance(value, (str, bytes, bytearray)):
        return [plain(item, f"{path}[{index}]", depth + 1) for index, item in enumerate(value)]
    if isinstance(value, float) and not math.isfinite(value):
        raise NotJSONError(f"{path} is {value}, which JSON cannot express; use None or a string")
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise NotJSONError(f"{path} takes more than 64 bits, which Airflow cannot store; use a string")
    if value is None or isinstance(value, (str, int, float)):
        return value
    raise NotJSONError(
        f"{path} is of type {type(value).__name__}, which JSON cannot express; "
        "use numbers, strings, booleans, None, lists and dicts"
    )


def _result_line(value: Any) -> str:
    # Two colons can only stand inside a string, where they could be taken for the start of another marker.
    text = json.dumps(plain(value, "the return value"), separators=(",", ":")).replace("::", ":\\u003a")
    if len(text) > MAX_RESULT_BYTES:
        raise NotJSONError(
            f"the return value takes {len(text):,} bytes as JSON, and the limit is {MAX_RESULT_BYTES:,}; "
            "write it to a volume or an object store and return its path"
        )
    return f'::result::{{"{ENVELOPE}":{text}}}\n'


def _rank() -> int:
    for name in _RANK_VARIABLES:
        if name in os.environ:
            return int(os.environ[name])
    raise RuntimeError(f"this process was not started by mpirun: none of {', '.join(_RANK_VARIABLES)} is set")


def _define(name: str, source: str) -> Any:
    filename = f"@task.mpi {name}"
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    module = sys.modules["airflow_mpi_task"] = types.ModuleType("airflow_mpi_task")
    # This inherits our `__future__` import, so annotations may name what only the DAG file has.
    exec(compile(source, filename, "exec"), vars(module))
    return getattr(module, name)


def _abort(last_words: str, code: object) -> NoReturn:
    """Exit without running exit handlers: MPI_Finalize would wait for the ranks that wait for this one."""
    try:
        sys.stdout.flush()
        os.write(2, last_words.encode(errors="replace"))
    finally:
        os._exit(code if isinstance(code, int) and 0 < code < 256 else 1)


def main() -> None:
    call = json.loads(Path(__file__).with_name("call.json").read_text())
    sys.path[:1] = [str(Path("code").resolve()), str(Path.cwd())]
    try:
        rank = _rank()
        value = _define(call["name"], call["source"])(*call["args"], **call["kwargs"])
        if rank == 0:
            sys.stdout.flush()
            # The function may have replaced sys.stdout, as progress bars and experiment trackers do.
            with open(1, "w", closefd=False) as output:
                output.write(_result_line(value))
    except BaseException as error:
        code = error.code if isinstance(error, SystemExit) else 1
        if code not in (0, None):
            frames = error.__traceback__ and error.__traceback__.tb_next
            _abort("".join(traceback.format_exception(type(error), error, frames)), code)


if __name__ == "__main__":
    main()
