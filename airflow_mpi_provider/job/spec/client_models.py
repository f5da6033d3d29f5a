"""Kubernetes' and Kubeflow's model objects as the dicts that a manifest would hold.

Operators call this while a DAG file is parsed, so it imports only the standard library.
"""

from collections.abc import Mapping
from typing import Any


def is_model(value: Any) -> bool:
    """Whether it is one of the objects that `plain` turns into dicts."""
    return hasattr(type(value), "attribute_map") or hasattr(type(value), "model_fields")


def plain(value: Any) -> Any:
    """The value with every ``V1*`` object in it replaced by its manifest dict. Anything else is kept."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [plain(item) for item in value]
    # Generated clients of every age map their attributes to the manifest's keys in this way.
    names = getattr(type(value), "attribute_map", None)
    if isinstance(names, dict):
        fields = {key: getattr(value, attribute) for attribute, key in names.items()}
        return {key: plain(item) for key, item in fields.items() if item is not None}
    if hasattr(type(value), "model_fields"):
        return value.model_dump(by_alias=True, exclude_none=True)
    return value


def env_mapping(value: Any) -> Any:
    """A list of ``V1EnvVar`` dicts as name → value: the form that merges by key, and that Airflow masks."""
    if not isinstance(value, list) or not all(map(_is_variable, value)):
        return value
    variables = {}
    for item in value:
        if "valueFrom" in item:
            variables[item["name"]] = {"value_from": item["valueFrom"]}
        else:
            variables[item["name"]] = item.get("value", "")
    return variables


def _is_variable(item: Any) -> bool:
    return isinstance(item, dict) and set(item) in ({"name"}, {"name", "value"}, {"name", "valueFrom"})
