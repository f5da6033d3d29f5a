"""Requests for Kubernetes objects, which are repeated after a transient failure.

Objects are plain dicts. The generated client's models take longer to build than all else that we do.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, cast

import msgspec

from airflow_mpi_provider.kubernetes.client.credentials import ClusterConfig, Credentials
from airflow_mpi_provider.kubernetes.client.errors import ApiError, ignore_not_found
from airflow_mpi_provider.kubernetes.client.http import HttpTransport
from airflow_mpi_provider.kubernetes.client.resources import Json, Resource, describe
from airflow_mpi_provider.kubernetes.client.retries import retried

_CONCURRENCY = 16
_PAGE = 200
_VERBS = {"GET": "get", "POST": "create", "PATCH": "patch", "DELETE": "delete"}


class Page(msgspec.Struct):
    """Part of a list. Its items stay text, so that a reader need never hold more than one in full."""

    metadata: Json
    items: list[msgspec.Raw] | None = None


_decode_page = msgspec.json.Decoder(Page).decode


class Client:
    def __init__(self, config: ClusterConfig) -> None:
        self.config = config
        self.http = HttpTransport(config)
        self.background = asyncio.Semaphore(_CONCURRENCY // 4)
        """Requests that can wait take this first, so that they leave room for urgent ones."""
        self._slots = asyncio.Semaphore(_CONCURRENCY)

    async def close(self) -> None:
        await self.http.close()

    def now(self) -> float:
        """The time on the API server's clock."""
        return self.http.now()

    async def credentials(self) -> Credentials:
        return await retried(self.http.login.credentials, lambda: self.http.cluster_exists)

    async def get(self, resource: Resource, namespace: str, name: str) -> Json | None:
        with ignore_not_found():
            return await self.call("GET", resource, namespace, name)
        return None

    async def pages(self, resource: Resource, namespace: str | None, **params: str) -> AsyncIterator[Page]:
        path = resource.path(namespace)
        action = describe("list", resource, namespace)
        query = params | {"limit": str(_PAGE)}
        while True:
            page = await self.request("GET", path, action, query, decode=_decode_page)
            yield page
            token = page.metadata.get("continue")
            if not token:
                return
            query = query | {"continue": token}

    async def items(self, resource: Resource, namespace: str | None, **params: str) -> list[Json]:
        pages = self.pages(resource, namespace, **params)
        return [msgspec.json.decode(item) async for page in pages for item in page.items or ()]

    async def create(self, resource: Resource, manifest: Json) -> Json:
        namespace = manifest.get("metadata", {}).get("namespace")
        return await self.call(
            "POST", resource, namespace, params={"fieldValidation": "Strict"}, body=manifest
        )

    async def patch(self, resource: Resource, namespace: str, name: str, uid: str, change: Json) -> None:
        """Merge the change into the object with that UID, if it still exists."""
        metadata = change.get("metadata", {}) | {"uid": uid}
        body = change | {"metadata": metadata}
        try:
            await self.call("PATCH", resource, namespace, name, body=body)
        except ApiError as error:
            replaced = "metadata.uid" in str(error) or "UID in precondition" in str(error)
            if error.status != 404 and not replaced:
                raise

    async def delete(
        self, resource: Resource, namespace: str, name: str, uid: str, *, grace_seconds: int | None = None
    ) -> None:
        """Delete the object with that UID, if it still exists, and all that it owns."""
        options: Json = {"preconditions": {"uid": uid}, "propagationPolicy": "Background"}
        if grace_seconds is not None:
            options["gracePeriodSeconds"] = grace_seconds
        with ignore_not_found(409):
            await self.call("DELETE", resource, namespace, name, body=options)

    async def call(
        self,
        method: str,
        resource: Resource,
        namespace: str | None,
        name: str | None = None,
        *,
        params: Mapping[str, str] | None = None,
        body: Json | None = None,
    ) -> Json:
        verb = "list" if method == "GET" and name is None else _VERBS[method]
        action = describe(verb, resource, namespace)
        return cast(Json, await self.request(method, resource.path(namespace, name), action, params, body))

    async def request(
        self,
        method: str,
        path: str,
        action: str,
        params: Mapping[str, str] | None = None,
        body: Json | None = None,
        decode: Callable[[bytes], Any] = msgspec.json.decode,
    ) -> Any:
        """One request, which is repeated after a transient failure."""

        async def once() -> Any:
            async with self._slots, self.http.open(method, path, action, params, body) as response:
                return decode(await response.read())

        return await retried(once, lambda: self.http.cluster_exists)
