"""One list and watch of a resource, shared by every job that needs it."""

import asyncio
import contextvars
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import msgspec
from typing_extensions import Self

from airflow_mpi_provider.backends.kubernetes.client import ApiError, Client, Json, backoff, describe
from airflow_mpi_provider.backends.kubernetes.resources import Resource
from airflow_mpi_provider.exceptions import ClusterError

WATCH_SECONDS = 45
"""The server is asked to end each watch after this long, so a connection that stays silent is a dead one."""

_WAKE_AT_ONCE = 1
"""Jobs woken in one pass of the event loop, which all of a triggerer's triggers share."""
_DECODE_AT_ONCE = 50

log = logging.getLogger(__name__)


class Watched(Protocol):
    def vanished(self, now: float) -> Self: ...

    def following(self, earlier: Self | None) -> Self: ...


T = TypeVar("T", bound=Watched)


@dataclass(frozen=True)
class Query(Generic[T]):
    """What to watch, and how to file it under jobs' names. Equal queries share a watch."""

    resource: Resource
    namespace: str
    labels: str
    fields: str
    owner: Callable[[Json], str | None] = field(compare=False)
    decode: Callable[[Json], T | None] = field(compare=False)

    @property
    def params(self) -> dict[str, str]:
        selectors = {"labelSelector": self.labels, "fieldSelector": self.fields}
        return {name: value for name, value in selectors.items() if value}


class Watch(Generic[T]):
    def __init__(self, client: Client, query: Query[T]) -> None:
        self.synced = False
        self.error: ClusterError | None = None
        self.failing_since = 0.0
        self.status_written_at = 0.0
        """When the conditions of any of the objects last changed."""
        self._client, self.query = client, query
        self._objects: dict[str, dict[str, T]] = {}
        # What was last seen of deleted objects, for as long as someone listens: an evicted pod is soon gone.
        self._vanished: dict[str, dict[str, T]] = {}
        self._listeners: dict[str, list[Callable[[], None]]] = {}
        self._due: OrderedDict[str, None] = OrderedDict()
        # An empty context, or Airflow would file the watch's log lines under the first trigger to need it.
        self._task = contextvars.Context().run(asyncio.create_task, self._run())

    def listen(self, job: str, changed: Callable[[], None]) -> None:
        self._listeners.setdefault(job, []).append(changed)

    def leave(self, job: str, changed: Callable[[], None]) -> bool:
        """Stop listening. Return whether that ended the watch."""
        self._listeners[job].remove(changed)
        if not self._listeners[job]:
            del self._listeners[job]
            self._vanished.pop(job, None)
        if not self._listeners:
            self._task.cancel()
        return not self._listeners

    def of(self, job: str) -> tuple[T, ...]:
        return (*self._objects.get(job, {}).values(), *self._vanished.get(job, {}).values())

    async def _run(self) -> None:
        version, failures = None, 0
        while True:
            began = time.monotonic()
            try:
                version = version or await self._list()
                version = await self._follow(version)
                # Something that closes every watch at once must not be hammered.
                failures = 0 if time.monotonic() - began > 1 else failures + 1
            except Exception as error:
                failures = failures + 1 if time.monotonic() - began < WATCH_SECONDS else 1
                if not isinstance(error, ApiError) or error.status == 410:
                    version = None
                if not (isinstance(error, ApiError) and error.status == 410):
                    self._set_error(error if isinstance(error, ClusterError) else ClusterError(repr(error)))
            if failures:
                await asyncio.sleep(backoff(failures, self.error))

    async def _list(self) -> str:
        query = self.query
        listed: dict[str, dict[str, T]] = {}
        async for page in self._client.pages(query.resource, query.namespace, **query.params):
            for number, item in enumerate(page.items or (), 1):
                if number % _DECODE_AT_ONCE == 0:
                    await asyncio.sleep(0)
                raw = msgspec.json.decode(item)
                if filed := self._file(raw):
                    listed.setdefault(filed[0], {})[raw["metadata"]["uid"]] = filed[1]
            version: str = page.metadata["resourceVersion"]
        for job in self._listeners:
            for uid, value in self._objects.get(job, {}).items():
                if uid not in listed.get(job, {}):
                    self._bury(job, uid, value)
        self._objects, self.synced = listed, True
        self._notify(self._listeners)
        return version

    async def _follow(self, version: str) -> str:
        """Apply changes until the server ends the watch, and return the version reached."""
        query = self.query
        params = query.params | {
            "watch": "true",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(WATCH_SECONDS),
        }
        action = describe("watch", query.resource, query.namespace)
        path = query.resource.path(query.namespace)
        rest, reached = b"", version
        try:
            async with self._client.open(
                "GET", path, action, params, silence=WATCH_SECONDS * 1.2
            ) as response:
                self._set_error(None)
                async for chunk in response.content.iter_any():
                    *lines, rest = (rest + chunk).split(b"\n")
                    for line in lines:
                        reached = self._apply(msgspec.json.decode(line))
                    await asyncio.sleep(0)
        except ApiError as error:
            # Going back to an older version would replay changes, so the next try must start from here.
            if reached == version or error.status:
                raise
        return reached

    def _apply(self, change: dict[str, Any]) -> str:
        raw = change["object"]
        if change["type"] == "ERROR":
            raise ApiError(f"The watch of {self.query.resource} ended: {raw.get('message')}", raw["code"])
        if change["type"] != "BOOKMARK" and (filed := self._file(raw)):
            (job, value), uid = filed, raw["metadata"]["uid"]
            objects = self._objects.setdefault(job, {})
            if change["type"] == "DELETED":
                objects.pop(uid, None)
                self._bury(job, uid, value)
                if not objects:
                    del self._objects[job]
            else:
                conditions = getattr(value, "conditions", ())
                if conditions != getattr(objects.get(uid), "conditions", ()):
                    self.status_written_at = self._client.now()
                objects[uid] = value
            self._notify([job])
        version: str = raw["metadata"]["resourceVersion"]
        return version

    def _file(self, raw: Json) -> tuple[str, T] | None:
        try:
            job = self.query.owner(raw)
            value = self.query.decode(raw) if job else None
        except (ValueError, KeyError, TypeError):
            # One damaged object must not blind us to all the others.
            log.warning("Ignoring unreadable %s %s", self.query.resource, raw["metadata"]["name"])
            return None
        if not job or value is None:
            return None
        return job, value.following(self._objects.get(job, {}).get(raw["metadata"]["uid"]))

    def _bury(self, job: str, uid: str, value: T) -> None:
        if job in self._listeners:
            self._vanished.setdefault(job, {})[uid] = value.vanished(self._client.now())

    def _set_error(self, error: ClusterError | None) -> None:
        if error and not self.error:
            self.failing_since = time.monotonic()
        changed = bool(error or self.error)
        self.error = error
        if changed:
            self._notify(self._listeners)

    def _notify(self, jobs: Iterable[str]) -> None:
        idle = not self._due
        self._due.update((job, None) for job in jobs if job in self._listeners)
        if idle and self._due:
            asyncio.get_running_loop().call_soon(self._wake_some)

    def _wake_some(self) -> None:
        for _ in range(min(_WAKE_AT_ONCE, len(self._due))):
            for changed in self._listeners.get(self._due.popitem(last=False)[0], ()):
                changed()
        if self._due:
            asyncio.get_running_loop().call_soon(self._wake_some)
