"""The ``::result::`` and ``::metric::`` lines that a program prints, gathered in bounded space."""

from __future__ import annotations

import json
import math
import re
from typing import Any, Mapping, NamedTuple

from .lines import CONTROL

MAX_LINE_BYTES = 32 * 1024
MAX_METRICS = 100
MAX_METRIC_BYTES = 256
"""The limit for one metric's name and value together."""
_MAX_DEPTH = 32
_MAX_PARTS = 1000
_MAX_PART_LENGTH = 4096

PART = f"{CONTROL}value "
"""Starts a line with a number and that part of a function's return value."""
AGAIN = f"{CONTROL}again "
"""Starts a line that repeats a report at the end of a log, where no agent sends it as an event."""

# Straight after a name, as in core::result::Result, it is a marker only if a value follows.
_MARKER = re.compile(
    r"""
      (?: (?<![\w>]) | (?= ::\w+:: \s* (?: [-\d"'[] | \{\s*["'}] | (?:true|false|null|NaN|Infinity)\s*$ )) )
      ::(result|metric)::
    """,
    re.VERBOSE | re.ASCII,
)
# A whole string matches too, so that no word inside one is changed.
_NOT_FINITE = re.compile(r'"(?:[^"\\]|\\.)*"?|-?\bnan\b|\binf\b')
_JSON_WORDS = {"nan": "NaN", "-nan": "NaN", "inf": "Infinity"}
# Airflow's serializer would read these as instructions to build an object.
_RESERVED_KEYS = frozenset(("__classname__", "__id__", "__type", "__var", "__cache__"))


class Report(NamedTuple):
    is_result: bool
    value: Any
    before: str
    """What precedes the marker in its line."""
    text: str


def find_report(line: str) -> Report | None:
    """:raises ValueError: if the line holds a malformed report."""
    marker = _MARKER.search(line)
    if marker is None:
        return None
    text = line[marker.end() :]
    _check_size(text)
    try:
        value = storable(_parsed(text))
    except (json.JSONDecodeError, RecursionError):
        raise ValueError(f"what follows {marker.group()} is not JSON") from None
    is_result = marker.group(1) == "result"
    if is_result:
        # Numbers such as 1e15 grow when they are written again.
        _check_size(json.dumps(value, ensure_ascii=False, separators=(",", ":")))
    elif not isinstance(value, dict):
        raise ValueError('::metric:: takes an object, such as {"loss": 0.1}')
    return Report(is_result, value, line[: marker.start()], text)


def _parsed(text: str) -> Any:
    """A number that is formatted into the line reads ``nan`` or ``inf`` just when it matters most."""
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        return json.loads(_NOT_FINITE.sub(lambda found: _JSON_WORDS.get(found[0], found[0]), text))


class Reports:
    """The last result, each metric's last value, and the parts of a return value."""

    def __init__(self) -> None:
        self.result: Any = None
        self.metrics: dict[str, Any] = {}
        self._parts: dict[str, str] = {}

    def add_metrics(self, values: Mapping[str, Any]) -> list[str]:
        """Returns the names of those that are past a limit. The others are taken."""
        refused = []
        for name, value in values.items():
            is_one_too_many = name not in self.metrics and len(self.metrics) >= MAX_METRICS
            if is_one_too_many or len(json.dumps([name, value])) > MAX_METRIC_BYTES:
                refused.append(name)
            else:
                self.metrics[name] = value
        return refused

    def add_part(self, line: str) -> None:
        """Take a line that holds `PART`."""
        number, _, part = line.partition(PART)[2].partition(" ")
        if number.isdecimal() and len(number) <= len(str(_MAX_PARTS - 1)):
            self._parts[number] = part[:_MAX_PART_LENGTH]

    def return_value(self) -> str | None:
        """The parts put together, if the result announces some and none is missing."""
        count = self.result.get("parts") if isinstance(self.result, dict) else None
        return self.joined_parts(count) if isinstance(count, int) else None

    def joined_parts(self, count: int) -> str | None:
        if not 0 < count <= _MAX_PARTS:
            return None
        parts = [self._parts.get(str(number), "") for number in range(count)]
        return "".join(parts) if all(parts) else None


def metric_value(text: str) -> Any:
    """The value of what a group of ``metric_patterns`` has matched, which often ends in a comma."""
    number = text.strip().rstrip(",;)]}")
    try:
        return storable(json.loads(number) if number.lstrip("-").isdecimal() else float(number))
    except ValueError:
        return storable(text)


def _check_size(text: str) -> None:
    if len(text.encode()) > MAX_LINE_BYTES:
        raise ValueError(f"it is longer than {MAX_LINE_BYTES // 1024} KiB")


def storable(value: Any, depth: int = 0) -> Any:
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
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return json.dumps(value)
    return value


def _text(value: str) -> str:
    return value.replace("\0", "?").encode(errors="replace").decode()
