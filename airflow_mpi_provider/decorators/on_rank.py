"""Runs the function of a ``@task.mpi`` or ``@task.pytorch`` task on one rank.

This file is copied into the job and run by the image's Python, so it keeps to the standard library of
Python 3.7. Airflow imports it too, so that both ends agree on what can be sent.
"""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import datetime
import decimal
import json
import linecache
import math
import os
import re
import sys
import traceback
import types
import uuid
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

MAX_VALUE_BYTES = 2 * 1024 * 1024
"""The limit for the return value, as JSON in UTF-8."""
MAX_RESULT_BYTES = 32000
"""This limit leaves room for the key in a ``::result::`` line of 32 KiB."""
MAX_DEPTH = 30

# The job's result has one of these keys. docs/stored-forms.md describes them.
RETURNED = "returned"
PACKED = "packed"
PARTS = "parts"
REFUSED = "refused"

TYPE = "airflow-mpi:"
"""A value that JSON lacks is sent as an object whose only key is this prefix and the name of its type."""
_PART = "::airflow-mpi::value "
_PART_BYTES = 3000
"""A line of up to 4 kB crosses a pipe whole, so MPICH puts no standard error inside it."""

_FOLDER = Path(__file__).absolute().parent
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
_FRAME = re.compile(r'(?P<margin>[ |]*)File "(?P<path>.*)", line \d+')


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


def _typed(value: Any, path: str, depth: int = 0) -> Any:
    """Like `plain`, for all that an XCom can hold and that Airflow can build without the job's code."""
    if depth > MAX_DEPTH:
        raise NotJSONError(f"{path[:100]} is nested more than {MAX_DEPTH} deep")
    if hasattr(value, "tolist"):
        value = value.tolist()
    elif hasattr(value, "model_dump"):
        value = value.model_dump()
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, Mapping):
        if any(str(key).startswith(TYPE) for key in value):
            raise NotJSONError(f"{path} has a key that starts with {TYPE!r}, which is reserved")
        return {str(key): _typed(item, f"{path}[{key!r}]", depth + 1) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, (bytes, bytearray)):
        return [_typed(item, f"{path}[{index}]", depth + 1) for index, item in enumerate(value)]
    if isinstance(value, (set, frozenset)):
        type_name = "set" if isinstance(value, set) else "frozenset"
        return {TYPE + type_name: _typed(list(value), path, depth + 1)}
    if isinstance(value, datetime.timedelta):
        return {f"{TYPE}timedelta": value.total_seconds()}
    if isinstance(value, datetime.datetime):
        # Airflow cannot store a zone that is only an offset.
        if value.tzinfo:
            value = value.astimezone(datetime.timezone.utc)
        return {f"{TYPE}datetime": value.isoformat()}
    if isinstance(value, decimal.Decimal) and not value.is_finite():
        return float(value)
    for kind in (datetime.date, decimal.Decimal, uuid.UUID):
        if isinstance(value, kind):
            return {TYPE + kind.__name__: str(value)}
    raise NotJSONError(
        f"{path} is of type {type(value).__name__}; use numbers, strings, None, lists, dicts, sets and dates"
    )


def _result(key: str, value: Any) -> str:
    # Two colons can only stand inside a string, where they could be taken for the start of another marker.
    return "::result::" + json.dumps({key: value}, separators=(",", ":")).replace("::", ":\\u003a")


