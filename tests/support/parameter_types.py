"""Writes ``operators/parameters.py`` from the job file's schema: ``python -m
tests.support.parameter_types``."""

import inspect
import subprocess
import sys
from pathlib import Path

from airflow.sdk import BaseOperator

from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.operators.base import BaseTrainingJobOperator
from airflow_mpi_provider.runner.parsing.schema import job_file_schema
from sandbox.layout import CHECKOUT

PATH = CHECKOUT / "airflow_mpi_provider/operators/parameters.py"
_HEAD = '''\
"""The types of the operators' parameters, for editors and type checkers. Nothing imports this at run time.

Generated from the specs by ``python -m tests.support.parameter_types``; do not edit.
"""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from os import PathLike
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

from airflow_mpi_provider import Template


class _Resolved(Protocol):
    """An upstream task's output, a DAG's parameter, or ``literal(…)``."""

    def resolve(self, *args: Any, **kwargs: Any) -> Any: ...


class _ClientModel(Protocol):
    def to_dict(self) -> Any: ...


Later: TypeAlias = Template | _Resolved | _ClientModel | None
'''
_TYPES = {
    "string": "str | PathLike[str]",
    "integer": "int | str",
    "number": "float | str",
    "boolean": "bool | str",
}
_DURATIONS = {"queued", "start", "run", "stall", "keep", "termination_grace_period"}
_COMMON_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu", "rdma/hca", "vpc.amazonaws.com/efa", "hugepages-2Mi")


class _Writer:
    def __init__(self):
        self.definitions, self.written = job_file_schema()["$defs"], {}
        self.definitions["Resources"]["properties"] |= {
            name: {"type": "number"} for name in _COMMON_RESOURCES
        }

    def members(self, schema):
        if "$ref" in schema:
            return [self.typed_dict(schema["$ref"].rpartition("/")[2]), "str"]
        if "anyOf" in schema:
            return [member for each in schema["anyOf"] for member in self.members(each)]
        if "enum" in schema:
            return [f"Literal[{', '.join(map(repr, schema['enum']))}]"]
        kinds = schema.get("type", [])
        if kinds == "array":
            return [f"Sequence[{self.union(schema.get('items', {}))}]", "str"]
        if kinds == "object":
            values = schema.get("additionalProperties")
            return [f"Mapping[Any, {self.union(values) if isinstance(values, dict) else 'Any'}]", "str"]
        names = [kinds] if isinstance(kinds, str) else kinds
        return (
            [part for name in names if name != "null" for part in _TYPES.get(name, "Any").split(" | ")]
            if names
            else ["Any"]
        )

    def union(self, schema, name=""):
        members = self.members(schema) + ["timedelta"] * (name in _DURATIONS)
        members += ["Sequence[_ClientModel | Mapping[str, Any]]"] * (name == "env_vars")
        return "Any" if "Any" in members else " | ".join(dict.fromkeys([*members, "Later"]))

    def typed_dict(self, name):
        if name not in self.written:
            fields = {
                key: self.union(each, key) for key, each in self.definitions[name]["properties"].items()
            }
            self.written[name] = _typed_dict(f"{name}Keys", fields)
        return f"{name}Keys"


def _typed_dict(name, fields, base="TypedDict, total=False"):
    if all(key.isidentifier() for key in fields):
        return f"class {name}({base}):\n" + "".join(f"    {key}: {kind}\n" for key, kind in fields.items())
    entries = ", ".join(f"{key!r}: {kind}" for key, kind in fields.items())
    return f"{name} = TypedDict({name!r}, {{{entries}}}, total=False)\n"


def alias(name):
    return name.title().replace("_", "")


def text():
    writer, by_name, by_kind = _Writer(), {}, {}
    for kind, framework in FRAMEWORKS.items():
        properties = writer.definitions[framework.spec.__name__]["properties"]
        by_kind[kind] = [name for name in properties if name not in ("kind", "version", "$schema")]
        for name in by_kind[kind]:
            by_name.setdefault(name, []).append(properties[name])
    aliases = [
        f"{alias(name)}: TypeAlias = {writer.union({'anyOf': each}, name)}\n"
        for name, each in by_name.items()
    ]
    shared = [
        name for name in inspect.signature(BaseTrainingJobOperator.__init__).parameters if name in by_name
    ]
    airflow = {
        name: "Any"
        for name in inspect.signature(BaseOperator.__init__).parameters
        if name not in ("self", "kwargs", "multiple_outputs")
    }
    airflow |= {"task_id": "str", "default_args": "Any"}
    classes = [_typed_dict("Airflow", airflow)]
    classes.append(_typed_dict("Base", {"multiple_outputs": "bool"}, "Airflow, total=False"))
    fields = {name: "bool | None" if name == "deferrable" else alias(name) for name in shared}
    classes.append(_typed_dict("_Job", fields, "Airflow, total=False"))
    classes.append(_typed_dict("Shared", {"multiple_outputs": "bool"}, "_Job, total=False"))
    for kind in ("mpi", "pytorch"):
        own = {name: alias(name) for name in by_kind[kind] if name not in shared}
        classes.append(_typed_dict(f"Of{type(FRAMEWORKS[kind]).__name__}", own, "_Job, total=False"))
    source = "\n\n".join((_HEAD, *writer.written.values(), "".join(aliases), *classes))
    ruff = [Path(sys.executable).with_name("ruff"), "format", "--stdin-filename", PATH]
    return subprocess.run(ruff, input=source, capture_output=True, text=True, check=True, cwd=CHECKOUT).stdout


if __name__ == "__main__":
    PATH.write_text(text())
