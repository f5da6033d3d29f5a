"""HTTP to one API server: credentials, retries and errors that say what to do.

Objects are plain dicts. The generated client's models cost more to build than all the rest of supervising.
"""

import asyncio
import contextlib
import json
import logging
import random
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import aiohttp
import msgspec
import tenacity

from airflow_mpi_provider.backends.kubernetes.credentials import ClusterConfig, Credentials, log_in
from airflow_mpi_provider.backends.kubernetes.exec_plugin import PluginError
from airflow_mpi_provider.backends.kubernetes.resources import Resource
from airflow_mpi_provider.exceptions import ClusterError

Json = dict[str, Any]
T = TypeVar("T")

PATIENCE = 300.0
"""Seconds for which a request is repeated through an outage of a cluster that is known to exist."""
FIRST_CONTACT_PATIENCE = 8.0
_REFUSALS = 4
"""How often 403 is repeated, over some five seconds: a restarting API server briefly refuses everyone."""
REQUEST_TIMEOUT = 30.0
STREAM_SILENCE = 600.0
"""Seconds after which a quiet stream is given up, in case it died unnoticed by TCP keepalive."""
_CONCURRENCY = 16
_OPENING_SECONDS = 1.0
"""How long a stream that does not open may keep others from trying."""
_PAGE = 200
_RENEW_EARLY = 10.0
_BETWEEN_LOGINS = 1.0
"""Seconds for which even a failed or refused login stands, so that a thousand jobs share one plugin run."""
_TLS_BUFFER = 16 * 1024
_VERBS = {"GET": "get", "POST": "create", "PATCH": "patch", "DELETE": "delete"}

log = logging.getLogger(__name__)