def _lines(value: Any) -> list[str]:
    """The lines of output that carry the return value."""
    with contextlib.suppress(NotJSONError):
        line = _result(RETURNED, plain(value, ""))
        if len(line) <= MAX_RESULT_BYTES + len(_result(RETURNED, "")):
            return [line]
    text = json.dumps(_typed(value, "the return value"), separators=(",", ":"), ensure_ascii=False)
    data = text.encode(errors="replace")
    if len(data) > MAX_VALUE_BYTES:
        raise NotJSONError(
            f"the return value takes {len(data):,} bytes as JSON, and the limit is {MAX_VALUE_BYTES:,}; "
            "write it to a volume or an object store and return its path"
        )
    packed = base64.b64encode(zlib.compress(data)).decode()
    if len(packed) <= _PART_BYTES:
        return [_result(PACKED, packed)]
    parts = [packed[start : start + _PART_BYTES] for start in range(0, len(packed), _PART_BYTES)]
    part_lines = [f"{_PART}{index} {part}" for index, part in enumerate(parts)]
    # The function's last output may lack a newline, so an empty line comes first.
    return ["", *part_lines, _result(PARTS, len(parts))]


def _send(value: Any) -> None:
    try:
        lines = _lines(value)
    except Exception as error:
        # The job must still succeed, or a retry would train again.
        lines = [_result(REFUSED, f"{error!s:.400}")]
    sys.stdout.flush()
    # The function may have replaced sys.stdout, as progress bars and experiment trackers do.
    with open(1, "w", buffering=1, closefd=False) as output:
        for line in lines:
            output.write(f"{line}\n")


def _is_torch() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and not any(name in os.environ for name in _RANK_VARIABLES)


def _rank() -> int:
    names = ("RANK",) if _is_torch() else _RANK_VARIABLES
    for name in names:
        if name in os.environ:
            return int(os.environ[name])
    raise RuntimeError(f"this process was not started by mpirun: none of {', '.join(_RANK_VARIABLES)} is set")


def _define(name: str, source: str, filename: str) -> Any:
    # Libraries that compile a function, as Numba and TorchScript do, ask for its source.
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    module = types.ModuleType("airflow_mpi_task")
    sys.modules[module.__name__] = module
    # This inherits our `__future__` import, so annotations may name what only the DAG file has.
    exec(compile(source, filename, "exec"), vars(module))
    return getattr(module, name)


def _without_secret_lines(trace: str, place: dict[str, Any]) -> str:
    """A traceback in which the frames of the function and of ``files`` have no source text."""
    # On the local back end, a folder stands for the pod's root.
    root = _FOLDER.parent
    secret_paths = {os.path.realpath(root / path.lstrip("/")) for path in place["other_files"]}
    secret_paths.add(os.path.realpath(place["file"]))
    kept = []
    source_margin = None
    for line in trace.split("\n"):
        if source_margin and line.startswith(source_margin):
            continue
        kept.append(line)
        frame = _FRAME.match(line)
        source_margin = None
        if frame and os.path.realpath(frame["path"]) in secret_paths:
            source_margin = frame["margin"] + "  "
    return "\n".join(kept)


def _abort(message: str, code: object) -> NoReturn:
    """Exit without running exit handlers: MPI_Finalize would wait for the ranks that wait for this one."""
    try:
        sys.stdout.flush()
        os.write(2, message.encode(errors="replace"))
    finally:
        os._exit(code if isinstance(code, int) and 0 < code < 256 else 1)


def main() -> None:
    call = json.loads((_FOLDER / "call.json").read_text())
    place = json.loads((_FOLDER / "place.json").read_text())
    sys.path[:1] = [str(Path("code").resolve()), str(Path.cwd())]
    try:
        rank = _rank()
        # The empty lines give the function the line numbers that it has in the DAG file.
        source = "\n" * place["lines_before"] + call["source"]
        function = _define(call["name"], source, place["file"])
        value = function(*call["args"], **call["kwargs"])
        if rank == 0:
            _send(value)
    except BaseException as error:
        code = error.code if isinstance(error, SystemExit) else 1
        if code not in (0, None):
            # The first frame is that of main, which is of no use to the reader.
            frames = error.__traceback__.tb_next if error.__traceback__ else None
            trace = "".join(traceback.format_exception(type(error), error, frames))
            _abort(_without_secret_lines(trace, place), code)


if __name__ == "__main__":
    main()
