"""One list and watch of a resource, shared by all its listeners."""

import asyncio
import contextvars
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar, cast

import msgspec
from typing_extensions import Self

from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.kubernetes.client.client import Client
from airflow_mpi_provider.kubernetes.client.errors import ApiError
from airflow_mpi_provider.kubernetes.client.resources import Json, Resource, describe
from airflow_mpi_provider.kubernetes.client.retries import backoff

WATCH_SECONDS = 45
"""The server is asked to end each watch after this long, so a connection that stays silent is a dead one."""

_NOTIFY_AT_ONCE = 1
"""How many keys have their listeners called in one pass of the event loop, which all triggers share."""
_DECODE_AT_ONCE = 50
"""How many objects of a list are decoded in one pass of the event loop."""
_VERSION_EXPIRED = 410
"""The status with which the server says that it no longer has the changes since a resource version."""

log = logging.getLogger(__name__)


class Watched(Protocol):
    def as_deleted(self, now: float) -> Self: ...

    def updated_from(self, earlier: Self | None) -> Self: ...


T = TypeVar("T", bound=Watched)


@dataclass(frozen=True)
class Query(Generic[T]):
    """What to watch, and under which key listeners find each object. Equal queries share a watch."""

    resource: Resource
    namespace: str
    labels: str
    fields: str
    owner: Callable[[Json], str | None] = field(compare=False)
    decode: Callable[[Json], T | None] = field(compare=False)
    shared: Callable[[T], str | None] = field(default=lambda _: None, compare=False)
    """What an object holds for the listeners of other keys. Few objects hold anything."""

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
        self.shared: dict[str, str] = {}
        """`Query.shared` by UID, so that no listener has to go through all objects."""
        self.query = query
        self._client = client
        self._objects: dict[str, dict[str, T]] = {}
        """The objects by their key, and then by their UID."""
        self._vanished: dict[str, dict[str, T]] = {}
        """What was last seen of deleted objects, such as an evicted pod, while their key has listeners."""
        self._listeners: dict[str, list[Callable[[], None]]] = {}
        self._due: OrderedDict[str, None] = OrderedDict()
        """The keys whose listeners have yet to be called."""
        # The task gets an empty context. Otherwise Airflow would put its log lines into the first trigger's.
        self._task = contextvars.Context().run(asyncio.create_task, self._run())

    def listen(self, key: str, changed: Callable[[], None]) -> None:
        self._listeners.setdefault(key, []).append(changed)

    def leave(self, key: str, changed: Callable[[], None]) -> bool:
        """Stop listening. Return whether that ended the watch."""
        self._listeners[key].remove(changed)
        if not self._listeners[key]:
            del self._listeners[key]
            self._vanished.pop(key, None)
        if not self._listeners:
            self._task.cancel()
        return not self._listeners

    def of(self, key: str) -> tuple[T, ...]:
        return (*self._objects.get(key, {}).values(), *self._vanished.get(key, {}).values())

    async def _run(self) -> None:
        version: str | None = None
        failures = 0
        while True:
            began = time.monotonic()
            try:
                if not version:
                    version = await self._list()
                version = await self._follow(version)
            except Exception as error:
                if time.monotonic() - began >= WATCH_SECONDS:
                    failures = 0
                failures += 1
                if not isinstance(error, ApiError):
                    version = None
                    self._set_error(error if isinstance(error, ClusterError) else ClusterError(repr(error)))
                elif error.status == _VERSION_EXPIRED:
                    version = None
                else:
                    self._set_error(error)
            else:
                # A proxy that closes every watch at once must not get requests without a pause.
                ended_at_once = time.monotonic() - began <= 1
                failures = failures + 1 if ended_at_once else 0
            if failures:
                await asyncio.sleep(backoff(failures, self.error))

    async def _list(self) -> str:
        """Read all objects, and return their resource version."""
        query = self.query
        listed: dict[str, dict[str, T]] = {}
        async for page in self._client.pages(query.resource, query.namespace, **query.params):
            for number, item in enumerate(page.items or (), 1):
                if number % _DECODE_AT_ONCE == 0:
                    await asyncio.sleep(0)
                raw = msgspec.json.decode(item)
                if decoded := self._decode(raw):
                    key, value = decoded
                    listed.setdefault(key, {})[raw["metadata"]["uid"]] = value
            version: str = page.metadata["resourceVersion"]
        self._replace_all(listed)
        return version

    def _replace_all(self, listed: dict[str, dict[str, T]]) -> None:
        for key in self._listeners:
            for uid, value in self._objects.get(key, {}).items():
                if uid not in listed.get(key, {}):
                    self._remember_deleted(key, uid, value)
        self._objects = listed
        self.shared = {}
        for objects in listed.values():
            for uid, value in objects.items():
                if text := self.query.shared(value):
                    self.shared[uid] = text
        self.synced = True
        self._notify(self._listeners)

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
        partial_line = b""
        reached = version
        try:
            async with self._client.http.open(
                "GET", path, action, params, silence=WATCH_SECONDS * 1.2
            ) as response:
                self._set_error(None)
                async for chunk in response.content.iter_any():
                    *lines, partial_line = (partial_line + chunk).split(b"\n")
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
        if change["type"] != "BOOKMARK" and (decoded := self._decode(raw)):
            key, value = decoded
            uid = raw["metadata"]["uid"]
            if change["type"] == "DELETED":
                self._remove(key, uid, value)
            else:
                self._store(key, uid, value)
            self._notify([key])
        return cast(str, raw["metadata"]["resourceVersion"])

    def _store(self, key: str, uid: str, value: T) -> None:
        objects = self._objects.setdefault(key, {})
        earlier = objects.get(uid)
        if getattr(value, "conditions", ()) != getattr(earlier, "conditions", ()):
            self.status_written_at = self._client.now()
        objects[uid] = value
        self.shared.pop(uid, None)
        if text := self.query.shared(value):
            self.shared[uid] = text

    def _remove(self, key: str, uid: str, value: T) -> None:
        objects = self._objects.get(key, {})
        objects.pop(uid, None)
        if not objects:
            self._objects.pop(key, None)
        self.shared.pop(uid, None)
        self._remember_deleted(key, uid, value)

    def _decode(self, raw: Json) -> tuple[str, T] | None:
        try:
            key = self.query.owner(raw)
            value = self.query.decode(raw) if key else None
        except (ValueError, KeyError, TypeError):
            # One damaged object must not hide the others.
            log.warning("Ignoring unreadable %s %s", self.query.resource, raw["metadata"]["name"])
            return None
        if not key or value is None:
            return None
        earlier = self._objects.get(key, {}).get(raw["metadata"]["uid"])
        return key, value.updated_from(earlier)

    def _remember_deleted(self, key: str, uid: str, value: T) -> None:
        if key in self._listeners:
            self._vanished.setdefault(key, {})[uid] = value.as_deleted(self._client.now())

    def _set_error(self, error: ClusterError | None) -> None:
        if error and not self.error:
            self.failing_since = time.monotonic()
        changed = bool(error or self.error)
        self.error = error
        if changed:
            self._notify(self._listeners)

    def _notify(self, keys: Iterable[str]) -> None:
        idle = not self._due
        self._due.update((key, None) for key in keys if key in self._listeners)
        if idle and self._due:
            asyncio.get_running_loop().call_soon(self._call_listeners)

    def _call_listeners(self) -> None:
        for _turn in range(min(_NOTIFY_AT_ONCE, len(self._due))):
            key, _ = self._due.popitem(last=False)
            for changed in self._listeners.get(key, ()):
                changed()
        if self._due:
            asyncio.get_running_loop().call_soon(self._call_listeners)
