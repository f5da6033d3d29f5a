"""A JSON Schema of job files, for editors. It covers keys and types; ``parse_job`` checks the rest."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.job.spec.job import TaskOptions
from airflow_mpi_provider.runner.parsing.job_file import VERSION

_DEFINITIONS = "#/$defs/"


class _ForEditors(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        described = super().default_schema(schema)
        return {key: value for key, value in described.items() if (key, value) != ("default", None)}

    def get_flattened_anyof(self, schemas: list[JsonSchemaValue]) -> JsonSchemaValue:
        union = super().get_flattened_anyof(schemas)
        members = union.get("anyOf", [union])
        if len(members) == 1 or any(set(member) != {"type"} for member in members):
            return union
        return {"type": [name for member in members for name in _listed(member["type"])]}

    def tuple_schema(self, schema: core_schema.TupleSchema) -> JsonSchemaValue:
        listed = super().tuple_schema(schema)
        # Several lists accept a lone item.
        return {"anyOf": [listed, listed["items"]]}

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        mapping = super().dict_schema(schema)
        # Pydantic describes keys as they are after parsing, such as a pod's index. In a file they are text.
        mapping.pop("propertyNames", None)
        return mapping


def _listed(types: str | list[str]) -> list[str]:
    return [types] if isinstance(types, str) else types


def job_file_schema() -> dict[str, Any]:
    specs = {name: framework.spec for name, framework in FRAMEWORKS.items()}
    models: tuple[type[BaseModel], ...] = (*specs.values(), TaskOptions)
    _, generated = models_json_schema([(each, "validation") for each in models], schema_generator=_ForEditors)
    definitions = generated["$defs"]
    shared = definitions.pop(TaskOptions.__name__)["properties"] | {
        "job_defaults": {"type": "object"},
        "$schema": {"type": "string"},
        "version": {"const": VERSION},
    }
    for model in specs.values():
        definitions[model.__name__]["properties"] |= shared
        definitions[model.__name__]["patternProperties"] = {"^x-": {}}
    # Resources also have a short form, in which requests equal limits.
    amounts = {name: {"type": ["string", "number"]} for name in ("cpu", "memory", "gpu", "ephemeral-storage")}
    definitions["Resources"]["properties"] |= amounts
    definitions["Resources"]["patternProperties"] = {"/|^hugepages-": amounts["cpu"]}
    return {
        "$schema": _ForEditors.schema_dialect,
        "title": "airflow-mpi job file",
        "type": "object",
        "if": {"anyOf": [{"required": ["apiVersion"]}, {"required": ["manifest"]}]},
        "else": {
            "required": ["kind"],
            "properties": {"kind": {"enum": list(specs)}},
            "allOf": [
                {
                    "if": {"required": ["kind"], "properties": {"kind": {"const": kind}}},
                    "then": {"$ref": f"{_DEFINITIONS}{model.__name__}"},
                }
                for kind, model in specs.items()
            ],
        },
        "$defs": definitions,
    }
