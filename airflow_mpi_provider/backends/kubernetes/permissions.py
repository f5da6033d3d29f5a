"""The permissions that running a job takes. deploy/ grants these."""

from collections.abc import Iterable

from airflow_mpi_provider.kube.discovery import Permission
from airflow_mpi_provider.kube.resources import EVENTS, JOBS, POD_LOGS, PODS, Resource


def needed(root: Resource, children: Iterable[Resource]) -> list[Permission]:
    """For a job with that root object, from creation to clean-up."""
    table = [
        (root, "create get list watch patch delete"),
        # Looking for a native attempt of the same job, and stopping a launcher that a controller made.
        (JOBS, "get list patch"),
        (PODS, "list watch delete"),
        (POD_LOGS, "get"),
        (EVENTS, "list watch"),
        *((child, "create get") for child in children),
    ]
    return list(dict.fromkeys((verb, resource) for resource, verbs in table for verb in verbs.split()))


def spelled(permissions: Iterable[Permission]) -> str:
    verbs: dict[Resource, list[str]] = {}
    for verb, resource in permissions:
        verbs.setdefault(resource, []).append(verb)
    return "; ".join(f"{', '.join(names)} {resource}" for resource, names in verbs.items())
