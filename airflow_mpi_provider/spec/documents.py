"""YAML or JSON text as plain values, read the way kubectl reads it and within a bounded size."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

from airflow_mpi_provider.exceptions import InvalidJobError

MAX_BYTES = 5 * 2**20
_MAX_DEPTH = 100
_NODE_BYTES = 4
"""What a value takes in JSON beyond its text: quotes and separators."""
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_HINTS = {
    rb"(?m)^ *\t": "Indent with spaces, not tabs.",
    rb"\xc2\xa0": "It has non-breaking spaces, as text copied from a web page does; replace them.",
    rb"(?m)^```": "Remove the lines with ```.",
}
_TAG = "tag:yaml.org,2002:"
# Values under these keys keep their spelling: as numbers, 1.10 would reach the program as 1.1 and 007 as 7.
_TEXT_KEYS = frozenset(
    [
        "annotations",
        "args",
        "command",
        "data",
        "env_vars",
        "image",
        "key",
        "labels",
        "mpirun_args",
        "name",
        "namespace",
        "nodeSelector",
        "node_selector",
        "ref",
        "selector",
        "setup",
        "stringData",
        "text",
    ]
)


def read_documents(path: Path) -> list[Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InvalidJobError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    return parse_documents(data, str(path))


def parse_documents(data: bytes, source: str) -> list[Any]:
    """The documents that are not empty. ``source`` names the text in errors."""
    try:
        if len(data) > MAX_BYTES:
            raise ValueError("it is larger than 5 MB. Keep data in a volume, not in the job's description")
        try:
            documents = [json.loads(data, object_pairs_hook=_unique)]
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
    """Says where, but quotes nothing: the line may belong to a Secret."""
    mark = error.problem_mark
    place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
    begun = error.context_mark
    context = f" {error.context} (line {begun.line + 1})" if error.context and begun else ""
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
    total = repeated = 0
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
            if len(unclosed) > _MAX_DEPTH:
                raise _refusal(event, "it is nested too deeply")
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unclosed.pop()
            if anchor:
                sizes[anchor] = total - start


def _refusal(place: Any, problem: str) -> ValueError:
    return ValueError(f"line {place.start_mark.line + 1}: {problem}")


def _value(node: yaml.Node, text: bool = False) -> Any:
    if not node.tag.startswith(_TAG) or "python/" in node.tag:
        raise _refusal(node, f"the tag {node.tag} is not supported; quote a value that starts with !")
    if isinstance(node, yaml.ScalarNode):
        return _scalar(node, text)
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, text and isinstance(item, yaml.ScalarNode)) for item in node.value]
    entries = _entries(node)
    # A variable or a toleration, as opposed to the number in a PriorityClass.
    pair = "name" in entries or "key" in entries
    return {
        key: _value(
            item,
            key in _TEXT_KEYS or (pair and key == "value") or (text and isinstance(item, yaml.ScalarNode)),
        )
        for key, item in entries.items()
    }


def _entries(node: yaml.Node) -> dict[str, yaml.Node]:
    """A mapping's own entries over those that ``<<`` merges in."""
    if not isinstance(node, yaml.MappingNode):
        raise _refusal(node, "only mappings can be merged with <<")
    merged: dict[str, yaml.Node] = {}
    own: dict[str, yaml.Node] = {}
    for key, item in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _refusal(key, "a key must be text; put quotes around a value that starts with {{")
        if key.tag == f"{_TAG}merge":
            for source in item.value if isinstance(item, yaml.SequenceNode) else [item]:
                merged = _entries(source) | merged
        elif key.value in own:
            raise _refusal(key, f"the key {key.value!r} is given twice in one mapping")
        else:
            own[key.value] = item
    return merged | own


def _scalar(node: yaml.ScalarNode, text: bool) -> Any:
    kind = node.tag.removeprefix(_TAG)
    if kind == "null":
        return None
    # To Kubernetes, dates and 1:30 are text, and JSON has no infinity.
    if text or kind not in ("bool", "int", "float") or re.search(r"(?i):|inf|nan", node.value):
        return node.value
    try:
        return SafeConstructor().construct_object(node)
    except (KeyError, IndexError, ValueError):
        raise _refusal(node, f"the value is not a valid {kind}") from None
