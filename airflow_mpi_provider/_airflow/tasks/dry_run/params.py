"""The ``params`` that a run would have."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from airflow_mpi_provider._airflow.compat.definitions import DeclaredParam, Param


@dataclass
class RunParams:
    values: dict[str, Any] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    """Those that have no default, so that whoever starts a run gives them."""
    refused: dict[str, str] = field(default_factory=dict)
    """Why a schema refuses its param's value, by the param's name."""


class ParamResolver:
    """Lays given values over the declared ones. Each schema judges each value once, since that is slow."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given
        self._refusals: dict[str, str | None] = {}

    def resolve(self, declared: Mapping[str, DeclaredParam]) -> RunParams:
        undeclared = dict.fromkeys(self._given, DeclaredParam({}, None))
        params = RunParams()
        for name, param in {**undeclared, **declared}.items():
            value = self._given.get(name, param.default)
            refusal = self._refusal(param.schema, value)
            if refusal is None:
                params.values[name] = copy.deepcopy(value)
            elif value is None and name not in self._given:
                params.missing.append(name)
            else:
                params.refused[name] = refusal
        return params

    def _refusal(self, schema: dict[str, Any], value: Any) -> str | None:
        key = repr((schema, value))
        if key not in self._refusals:
            self._refusals[key] = _refusal(schema, value)
        return self._refusals[key]


def _refusal(schema: dict[str, Any], value: Any) -> str | None:
    try:
        Param(schema=schema).resolve(value)
    except Exception as error:
        # The further lines repeat the schema and the value.
        return str(error).partition("\n")[0]
    return None
