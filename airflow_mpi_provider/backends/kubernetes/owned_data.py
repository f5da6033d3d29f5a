"""Removing our owner references from objects that may hold data.

The first release made its jobs the owners of every object beside a manifest, so that the garbage collector
deletes a claim together with them. Such a job does not record what it owns: its claims are found by the names
that its pods mount, and anything else by listing what has our label.
"""

import asyncio
import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from airflow_mpi_provider import _python
from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.kube.client import Client
from airflow_mpi_provider.kube.discovery import Discovery
from airflow_mpi_provider.kube.errors import ApiError
from airflow_mpi_provider.kube.resources import CLAIMS, Json, Resource
from airflow_mpi_provider.lifecycle.snapshot import JobObject
from airflow_mpi_provider.render.plan import only_configures
from airflow_mpi_provider.state import tracking
from airflow_mpi_provider.state.status import JobRef

_LISTING_SECONDS = 10.0
"""An API group whose own server is down must not keep a job from being deleted."""
_CLOCK_ERROR = 10.0

log = logging.getLogger(__name__)


@dataclass
class Searches:
    """When each namespace was last searched through one client."""

    started_at: dict[str, float] = field(default_factory=dict)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class OwnedData:
    def __init__(self, client: Client, discovery: Discovery, searches: Searches) -> None:
        self._client, self._discovery, self._searches = client, discovery, searches
        self.released: set[str] = set()
        """The UIDs of the jobs that are known to own no data."""
        self._claims_seen: set[tuple[str, str]] = set()

    async def release(self, ref: JobRef, jobs: Sequence[JobObject], *, search: bool) -> None:
        """Disown the claims that a job mounts and, with ``search``, all else that we may list.

        :param jobs: the job's root and children.
        """
        root = next((job for job in jobs if job.uid == ref.uid), None)
        if root is None or ref.uid in self.released:
            return
        if root.may_own_data:
            names = {name for job in jobs for name in job.claims}
            await self._release_claims(ref, names)
            if not search:
                return
            await self._search(ref.namespace, math.inf if root.incomplete else root.created_at)
        self.released.add(ref.uid)

    async def try_release(self, ref: JobRef, jobs: Sequence[JobObject], *, search: bool) -> None:
        """Like `release`, for a caller that is not about to delete the job."""
        try:
            await self.release(ref, jobs, search=search)
        except ClusterError as error:
            log.warning("Job %s may still own data that would be deleted with it. %s", ref.name, error)

    async def release_named(self, manifests: Iterable[Json]) -> None:
        for manifest in manifests:
            resource, metadata = await self._discovery.resource_of(manifest), manifest["metadata"]
            await self._release_object(resource, metadata["namespace"], metadata["name"])

    async def _release_object(self, resource: Resource, namespace: str, name: str) -> None:
        await disown(self._client, resource, await self._client.get(resource, namespace, name))

    async def _release_claims(self, ref: JobRef, names: set[str]) -> None:
        for name in names:
            if (ref.uid, name) not in self._claims_seen:
                if not await self._discovery.missing([("get", CLAIMS)], ref.namespace):
                    await self._release_object(CLAIMS, ref.namespace, name)
                self._claims_seen.add((ref.uid, name))

    async def _search(self, namespace: str, created_at: float) -> None:
        async with self._searches.lock:
            if self._searches.started_at.get(namespace, 0) > created_at + _CLOCK_ERROR:
                return
            started_at = self._client.now()
            # Claims come first, and are not given up after a while as other kinds are.
            await self._disown_all(await self._labelled(CLAIMS, namespace))
            versions = await self._discovery.preferred_versions()
            for found in await asyncio.gather(*(self._of_version(each, namespace) for each in versions)):
                await self._disown_all(found)
            self._searches.started_at[namespace] = started_at

    async def _disown_all(self, found: Iterable[tuple[Resource, Json]]) -> None:
        for resource, raw in found:
            await disown(self._client, resource, raw)

    async def _of_version(self, api_version: str, namespace: str) -> list[tuple[Resource, Json]]:
        found = []
        try:
            async with _python.timeout(_LISTING_SECONDS):
                for kind, resource in (await self._discovery.listable(api_version)).items():
                    if resource != CLAIMS and not only_configures(api_version, kind):
                        found += await self._labelled(resource, namespace)
        except (ClusterError, asyncio.TimeoutError):
            log.warning("Could not look in %s for objects that jobs in %s own.", api_version, namespace)
        return found

    async def _labelled(self, resource: Resource, namespace: str) -> list[tuple[Resource, Json]]:
        if await self._discovery.missing([("list", resource)], namespace):
            return []
        found = await self._client.items(resource, namespace, labelSelector=tracking.SHARED)
        return [(resource, raw) for raw in found]


async def disown(client: Client, resource: Resource, raw: Json | None) -> None:
    """Remove all of our jobs from the object's owners, and the label that would let one own it again."""
    while raw and tracking.SHARED in raw["metadata"].get("labels", {}):
        metadata = raw["metadata"]
        owners = metadata.get("ownerReferences", ())
        others = [owner for owner in owners if not tracking.NAME_PATTERN.match(owner["name"])]
        if len(others) == len(owners):
            return  # A controller copied the label, as from a Service to its Endpoints.
        change = {
            "resourceVersion": metadata["resourceVersion"],
            "labels": {tracking.SHARED: None},
            "ownerReferences": others or None,
        }
        try:
            await client.call(
                "PATCH", resource, metadata["namespace"], metadata["name"], body={"metadata": change}
            )
        except ApiError as error:
            if error.status not in (404, 409):
                raise
            raw = await client.get(resource, metadata["namespace"], metadata["name"])
        else:
            return
