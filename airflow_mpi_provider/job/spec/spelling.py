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
    """A whole number or a boolean. Booleans use this class because ``bool`` cannot be subclassed."""


class _Fraction(Written, float):
    pass


def written(value: float, text: str, *, in_yaml: bool = False) -> Written:
    made = _Fraction(value) if isinstance(value, float) else _Whole(value)
    made.text = text
    made.value = value
    made.in_yaml = in_yaml
    return made


def numeric_value(value: Any) -> Any:
    """The value for a field that is not text. 010 is ten here, although YAML would read it as octal."""
    if not isinstance(value, Written):
        return value
    return int(value.text) if re.fullmatch(r"[-+]?0\d+", value.text) else value.value


def read_json(text: str | bytes, pairs: Callable[[list[tuple[str, Any]]], Any] = dict) -> Any:
    """JSON as plain values, except that numbers and booleans are `Written`.

    :raises RecursionError: if it is nested too deeply.
    """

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
    # A file mode such as 0644 is meant to be octal. Other whole numbers with leading zeros are decimal.
    if wanted == "int" and not path[-1].lower().endswith("mode"):
        return numeric_value(value)
    return value.value


def model_of(api_version: str, kind: str) -> str | None:
    """The client's name for an object of Kubernetes itself."""
    group, _, version = api_version.rpartition("/")
    is_built_in = "." not in group or group.endswith(".k8s.io")
    return version.capitalize() + kind if is_built_in else None


def _type_at(model: str | None, path: tuple[str, ...], *, guess: bool) -> str | None:
    """The type of the field at this path in the model. With ``guess``, unknown keys get their usual type."""
    for index, key in enumerate(path):
        if model in ("str", "bytes"):
            # The field is a mapping of texts, so the model says nothing about deeper values.
            if index == len(path) - 1:
                return model
            return _type_at(None, path[index:], guess=guess)
        if model == "quantity":
            break
        if model:
            model = _fields(model).get(key)
        if not model:
            model = _USUAL_TYPES.get(key) if guess else None
    return model


@cache
def _fields(model: str) -> dict[str, str]:
    """The type of each field of a model. For a list or a mapping, it is the type of the items."""
    # The import is slow, and most jobs do not need it.
    from kubernetes.client import models

    model_class: Any = getattr(models, model, None)
    types = {}
    for attribute, key in getattr(model_class, "attribute_map", {}).items():
        item_type = re.findall(r"\w+", model_class.openapi_types[attribute])[-1]
        is_quantity = item_type == "str" and _QUANTITIES.fullmatch(key)
        types[key] = "quantity" if is_quantity else item_type
    return types
