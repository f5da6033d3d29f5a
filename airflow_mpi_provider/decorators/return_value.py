"""From the result that on_rank.py printed to the function's return value. No code of the job's is run."""

import base64
import json
import zlib
from collections.abc import Callable
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from pydantic import JsonValue

from airflow_mpi_provider.agent.output.reports import storable
from airflow_mpi_provider.decorators.on_rank import MAX_VALUE_BYTES, PACKED, PARTS, REFUSED, RETURNED, TYPE


def _hashable(item: Any) -> Any:
    return tuple(map(_hashable, item)) if isinstance(item, list) else item


_TYPES: dict[str, Callable[[Any], object]] = {
    "set": lambda items: set(_hashable(items)),
    "frozenset": lambda items: frozenset(_hashable(items)),
    "date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
    "timedelta": lambda seconds: timedelta(seconds=seconds),
    "Decimal": Decimal,
    "UUID": UUID,
}


def unpack(result: JsonValue) -> tuple[Any, JsonValue]:
    """The value, and the same in JSON's types.

    :raises ValueError: saying why there is none.
    """
    key = ""
    content: JsonValue = None
    if isinstance(result, dict) and len(result) == 1:
        [(key, content)] = result.items()
    if key == RETURNED:
        return content, content
    if key == REFUSED:
        raise ValueError(content)
    if key == PARTS:
        raise ValueError(
            "the launcher's log no longer holds all of it: the pod was deleted or its log rotated, or "
            "the ranks' lines were mixed up for lack of rank tags"
        )
    if key != PACKED:
        raise ValueError(
            "the function must return rather than exit, and no rank may print a ::result:: line of its own. "
            "If the value was refused, a warning in the log says why"
        )
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(str(content)), MAX_VALUE_BYTES + 1)
        value = storable(json.loads(data))
        return _built(value, typed=True), _built(value, typed=False)
    except (zlib.error, LookupError, TypeError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"it was damaged in the job's output ({error!r:.100})") from None


def _built(value: JsonValue, *, typed: bool) -> Any:
    if isinstance(value, list):
        return [_built(item, typed=typed) for item in value]
    if not isinstance(value, dict):
        return value
    built = {key: _built(item, typed=typed) for key, item in value.items()}
    first_key = next(iter(built), "")
    if not first_key.startswith(TYPE):
        return built
    if not typed:
        return built[first_key]
    construct = _TYPES[first_key.removeprefix(TYPE)]
    return construct(built[first_key])