class ApiError(ClusterError):
    """A request that failed; ``status`` is 0 if no answer came."""

    def __init__(self, message: str, status: int = 0, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after

    @property
    def transient(self) -> bool:
        return self.status in (0, 401, 408, 429) or self.status >= 500


class Page(msgspec.Struct):
    """Part of a list. Its items stay text, so that a reader need never hold more than one in full."""

    metadata: Json
    items: list[msgspec.Raw] | None = None


_decode_page = msgspec.json.Decoder(Page).decode


def backoff(failures: int, error: BaseException | None = None) -> float:
    """Seconds to wait after that many failures in a row, spread so that clients do not return as one."""
    asked = error.retry_after if isinstance(error, ApiError) else 0
    return asked + min(5.0, 0.2 * 2.0 ** min(failures, 8)) * random.uniform(0.5, 1)


def _failure(state: tenacity.RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


class Login:
    """The current credentials. All requests that need new ones wait for the same login."""

    def __init__(self, config: ClusterConfig) -> None:
        self._config = config
        self._login: asyncio.Future[Credentials] | None = None
        self._valid: Credentials | None = None
        self._ended_at = 0.0

    async def credentials(self) -> Credentials:
        if self._valid and time.time() < self._valid.expires_at - _RENEW_EARLY:
            return self._valid
        if self._login is None or (
            self._login.done() and time.monotonic() > self._ended_at + _BETWEEN_LOGINS
        ):
            self._login = asyncio.create_task(self._log_in())
            # Its error is for the requests that wait, and they may all have been cancelled.
            self._login.add_done_callback(lambda login: login.cancelled() or login.exception())
        try:
            return await asyncio.shield(self._login)
        except PluginError as error:
            raise ApiError(str(error)) from None

    def discard(self, credentials: Credentials) -> None:
        if self._valid is credentials:
            self._valid = None

    async def _log_in(self) -> Credentials:
        try:
            self._valid = await asyncio.to_thread(log_in, self._config)
            return self._valid
        finally:
            self._ended_at = time.monotonic()


class Client:
    def __init__(self, config: ClusterConfig) -> None:
        self.config = config
        self.reached = False
        """Whether the cluster is known to exist, which makes an outage worth waiting out."""
        self.background = asyncio.Semaphore(_CONCURRENCY // 4)
        """For requests that can wait, so that they leave room for those that cannot."""
        self._login = Login(config)
        self._turn = asyncio.Semaphore(_CONCURRENCY)
        # A lasting stream always needs a new connection, and is in no hurry: its lines wait in the log.
        self._opening = {False: asyncio.Semaphore(_CONCURRENCY // 2), True: asyncio.Semaphore(2)}
        self._skew = 0.0
        connector = aiohttp.TCPConnector(limit=0, socket_factory=self._socket)
        self._session = aiohttp.ClientSession(
            connector=connector, headers={"User-Agent": "airflow-mpi-provider"}
        )

    async def close(self) -> None:
        await self._session.close()

    def now(self) -> float:
        """The time on the API server's clock."""
        return time.time() + self._skew

    async def credentials(self) -> Credentials:
        return await self._retried(self._login.credentials)

    async def get(self, resource: Resource, namespace: str, name: str) -> Json | None:
        with absent_is_fine():
            return await self.call("GET", resource, namespace, name)
        return None

    async def pages(self, resource: Resource, namespace: str | None, **params: str) -> AsyncIterator[Page]:
        path, action = resource.path(namespace), describe("list", resource, namespace)
        more = {"limit": str(_PAGE)}
        while more:
            page = await self._ask("GET", path, action, params | more, None, _decode_page)
            yield page
            token = page.metadata.get("continue")
            more = more | {"continue": token} if token else {}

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
        body = change | {"metadata": change.get("metadata", {}) | {"uid": uid}}
        try:
            await self.call("PATCH", resource, namespace, name, body=body)
        except ApiError as error:
            replaced = "metadata.uid" in str(error) or "UID in precondition" in str(error)
            if error.status != 404 and not replaced:
                raise

    async def delete(self, resource: Resource, namespace: str, name: str, uid: str) -> None:
        """Delete the object with that UID, if it still exists, and all that it owns."""
        options = {"preconditions": {"uid": uid}, "propagationPolicy": "Background"}
        with absent_is_fine(409):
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
        return await self.request(method, resource.path(namespace, name), action, params=params, body=body)

    async def request(
        self,
        method: str,
        path: str,
        action: str,
        *,
        params: Mapping[str, str] | None = None,
        body: Json | None = None,
    ) -> Json:
        """One request, repeated while its failure may pass."""
        reply: Json = await self._ask(method, path, action, params, body, msgspec.json.decode)
        return reply

    async def _ask(
        self,
        method: str,
        path: str,
        action: str,
        params: Mapping[str, str] | None,
        body: Json | None,
        decode: Callable[[bytes], T],
    ) -> T:
        async def once() -> T:
            async with self._turn, self.open(method, path, action, params, body) as response:
                return decode(await response.read())

        return await self._retried(once)

    async def _retried(self, once: Callable[[], Awaitable[T]]) -> T:
        refusals, mentioned = 0, False

        def mention(state: tenacity.RetryCallState) -> None:
            nonlocal mentioned
            if not mentioned and (state.seconds_since_start or 0) > FIRST_CONTACT_PATIENCE:
                mentioned = True
                log.warning("%s Trying again for up to %d minutes.", _failure(state), PATIENCE // 60)

        def worth_repeating(state: tenacity.RetryCallState) -> bool:
            nonlocal refusals
            error = _failure(state)
            if not isinstance(error, ApiError):
                return False
            if error.status == 403:
                refusals += 1
                return refusals <= _REFUSALS
            patience = PATIENCE if self.reached or error.status == 429 else FIRST_CONTACT_PATIENCE
            return error.transient and (state.seconds_since_start or 0) < patience

        retrying = tenacity.AsyncRetrying(
            retry=worth_repeating,
            wait=lambda state: backoff(state.attempt_number, _failure(state)),
            before_sleep=mention,
            reraise=True,
        )
        async for attempt in retrying:
            with attempt:
                reply = await once()
        return reply

    @contextlib.asynccontextmanager
    async def stream(
        self, path: str, action: str, params: Mapping[str, str], *, lasting: bool
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Like `open`, but few at a time: a thousand TLS handshakes at once would stall the event loop."""
        turn, silence = self._opening[lasting], STREAM_SILENCE if lasting else None
        await turn.acquire()
        opened: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        opened.add_done_callback(lambda _: turn.release())
        overdue = asyncio.get_running_loop().call_later(_OPENING_SECONDS, opened.cancel)
        try:
            async with self.open("GET", path, action, params, silence=silence) as response:
                opened.cancel()
                if lasting:
                    _shrink_tls_buffer(response)
                yield response
        finally:
            opened.cancel()
            overdue.cancel()

    @contextlib.asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        action: str,
        params: Mapping[str, str] | None = None,
        body: Json | None = None,
        *,
        silence: float | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """One try at a request, given up after ``silence`` seconds without a byte.

        :raises ApiError: also for a failure while the caller reads the response.
        """
        credentials = await self._login.credentials()
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        try:
            async with self._session.request(
                method,
                credentials.host + path,
                params=params,
                data=None if body is None else json.dumps(body),
                headers=[("Content-Type", content_type), *credentials.headers],
                ssl=credentials.tls,
                server_hostname=credentials.server_name,
                proxy=credentials.proxy,
                timeout=aiohttp.ClientTimeout(connect=10, sock_read=silence or REQUEST_TIMEOUT),
            ) as response:
                if response.status >= 400:
                    refusal = await self._refusal(response, action)
                    if refusal.status == 401:
                        self._login.discard(credentials)
                    raise refusal
                self.reached = True
                self._set_clock(response)
                yield response
        except (aiohttp.ClientError, OSError, asyncio.TimeoutError, msgspec.DecodeError) as error:
            if credentials.has_certificate:
                # A server that refuses a certificate may simply close the connection.
                self._login.discard(credentials)
            # A response error's text includes the request, and so the token.
            detail = type(error).__name__ if isinstance(error, aiohttp.ClientResponseError) else error
            raise ApiError(
                f"Cannot reach the cluster at {credentials.host} ({self.config.source}) to {action}: "
                f"{str(detail) or 'no answer'}"
            ) from None

    async def _refusal(self, response: aiohttp.ClientResponse, action: str) -> ApiError:
        text = await response.text(errors="replace")
        with contextlib.suppress(ValueError, KeyError, TypeError):
            text = json.loads(text)["message"]
        # A server that allows anonymous requests answers 403 to one that has no credentials it knows.
        status = 401 if response.status == 403 and 'User "system:anonymous"' in text else response.status
        if status == 401:
            message = f"The cluster does not accept the credentials of {self.config.source}. Renew them."
        elif response.status == 403 and "cannot " in text:
            message = f"Not allowed to {action}. Grant that to the user of {self.config.source}. ({text})"
        else:
            message = f"The cluster answered {response.status} when asked to {action}: {text[:2000]}"
        wait = response.headers.get("Retry-After", "")
        return ApiError(message, status, float(wait) if wait.isdigit() else 0)

    def _set_clock(self, response: aiohttp.ClientResponse) -> None:
        if date := response.headers.get("Date"):
            skew = parsedate_to_datetime(date).timestamp() + 0.5 - time.time()
            # The header has whole seconds and arrives late, so a small difference means nothing.
            self._skew = skew if abs(skew) > 5 else 0

    def _socket(self, address: aiohttp.AddrInfoType) -> socket.socket:
        connection = socket.socket(*address[:3])
        if not self.config.disable_tcp_keepalive:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)):
                if hasattr(socket, option):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
        return connection


def _shrink_tls_buffer(response: aiohttp.ClientResponse) -> None:
    """asyncio gives each TLS connection 256 kB, two thirds of a waiting job's memory, and has no setting."""
    transport = response.connection and response.connection.transport
    if protocol := getattr(transport, "_ssl_protocol", None):
        # It makes a new buffer when it finds this one too small.
        protocol.max_size, protocol._ssl_buffer = _TLS_BUFFER, bytearray()
        protocol._ssl_buffer_view = memoryview(protocol._ssl_buffer)


def describe(verb: str, resource: Resource, namespace: str | None) -> str:
    return f"{verb} {resource}" + (f" in namespace {namespace}" if namespace else "")


@contextlib.contextmanager
def absent_is_fine(*other_statuses: int) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status not in (404, *other_statuses):
            raise
