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


class HttpTransport:
    def __init__(self, config: ClusterConfig) -> None:
        self.config = config
        self.login = Login(config)
        self.cluster_exists = False
        """It has answered, or the caller knows of an object there. Then an outage is waited out."""
        # A lasting stream always needs a new connection, and is in no hurry: its lines wait in the log.
        self._opening = {False: asyncio.Semaphore(8), True: asyncio.Semaphore(2)}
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
        slots, silence = self._opening[lasting], STREAM_SILENCE if lasting else None
        await slots.acquire()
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
                    text = await response.text(errors="replace")
                    wait = response.headers.get("Retry-After", "")
                    refusal = from_response(response.status, text, wait, action, self.config.source)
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
            # A response error's text includes the request, and so the token.
            detail = type(error).__name__ if isinstance(error, aiohttp.ClientResponseError) else error
            raise ApiError(
                f"Cannot reach the cluster at {credentials.host} ({self.config.source}) to {action}: "
                f"{str(detail) or 'no answer'}"
            ) from None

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
