"""Durations, numbers and a job's own values as text."""

import json
from collections.abc import Callable, Iterable
from datetime import datetime, timezone
from functools import partial

_USUAL_DIGITS = 6
_ALL_DIGITS = 17
"""This many significant digits tell any two floats apart."""


def duration(seconds: float) -> str:
    if 0.01 <= seconds < 1:
        return f"{seconds:.2g} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "min"), (rest, "s")]
    for index, (largest, _) in enumerate(parts):
        if largest:
            # Only the largest unit and the one after it are shown.
            return " ".join(f"{count} {unit}" for count, unit in parts[index : index + 2] if count)
    return "0 s"


def estimate(seconds: float) -> str:
    """A duration without the seconds, unless little else is left.

    >>> estimate(45), estimate(1564)
    ('45 s', '26 min')
    """
    return duration(seconds if seconds < 120 else 60 * round(seconds / 60))


def value(shown: object, digits: int = _USUAL_DIGITS) -> str:
    """:param digits: how many significant digits a float gets. Its whole part is never rounded to fewer.

    >>> value(2.302581), value(0.1), value(12345678.9), value(1e-9), value([True])
    ('2.30258', '0.1', '12,345,679', '1e-09', '[true]')
    """
    if isinstance(shown, float):
        return f"{shown:,.0f}" if 10 ** (digits - 1) <= abs(shown) < 1e15 else f"{shown:,.{digits}g}"
    if type(shown) is int:
        return f"{shown:,}"
    return shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)


def telling_apart(values: Iterable[object]) -> Callable[[object], str]:
    """`value` with as many digits as it takes for no two of these numbers to read the same.

    >>> telling_apart([0.69314718, 0.69314699, "nan"])(0.69314718)
    '0.6931472'
    """
    numbers = {each for each in values if isinstance(each, int | float)}
    digits = _USUAL_DIGITS
    while digits < _ALL_DIGITS and len({value(each, digits) for each in numbers}) < len(numbers):
        digits += 1
    return partial(value, digits=digits)


def rate(amount: float) -> str:
    """A measured amount, whose further digits would be noise."""
    return value(float(amount), digits=3)


def cores(count: float) -> str:
    return f"{count:,.2f}" if count < 10 else f"{count:,.0f}"


def percent(amount: float) -> str:
    return f"{amount:.0f}%"


def moment(at: float) -> str:
    return datetime.fromtimestamp(at, timezone.utc).isoformat(timespec="seconds")
