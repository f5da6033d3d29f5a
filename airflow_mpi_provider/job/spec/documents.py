"""YAML or JSON text as plain values, read the way kubectl reads it and within a bounded size."""

import json
import re
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.job.spec.spelling import MAX_DEPTH, read_json, written

MAX_BYTES = 5 * 2**20
_NODE_BYTES = 4
"""What a value takes in JSON beyond its text: quotes and separators."""
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_HINTS = {
    rb"(?m)^ *\t": "Indent with spaces, not tabs.",
    rb"\xc2\xa0": "It has non-breaking spaces, as text copied from a web page does; replace them.",
    rb"(?m)^```": "Remove the lines with ```.",
}
_TAG = "tag:yaml.org,2002:"


def read_documents(path: Path) -> list[Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InvalidJobError(f"Cannot read {path!s:.300}: {getattr(error, 'strerror', error)}.") from None
    return parse_documents(data, str(path))


def parse_documents(data: bytes, source: str) -> list[Any]:
    """The documents that are not empty. ``source`` names the text in errors."""
    try:
        if len(data) > MAX_BYTES:
            raise ValueError("it is larger than 5 MB. Keep data in a volume, not in the job's description")
        try:
            documents = [read_json(data, _unique)]
        except (json.JSONDecodeError, UnicodeDecodeError):
            _check_expansion(data)
            documents = [_value(node) for node in yaml.compose_all(data, _LOADER)]
    except yaml.MarkedYAMLError as error:
        raise InvalidJobError(f"Cannot read {source}: {_syntax_error(error, data)}") from None
    except yaml.reader.ReaderError as error:
        raise InvalidJobError(
            f"Cannot read {source}: {error.reason} at byte {error.position}. Save it as UTF-8 text."
        ) from None
    except RecursionError:
        raise InvalidJobError(f"Cannot read {source}: it is nested too deeply.") from None
    except ValueError as error:
        raise InvalidJobError(f"Cannot read {source}: {error}.") from None
    return [document for document in documents if document is not None]


def _syntax_error(error: yaml.MarkedYAMLError, data: bytes) -> str:
    """The error's place and cause. It does not quote the line, which may belong to a Secret."""
    mark = error.problem_mark
    place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
    context = ""
    if error.context and error.context_mark:
        context = f" {error.context} (line {error.context_mark.line + 1})"
    hints = "".join(f" {hint}" for pattern, hint in _HINTS.items() if re.search(pattern, data))
    return f"{place}{error.problem}{context}.{hints}"


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is given twice in one object")
    return mapping


def _check_expansion(data: bytes) -> None:
    """Measure what the aliases stand for from the parser's events, without building any of it."""
    sizes: dict[str, int] = {}
    unclosed: list[tuple[str | None, int]] = []
    total = 0
    repeated = 0
    for event in yaml.parse(data, _LOADER):
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in sizes:
                raise _refusal(event, f"the alias *{event.anchor} refers to no anchor that ends before it")
            total += sizes[event.anchor]
            repeated += sizes[event.anchor]
            if len(data) + repeated > MAX_BYTES:
                raise _refusal(event, "its aliases expand to more than 5 MB")
        elif isinstance(event, yaml.ScalarEvent):
            total += len(event.value) + _NODE_BYTES
            if event.anchor:
                sizes[event.anchor] = len(event.value) + _NODE_BYTES
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, total))
            total += _NODE_BYTES
            if len(unclosed) > MAX_DEPTH:
                raise _refusal(event, "it is nested too deeply")
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unclosed.pop()
            if anchor:
                sizes[anchor] = total - start


def _refusal(place: Any, problem: str) -> ValueError:
    return ValueError(f"line {place.start_mark.line + 1}: {problem}")


def _value(node: yaml.Node) -> Any:
    if not node.tag.startswith(_TAG) or "python/" in node.tag:
        raise _refusal(node, f"the tag {node.tag} is not supported; quote a value that starts with !")
    if isinstance(node, yaml.ScalarNode):
        return _scalar(node)
    if isinstance(node, yaml.SequenceNode):
        return [_value(item) for item in node.value]
    return {key: _value(item) for key, item in _entries(node).items()}


def _entries(node: yaml.Node) -> dict[str, yaml.Node]:
    """A mapping's own entries over those that ``<<`` merges in."""
    if not isinstance(node, yaml.MappingNode):
        raise _refusal(node, "only mappings can be merged with <<")
    merged: dict[str, yaml.Node] = {}
    own: dict[str, yaml.Node] = {}
    _refuse_split_value(node)
    for key, item in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _refusal(key, "a key must be text; put quotes around a value that starts with {{")
        if key.tag == f"{_TAG}merge":
            sources = item.value if isinstance(item, yaml.SequenceNode) else [item]
            for source in sources:
                merged = _entries(source) | merged
        elif key.value in own:
            raise _refusal(key, f"the key {key.value!r} is given twice in one mapping")
        else:
            own[key.value] = item
    return merged | own


def _refuse_split_value(node: yaml.MappingNode) -> None:
    """In ``{cpu: 0,5}`` the comma starts a key without a value, which would be read as a key set to None."""
    if not node.flow_style:
        return
    for (_, previous_value), (key, value) in pairwise(node.value):
        has_no_value = value.value == "" and value.tag == f"{_TAG}null"
        if not has_no_value or not isinstance(previous_value, yaml.ScalarNode):
            continue
        has_no_colon = value.start_mark.index == key.end_mark.index
        touches_comma = key.start_mark.index == previous_value.end_mark.index + 1
        if has_no_colon or touches_comma:
            raise _refusal(
                key,
                f"the comma before column {key.start_mark.column + 1} ends the value, since it is inside "
                "{ }. Write a fraction with a point, as in 0.5, and put quotes around text with a comma",
            )


def _scalar(node: yaml.ScalarNode) -> Any:
    kind = node.tag.removeprefix(_TAG)
    if kind == "null":
        return None
    # To Kubernetes, dates, 1:30 and 0x_ are text, and JSON has no infinity.
    if kind not in ("bool", "int", "float") or re.search(r"(?i):|inf|nan|^0[bx]_+$|\d{400}", node.value):
        return node.value
    try:
        return written(SafeConstructor().construct_object(node), node.value, in_yaml=True)
    except (KeyError, IndexError, ValueError):
        raise _refusal(node, f"the value is not a valid {kind}") from None
