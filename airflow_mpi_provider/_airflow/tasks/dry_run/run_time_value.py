"""Values that only a run knows, in a form that templates can compute with."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

PLACEHOLDER = "known-at-run-time"
"""Stands in text for such a value. It is valid as a name, as a label and as a word in a shell."""

_ASKED_BY_JINJA = ("unsafe_callable", "alters_data", "jinja_pass_arg")


@dataclass
class Uses:
    """How the template that is being rendered has used such values."""

    sources: list[str] = field(default_factory=list)
    has_guessed: bool = False
    """One of them has decided a condition or a loop, so the rendered text may not be the run's."""

    def clear(self) -> None:
        self.sources.clear()
        self.has_guessed = False


class RunTimeValue:
    """Whatever is computed from it is another such value. As text it is `PLACEHOLDER`.

    Its own attributes have mangled names, so that they hide none of the real value's.

    :param source: where a run gets the value, such as ``var.value``.
    :param known: the attributes that are known before a run.
    """

    def __init__(self, source: str, uses: Uses, known: Mapping[str, Any] | None = None) -> None:
        self.__source = source
        self.__uses = uses
        self.__known = known or {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_RunTimeValue")) or name in _ASKED_BY_JINJA:
            raise AttributeError(name)
        if name in self.__known:
            return self.__known[name]
        return RunTimeValue(f"{self.__source}.{name}", self.__uses)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key in self.__known:
            return self.__known[key]
        return RunTimeValue(f"{self.__source}.{key}", self.__uses) if isinstance(key, str) else self

    def __str__(self) -> str:
        self.__uses.sources.append(self.__source)
        return PLACEHOLDER

    def __repr__(self) -> str:
        return repr(str(self))

    def __format__(self, _: str) -> str:
        return str(self)

    def __guess(self) -> None:
        self.__uses.sources.append(self.__source)
        self.__uses.has_guessed = True

    def __bool__(self) -> bool:
        self.__guess()
        return True

    def __contains__(self, _: Any) -> bool:
        return bool(self)

    def __index__(self) -> int:
        self.__guess()
        return 1

    def __iter__(self) -> Iterator["RunTimeValue"]:
        self.__guess()
        return iter([self])

    def __hash__(self) -> int:
        self.__guess()
        return 0

    def __derived(self, *_: Any, **__: Any) -> Any:
        return self

    __len__ = __index__
    __call__ = __neg__ = __pos__ = __derived
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __derived
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __derived
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = __derived


def run_time_part(value: Any, uses: Uses) -> RunTimeValue | None:
    """The first such value within lists and mappings, also if it has been made into text already."""
    if isinstance(value, RunTimeValue):
        return value
    if isinstance(value, str):
        return RunTimeValue(uses.sources[-1], uses) if uses.sources and PLACEHOLDER in value else None
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            if (found := run_time_part(item, uses)) is not None:
                return found
    return None
