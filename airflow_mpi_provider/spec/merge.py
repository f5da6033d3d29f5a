"""``job_defaults`` underneath a task's own parameters."""

from collections.abc import Mapping
from typing import Any

from airflow_mpi_provider.spec.plain import env_mapping
from airflow_mpi_provider.spec.values import spelled

ROLES = ("launcher", "worker", "master", "scheduler", "server")
_BY_KEY = ("pod", "env_vars", "mounts", "files", "labels", "annotations", "time_limits", *ROLES)


def merge(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """A key that ``over`` sets to None stays None, since it has also to remove what later levels bring."""
    merged = dict(under)
    for key, value in over.items():
        lower, upper = (
            env_mapping(spelled(each)) if key in _BY_KEY else None for each in (under.get(key), value)
        )
        if isinstance(lower, dict) and isinstance(upper, dict):
            merged[key] = merge(lower, upper) if key in ROLES else lower | upper
        else:
            merged[key] = value
    return merged
