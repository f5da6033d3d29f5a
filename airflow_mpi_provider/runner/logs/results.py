"""The ``::result::`` and ``::metric::`` lines that a program prints, gathered in bounded space."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from pydantic import JsonValue

from airflow_mpi_provider.job.stored.status import Progress
from airflow_mpi_provider.job.stored.tracking import CONTROL
from airflow_mpi_provider.runner.logs.curves import Curves

MAX_LINE_BYTES = 32 * 1024
MAX_METRICS = 100
MAX_METRIC_BYTES = 256
"""Of one metric's name and value together."""
_MAX_DEPTH = 32
_MAX_WARNINGS = 5
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")

PART = f"{CONTROL}value "
"""Starts a line with a number and that part of a function's return value."""

# Straight after a name, as in core::result::Result, it is a marker only if a value follows.
# result.awk has the same rule.
_MARKER = re.compile(
    r"""
      (?: (?<![\w>]) | (?= ::\w+:: \s* (?: [-\d"'[] | \{\s*["'}] | (?:true|false|null|NaN|Infinity)\s*$ )) )
      ::(result|metric)::
    """,
    re.VERBOSE | re.ASCII,
)
# Airflow's serializer would read these as instructions to build an object.
_RESERVED_KEYS = frozenset(("__classname__", "__id__", "__type", "__var", "__cache__"))


class ResultsAndMetrics:
    def __init__(self, earlier: Progress | None = None) -> None:
        self.result: JsonValue = earlier.status.result if earlier else None
        self.metrics: dict[str, JsonValue] = dict(earlier.status.metrics) if earlier else {}
        self.curves = Curves(earlier)
        self.warnings = list(earlier.status.warnings) if earlier else []

    def read(self, line: str, at: float | None, matched: Mapping[str, JsonValue] = {}) -> str:
        """Take in what a line reports. Returns the line as people are to read it.

        :param at: when it was printed, or None if the curves already have its values.
        :param matched: what ``metric_patterns`` found in it. The line's own ``::metric::`` outweighs that.
        :raises ValueError: if it is a malformed report, or a metric is past a limit.
        """
        metrics = dict(matched)
        try:
            return self._read_marker(line, metrics)
        finally:
            self._measure(metrics, at)

    def _read_marker(self, line: str, metrics: dict[str, JsonValue]) -> str:
        """Keep a result, or add the line's metrics to ``metrics``."""
        marker = _MARKER.search(line)
        if marker is None:
            return line
        text = line[marker.end() :]
        _check_size(text)
        try:
            value = storable(json.loads(text))
        except (json.JSONDecodeError, RecursionError):
            raise ValueError(f"what follows {marker.group()} is not JSON") from None
        if marker.group(1) == "result":
            # Numbers such as 1e15 grow when they are written again.
            _check_size(json.dumps(value, ensure_ascii=False, separators=(",", ":")))
            self.result = value
            return f"{line[: marker.start()]}Result: {text.strip()}"
        if not isinstance(value, dict):
            raise ValueError('::metric:: takes an object, such as {"loss": 0.1}')
        metrics.update(value)
        return f"{line[: marker.start()]}Metrics: " + ", ".join(
            f"{name} = {each}" for name, each in value.items()
        )

    def _measure(self, values: dict[str, JsonValue], at: float | None) -> None:
        """:raises ValueError: if one is past a limit. The others are taken."""
        refused = []
        for name, value in values.items():
            full = name not in self.metrics and len(self.metrics) >= MAX_METRICS
            if full or len(json.dumps([name, value])) > MAX_METRIC_BYTES:
                refused.append(name[:40])
                continue
            self.metrics[name] = value
            warning = f"The metric {name} was {value}." if value in _NOT_FINITE else None
            if warning and warning not in self.warnings and len(self.warnings) < _MAX_WARNINGS:
                self.warnings.append(warning)
            if at is not None and isinstance(value, int | float):
                self.curves.add(name, at, float(value))
        if refused:
            raise ValueError(
                f"{refused[0]!r} is past the limit of {MAX_METRICS} metrics of {MAX_METRIC_BYTES} bytes each"
            )


def _check_size(text: str) -> None:
    if len(text.encode()) > MAX_LINE_BYTES:
        raise ValueError(f"it is longer than {MAX_LINE_BYTES // 1024} KiB")


def storable(value: Any, depth: int = 0) -> JsonValue:
    """The value in a form that every Airflow database accepts."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"it is nested more than {_MAX_DEPTH} deep")
    if isinstance(value, dict):
        if reserved := _RESERVED_KEYS.intersection(value):
            raise ValueError(f"Airflow reserves the key {min(reserved)}")
        return {_text(key): storable(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [storable(item, depth + 1) for item in value]
    if isinstance(value, str):
        return _text(value)
    if (isinstance(value, float) and not math.isfinite(value)) or (
        isinstance(value, int) and not -(2**63) <= value < 2**64
    ):
        return json.dumps(value)
    result: JsonValue = value
    return result


def _text(value: str) -> str:
    return value.replace("\0", "?").encode(errors="replace").decode()
