"""The ``::result::`` and ``::metric::`` lines that a program prints, gathered in bounded space."""

import json
import math
import re
from typing import Any

from pydantic import JsonValue

from airflow_mpi_provider.state.status import Status
from airflow_mpi_provider.state.tracking import CONTROL

MAX_LINE_BYTES = 32 * 1024
MAX_METRICS = 100
MAX_METRIC_BYTES = 256
"""Of one metric's name and value together."""
MAX_CURVES = 16
MAX_POINTS = 128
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

Point = tuple[float, float]


class ResultsAndMetrics:
    def __init__(self, earlier: Status | None = None) -> None:
        self.result: JsonValue = earlier.result if earlier else None
        self.metrics: dict[str, JsonValue] = dict(earlier.metrics) if earlier else {}
        self.history = {name: list(points) for name, points in earlier.history.items()} if earlier else {}
        self.warnings = list(earlier.warnings) if earlier else []

    def read(self, line: str, at: float) -> str:
        """Take in a line printed at that time, if it is a report. Returns the line as people are to read it.

        :raises ValueError: if it is a malformed one.
        """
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
        self.measure(value, at)
        return f"{line[: marker.start()]}Metrics: " + ", ".join(
            f"{name} = {each}" for name, each in value.items()
        )

    def measure(self, values: dict[str, JsonValue], at: float) -> None:
        """:raises ValueError: if one is past a limit. The others are taken."""
        refused, at = [], round(at, 3)
        for name, value in values.items():
            full = name not in self.metrics and len(self.metrics) >= MAX_METRICS
            if full or len(json.dumps([name, value])) > MAX_METRIC_BYTES:
                refused.append(name[:40])
                continue
            self.metrics[name] = value
            warning = f"The metric {name} was {value}." if value in _NOT_FINITE else None
            if warning and warning not in self.warnings and len(self.warnings) < _MAX_WARNINGS:
                self.warnings.append(warning)
            if isinstance(value, int | float) and (name in self.history or len(self.history) < MAX_CURVES):
                _extend(self.history.setdefault(name, []), (at, float(value)))
        if refused:
            raise ValueError(
                f"{refused[0]!r} is past the limit of {MAX_METRICS} metrics of {MAX_METRIC_BYTES} bytes each"
            )


def _check_size(text: str) -> None:
    if len(text.encode()) > MAX_LINE_BYTES:
        raise ValueError(f"it is longer than {MAX_LINE_BYTES // 1024} KiB")


def _extend(points: list[Point], point: Point) -> None:
    if points and point[0] <= points[-1][0]:
        # The same millisecond, or a log that is being read a second time.
        if point[0] == points[-1][0]:
            points[-1] = point
        return
    points.append(point)
    if len(points) > MAX_POINTS:
        # Thinning by time, not by position, keeps the early part of a curve as detailed as the late part.
        start = points[0][0]
        width = (point[0] - start) / (MAX_POINTS // 2)
        firsts = {(p[0] - start) // width: p for p in reversed(points[:-1])}
        points[:] = [*reversed(firsts.values()), point]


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
