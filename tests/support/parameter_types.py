"""Writes ``operators/parameters.py`` from the job file's schema: ``python -m
tests.support.parameter_types``."""

import inspect
import subprocess
import sys
from pathlib import Path

from airflow.sdk import BaseOperator

from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.job.spec.values import Value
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
"""What any parameter accepts: a value that is resolved or converted when the task runs, or None."""
Text: TypeAlias = str | PathLike[str] | float | bool
"""What a text parameter accepts. A path, a number or a boolean is converted to text."""
'''
_TEXT = "str | PathLike[str] | float | bool"
_TYPES = {
    "string": "str | PathLike[str]",
    "integer": "int | str",
    "number": "float | str",
    "boolean": "bool | str",
}
_DURATIONS = {"queued", "capacity", "start", "run", "stall", "idle", "keep", "termination_grace_period"}
_COMMON_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu", "rdma/hca", "vpc.amazonaws.com/efa", "hugepages-2Mi")


class _Writer:
    def __init__(self):
        self.definitions = job_file_schema()["$defs"]
        self.written = {}
        self.base_names = dict(_base_names(Value))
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
        if not names:
            return ["Any"]
        members = []
        for name in names:
            if name != "null":
                members += _TYPES.get(name, "Any").split(" | ")
        return members

    def union(self, schema, name=""):
        members = self.members(schema)
        if name in _DURATIONS:
            members.append("timedelta")
        if name == "env_vars":
            members.append("Sequence[_ClientModel | Mapping[str, Any]]")
        if "Any" in members:
            return "Any"
        return " | ".join(dict.fromkeys([*members, "Later"])).replace(_TEXT, "Text")

    def typed_dict(self, name):
        """Write a model's TypedDict, which inherits the keys of the model's base, and return its name."""
        if name not in self.written:
            properties = self.definitions[name]["properties"]
            base = "TypedDict"
            base_name = self.base_names.get(name)
            if base_name in self.definitions:
                base = self.typed_dict(base_name)
                inherited = self.definitions[base_name]["properties"]
                properties = {key: each for key, each in properties.items() if each != inherited.get(key)}
            fields = {key: self.union(each, key) for key, each in properties.items()}
            self.written[name] = _typed_dict(f"{name}Keys", fields, f"{base}, total=False")
        return f"{name}Keys"


def _base_names(model):
    """The name of each model that derives from this one, with the name of its direct base."""
    for subclass in model.__subclasses__():
        yield subclass.__name__, model.__name__
        yield from _base_names(subclass)


def _typed_dict(name, fields, base="TypedDict, total=False"):
    if all(key.isidentifier() for key in fields):
        return f"class {name}({base}):\n" + "".join(f"    {key}: {kind}\n" for key, kind in fields.items())
    entries = ", ".join(f"{key!r}: {kind}" for key, kind in fields.items())
    return f"{name} = TypedDict({name!r}, {{{entries}}}, total=False)\n"


def alias(name):
    return name.title().replace("_", "")


def text():
    writer = _Writer()
    by_name = {}
    by_kind = {}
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
        classes.append(
            _typed_dict(f"Of{FRAMEWORKS[kind].spec.__name__.removesuffix('Spec')}", own, "_Job, total=False")
        )
    source = "\n\n".join((_HEAD, *writer.written.values(), "".join(aliases), *classes))
    ruff = [Path(sys.executable).with_name("ruff"), "format", "--stdin-filename", PATH]
    return subprocess.run(ruff, input=source, capture_output=True, text=True, check=True, cwd=CHECKOUT).stdout


if __name__ == "__main__":
    PATH.write_text(text())
