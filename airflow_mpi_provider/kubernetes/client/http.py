"""HTTP to one API server: connections, single tries at a request, and the server's clock."""

import asyncio
import contextlib
import json
import socket
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from email.utils import parsedate_to_datetime

import aiohttp
import msgspec

from airflow_mpi_provider.kubernetes.client.credentials import ClusterConfig, Credentials, log_in
from airflow_mpi_provider.kubernetes.client.errors import ApiError, from_response
from airflow_mpi_provider.kubernetes.client.exec_plugin import PluginError
from airflow_mpi_provider.kubernetes.client.resources import Json

REQUEST_TIMEOUT = 30.0
STREAM_SILENCE = 600.0
"""Seconds after which a quiet stream is given up, in case it died unnoticed by TCP keepalive."""
_OPENING_SECONDS = 1.0
"""How long a stream that does not open may keep others from trying."""
_RENEW_EARLY = 10.0
"""Seconds before its expiry at which a credential is renewed."""
_BETWEEN_LOGINS = 1.0
"""Seconds for which even a failed or refused login stands, so that many requests share one plugin run."""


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
        if self._login is None or self._is_outdated(self._login):
            self._login = asyncio.create_task(self._log_in())
            self._login.add_done_callback(_retrieve_error)
        try:
            return await asyncio.shield(self._login)
        except PluginError as error:
            raise ApiError(str(error)) from None

    def discard(self, credentials: Credentials) -> None:
        if self._valid is credentials:
            self._valid = None

    def _is_outdated(self, login: asyncio.Future[Credentials]) -> bool:
        return login.done() and time.monotonic() > self._ended_at + _BETWEEN_LOGINS

    async def _log_in(self) -> Credentials:
        try:
            self._valid = await asyncio.to_thread(log_in, self._config)
            return self._valid
        finally:
            self._ended_at = time.monotonic()


def _retrieve_error(login: asyncio.Future[Credentials]) -> None:
    """asyncio logs an error that nobody retrieves, and all requests that waited may have been cancelled."""
    if not login.cancelled():
        login.exception()


class HttpTransport:
    def __init__(self, config: ClusterConfig) -> None:
        self.config = config
        self.login = Login(config)
        self.cluster_exists = False
        """Whether the cluster has answered, or is known to hold a job. If so, an outage is waited out."""
        self._opening_short_streams = asyncio.Semaphore(8)
        # A lasting stream always needs a new connection. It can wait, since its lines stay in the log.
        self._opening_lasting_streams = asyncio.Semaphore(2)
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

    @contextlib.asynccontextmanager
    async def stream(
        self, path: str, action: str, params: Mapping[str, str], *, lasting: bool
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Like `open`, but few at a time: a thousand TLS handshakes at once would stall the event loop."""
        slots = self._opening_lasting_streams if lasting else self._opening_short_streams
        silence = STREAM_SILENCE if lasting else None
        await slots.acquire()
        # Cancelling this future releases the slot, and does so only once however often it is cancelled.
        opened: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        opened.add_done_callback(lambda _: slots.release())
        overdue = asyncio.get_running_loop().call_later(_OPENING_SECONDS, opened.cancel)
        try:
            async with self.open("GET", path, action, params, silence=silence) as response:
                opened.cancel()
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
        credentials = await self.login.credentials()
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
                        self.login.discard(credentials)
                    raise refusal
                self.cluster_exists = True
                self._set_clock(response)
                yield response
        except (aiohttp.ClientError, OSError, asyncio.TimeoutError, msgspec.DecodeError) as error:
            if credentials.has_certificate:
                # A server that refuses a certificate may simply close the connection.
                self.login.discard(credentials)
            raise ApiError(
                f"Cannot reach the cluster at {credentials.host} ({self.config.source}) to {action}: "
                f"{_describe_failure(error)}"
            ) from None

    async def _refusal(self, response: aiohttp.ClientResponse, action: str) -> ApiError:
        text = await response.text(errors="replace")
        retry_after = response.headers.get("Retry-After", "")
        return from_response(response.status, text, retry_after, action, self.config.source)

    @contextlib.asynccontextmanager
    async def channels(
        self, path: str, action: str, params: Sequence[tuple[str, str]]
    ) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        """A WebSocket whose messages start with the number of a stream, as ``kubectl exec`` uses."""
        credentials = await self.login.credentials()
        try:
            async with self._session.ws_connect(
                credentials.host + path,
                params=params,
                protocols=("v5.channel.k8s.io", "v4.channel.k8s.io"),
                headers=list(credentials.headers),
                ssl=credentials.tls,
                server_hostname=credentials.server_name,
                proxy=credentials.proxy,
                heartbeat=30,
            ) as socket:
                yield socket
        except aiohttp.WSServerHandshakeError as error:
            raise from_response(error.status, "", "", action, self.config.source) from None
        except aiohttp.ClientError as error:
            raise ApiError(
                f"Cannot reach the cluster at {credentials.host} to {action}: {type(error).__name__}"
            ) from None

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


def _describe_failure(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientResponseError):
        # The text of this error includes the request, and so the token.
        return type(error).__name__
    return str(error) or "no answer"
