"""Addresses in the Kubernetes API."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

Json = dict[str, Any]


@dataclass(frozen=True)
class Resource:
    api_version: str
    plural: str

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    def __str__(self) -> str:
        return f"{self.plural}.{self.group}" if self.group else self.plural

    def path(self, namespace: str | None, name: str | None = None) -> str:
        """The path of one object, or of all in a namespace or, with None, in the cluster."""
        plural, _, subresource = self.plural.partition("/")
        segments = ["namespaces", namespace] if namespace else []
        segments.append(plural)
        if name:
            segments.append(name)
        if subresource:
            segments.append(subresource)
        quoted = "/".join(quote(segment, safe="") for segment in segments)
        return f"{api_path(self.api_version)}/{quoted}"


def api_path(api_version: str) -> str:
    return f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"


JOBS = Resource("batch/v1", "jobs")
PODS = Resource("v1", "pods")
POD_LOGS = Resource("v1", "pods/log")
SECRETS = Resource("v1", "secrets")
EVENTS = Resource("v1", "events")


def describe(verb: str, resource: Resource, namespace: str | None) -> str:
    if namespace:
        return f"{verb} {resource} in namespace {namespace}"
    return f"{verb} {resource}"
