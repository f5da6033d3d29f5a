"""Numbers and booleans from YAML or JSON that remember how they were written, until a field's type is known.

A text field takes the spelling: as numbers, 1.10 would reach the program as 1.1 and 007 as 7.
"""

import json
import re
from collections.abc import Callable
from functools import cache
from typing import Any

MAX_DEPTH = 100
# The client types a quantity as text, but Kubernetes takes a number too.
_QUANTITIES = re.compile(
    r"limits|requests|overhead|sizeLimit|divisor|hard|max|min|default(Request)?|maxLimitRequestRatio"
)
# Where no type is known, as in a custom resource, YAML under these keys is taken for what it is in a pod.
_USUAL_TYPES = {
    **dict.fromkeys(("name", "namespace", "image", "key", "ref", "text", "args", "command"), "str"),
    **dict.fromkeys(("labels", "annotations", "nodeSelector", "selector", "data", "stringData"), "str"),
    "env": "V1EnvVar",
    "tolerations": "V1Toleration",
}


class Written:
    text: str
    value: int | float
    in_yaml: bool

    def __repr__(self) -> str:
        return self.text


class _Whole(Written, int):
    """Also a boolean, of which there can be no subclass."""


class _Fraction(Written, float):
    pass


def written(value: float, text: str, *, in_yaml: bool = False) -> Written:
    made = _Fraction(value) if isinstance(value, float) else _Whole(value)
    made.text, made.value, made.in_yaml = text, value, in_yaml
    return made


def numeric_value(value: Any) -> Any:
    """For a field that is not text. YAML would take 010 for octal."""
    if not isinstance(value, Written):
        return value
    return int(value.text) if re.fullmatch(r"[-+]?0\d+", value.text) else value.value


def read_json(text: str | bytes, pairs: Callable[[list[tuple[str, Any]]], Any] = dict) -> Any:
    """:raises RecursionError: if it is nested too deeply."""

    def marked(value: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(value, dict):
            return {key: marked(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [marked(item, depth + 1) for item in value]
        return written(value, str(value).lower()) if isinstance(value, bool) else value

    document = json.loads(
        text,
        object_pairs_hook=pairs,
        parse_int=lambda number: written(int(number), number),
        parse_float=lambda number: written(float(number), number),
        parse_constant=str,
    )
    return marked(document, 0)


def typed(value: Any, model: str | None = None, path: tuple[str, ...] = ()) -> Any:
    """Plain values, in which each field that is text in this model of the Kubernetes client is as written."""
    if isinstance(value, dict):
        return {key: typed(item, model, (*path, str(key))) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item, model, path) for item in value]
    if not isinstance(value, Written):
        return value
    wanted = _type_at(model, path, guess=value.in_yaml)
    if wanted in ("str", "bytes"):
        return value.text
    octal = wanted != "int" or path[-1].lower().endswith("mode")
    return value.value if octal else numeric_value(value)


def model_of(api_version: str, kind: str) -> str | None:
    """The client's name for an object of Kubernetes itself."""
    group, _, version = api_version.rpartition("/")
    return version.capitalize() + kind if "." not in group or group.endswith(".k8s.io") else None


def _type_at(model: str | None, path: tuple[str, ...], *, guess: bool) -> str | None:
    for index, key in enumerate(path):
        if model in ("str", "bytes"):  # A mapping of texts.
            return model if index == len(path) - 1 else _type_at(None, path[index:], guess=guess)
        if model == "quantity":
            break
        model = _fields(model).get(key) if model else None
        model = model or (_USUAL_TYPES.get(key) if guess else None)
    return model


@cache
def _fields(model: str) -> dict[str, str]:
    """Each field's type; for a list or a mapping, that of its items."""
    from kubernetes.client import models  # Slow, and most jobs need none of it.

    found = getattr(models, model, None)
    types = {
        key: re.findall(r"\w+", found.openapi_types[name])[-1]  # type: ignore[union-attr]
        for name, key in getattr(found, "attribute_map", {}).items()
    }
    return {
        key: "quantity" if each == "str" and _QUANTITIES.fullmatch(key) else each
        for key, each in types.items()
    }
