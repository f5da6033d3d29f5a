"""What a cluster serves, and what it lets us do."""

from collections.abc import Iterable

from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.kubernetes.client.client import Client
from airflow_mpi_provider.kubernetes.client.errors import ignore_not_found
from airflow_mpi_provider.kubernetes.client.resources import Json, Resource, api_path

Permission = tuple[str, Resource]

_BUILT_IN = {
    ("batch/v1", "Job"): "jobs",
    ("v1", "ConfigMap"): "configmaps",
    ("v1", "Secret"): "secrets",
    ("v1", "Service"): "services",
    ("apps/v1", "Deployment"): "deployments",
}
_REVIEWS = "authorization.k8s.io/v1"


class Discovery:
    """Remembers its answers, so it should live no longer than one task."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._documents: dict[str, Json] = {}
        self._rules: dict[str, list[Json]] = {}

    async def _document(self, path: str) -> Json:
        if path not in self._documents:
            document = {}
            with ignore_not_found():
                document = await self._client.request("GET", path, f"discover {path}")
            self._documents[path] = document
        return self._documents[path]

    async def versions(self, group: str) -> list[str]:
        document = await self._document(f"/apis/{group}")
        return [entry["groupVersion"] for entry in document.get("versions", ())]

    async def plurals(self, api_version: str) -> dict[str, str]:
        """The plural of each kind. Subresources, which have a slash in their names, are left out."""
        document = await self._document(api_path(api_version))
        resources = document.get("resources", ())
        return {entry["kind"]: entry["name"] for entry in resources if "/" not in entry["name"]}

    async def resource_of(self, manifest: Json) -> Resource:
        api_version = manifest["apiVersion"]
        kind = manifest["kind"]
        plural = _BUILT_IN.get((api_version, kind))
        if plural is None:
            served = await self.plurals(api_version)
            plural = served.get(kind)
        if plural is None:
            raise ClusterError(f"A {kind} ({api_version}) is needed, which this cluster does not serve.")
        return Resource(api_version, plural)

    async def missing(self, wanted: Iterable[Permission], namespace: str | None) -> list[Permission]:
        """Those of the permissions that we lack."""
        # One rules review lists most of what is granted. Only an access review proves that something is not.
        doubtful = [permission for permission in wanted if not await self._listed(permission, namespace)]
        return [permission for permission in doubtful if not await self._allowed(permission, namespace)]

    async def _listed(self, permission: Permission, namespace: str | None) -> bool:
        if namespace is None:
            return False
        if namespace not in self._rules:
            review = await self._review("SelfSubjectRulesReview", {"namespace": namespace})
            self._rules[namespace] = review.get("resourceRules") or []
        return any(_grants(rule, permission) for rule in self._rules[namespace])

    async def _allowed(self, permission: Permission, namespace: str | None) -> bool:
        verb, resource = permission
        plural, _, subresource = resource.plural.partition("/")
        attributes = {
            "namespace": namespace,
            "verb": verb,
            "group": resource.group,
            "resource": plural,
            "subresource": subresource,
        }
        review = await self._review("SelfSubjectAccessReview", {"resourceAttributes": attributes})
        return bool(review.get("allowed"))

    async def _review(self, kind: str, spec: Json) -> Json:
        body = {"apiVersion": _REVIEWS, "kind": kind, "spec": spec}
        review = await self._client.create(Resource(_REVIEWS, f"{kind.lower()}s"), body)
        status: Json = review["status"]
        return status


def _grants(rule: Json, permission: Permission) -> bool:
    """Whether this RBAC rule grants the permission for objects of any name."""
    if rule.get("resourceNames"):
        return False
    verb, resource = permission

    def lists(field: str, value: str) -> bool:
        listed = rule.get(field, ())
        return value in listed or "*" in listed

    return lists("verbs", verb) and lists("apiGroups", resource.group) and lists("resources", resource.plural)
