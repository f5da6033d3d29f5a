"""A proxy on loopback that stands before a real API server and breaks what it is told to."""

import asyncio
import json
import re
import socket
import ssl
import struct
from base64 import b64decode, b64encode
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from threading import Thread
from typing import Any, Literal, Self, Unpack
from urllib.parse import unquote

import aiohttp
import yaml
from aiohttp import web
from yarl import URL

from sandbox.credentials import Credentials
from sandbox.layout import LOOPBACK
from sandbox.proxy_log import ScriptedLog
from sandbox.proxy_rules import Handler, Request, Rule, When

WATCH = r"[?&]watch=(true|True|1)"
LOG = r"/log(\?|$)"
"""Patterns for a rule's ``path``."""

_FORWARDED = ("Accept", "Authorization", "Content-Type", "User-Agent")
_RETURNED = ("Content-Type", "Retry-After", "Warning")


@dataclass(eq=False)
class _Stream:
    """An answer that is being sent."""

    request: web.BaseRequest
    fate: Literal["flow", "silence", "cut mid-line"] = "flow"


class _Logs(dict[str, ScriptedLog]):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop

    def __missing__(self, pod: str) -> ScriptedLog:
        # The proxy's thread and the caller's may both be first.
        return self.setdefault(pod, ScriptedLog(self._loop))


class Proxy:
    """Serves TLS from a thread of its own, inside a ``with`` block. Of matching rules, the newest applies.

    ``upstream`` is a kubeconfig with a token and an embedded certificate authority. ``kubeconfig`` is the
    same user and namespace by way of the proxy.
    """

    def __init__(self, upstream: Path, folder: Path) -> None:
        self._config = yaml.safe_load(upstream.read_text())
        self._credentials = Credentials(folder / "pki")
        self._credentials.create([LOOPBACK])
        self._listener = socket.create_server((LOOPBACK, 0))
        self.url = f"https://{LOOPBACK}:{self._listener.getsockname()[1]}"
        self.kubeconfig = self.write_kubeconfig(folder / "kubeconfig")
        self.requests: list[Request] = []
        self._rules: list[Rule] = []
        self._streams: set[_Stream] = set()
        self._tokens: Collection[str] | None = None

    def __enter__(self) -> Self:
        started: Future[None] = Future()
        self._thread = Thread(target=lambda: asyncio.run(self._serve(started)), daemon=True)
        self._thread.start()
        started.result(timeout=60)
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    def write_kubeconfig(self, path: Path, user: Mapping[str, Any] | None = None) -> Path:
        """Write a kubeconfig for the proxy, with another way to log in if given: ``{"tokenFile": …}``."""
        authority = b64encode(self._credentials.ca_file.read_bytes()).decode()
        cluster = {"server": self.url, "certificate-authority-data": authority}
        config = self._config | {"clusters": [self._config["clusters"][0] | {"cluster": cluster}]}
        if user is not None:
            config["users"] = [config["users"][0] | {"user": dict(user)}]
        path.touch(mode=0o600)
        path.write_text(yaml.safe_dump(config))
        return path

    def seen(self, method: str | None = None, path: str = "") -> list[Request]:
        """Return the matching requests so far."""
        return [request for request in self.requests if request.matches(method, path)]

    def open_streams(self, path: str = "") -> int:
        return len(self._open(path))

    def answer(self, status: int, retry_after: int | None = None, **when: Unpack[When]) -> Rule:
        """Answer with an error, without forwarding."""

        async def refuse(_: web.BaseRequest) -> web.StreamResponse:
            headers = {} if retry_after is None else {"Retry-After": str(retry_after)}
            return web.json_response(_failure(status), status=status, headers=headers)

        return self._add(refuse, when)

    def reply(self, body: object, **when: Unpack[When]) -> Rule:
        """Answer with this JSON, without forwarding."""

        async def answer(_: web.BaseRequest) -> web.StreamResponse:
            return web.json_response(body)

        return self._add(answer, when)

    def reset(self, **when: Unpack[When]) -> Rule:
        """Reset the connection, without forwarding."""

        async def drop(request: web.BaseRequest) -> web.StreamResponse:
            return _reset(request)

        return self._add(drop, when)

    def lose_reply(self, **when: Unpack[When]) -> Rule:
        """Let the server carry out the request, then reset the connection."""

        async def forward_and_drop(request: web.BaseRequest) -> web.StreamResponse:
            async with await self._ask_upstream(request):
                return _reset(request)

        return self._add(forward_and_drop, when)

    def hang(self, **when: Unpack[When]) -> Rule:
        """Take the request, and neither forward, answer nor close."""

        async def never(_: web.BaseRequest) -> web.StreamResponse:
            return await asyncio.Future[web.StreamResponse]()

        return self._add(never, when)

    def expire_watches(self, path: str = "", times: int = 1) -> Rule:
        """Cut the open watches, and send the next ones the event that their version is too old (410)."""

        async def expired(_: web.BaseRequest) -> web.StreamResponse:
            event = {"type": "ERROR", "object": _failure(410) | {"reason": "Expired"}}
            return web.Response(text=json.dumps(event) + "\n", content_type="application/json")

        watches = f"(?=.*{WATCH}).*(?:{path})"
        rule = self._add(expired, {"path": watches, "times": times})
        self.cut_streams(watches)
        return rule

    def outage(self, seconds: float | None = None) -> Rule:
        """Reset all open streams and every new request."""
        rule = self.reset(seconds=seconds)
        self.cut_streams()
        return rule

    def cut_streams(self, path: str = "", mid_line: bool = False) -> int:
        """Reset open streams now, or else part-way through the next line that they carry. Return how many."""
        streams = self._open(path)
        for stream in streams:
            if mid_line:
                stream.fate = "cut mid-line"
            else:
                stream.fate = "silence"
                self._loop.call_soon_threadsafe(_reset, stream.request)
        return len(streams)

    def silence_streams(self, path: str = "") -> int:
        """Leave open streams open, but send nothing more on them. Return how many."""
        streams = self._open(path)
        for stream in streams:
            stream.fate = "silence"
        return len(streams)

    def accept_tokens(self, *tokens: str) -> None:
        """Answer 401 to all but these tokens, which may be made up: they stand for the upstream user's."""
        self._tokens = tokens

    def script_log(self, pod: str = "[^/]+") -> ScriptedLog:
        """Serve a log in the kubelet's place, for the pods whose whole name matches."""
        log = ScriptedLog(self._loop)
        self._serve_logs(pod, lambda _: log)
        return log

    def script_logs(self) -> Mapping[str, ScriptedLog]:
        """Serve a separate log for every pod, by its name. Each is empty until written to."""
        logs = _Logs(self._loop)
        self._serve_logs("[^/]+", logs.__getitem__)
        return logs

    def _serve_logs(self, pods: str, log_of: Callable[[str], ScriptedLog]) -> None:
        async def serve(request: web.BaseRequest) -> web.StreamResponse:
            response = web.StreamResponse(headers={"Content-Type": "text/plain"})
            return await self._send(request, response, log_of(request.url.parts[-2]).read(request.query))

        # Oldest of all, so that any fault takes precedence.
        self._rules.insert(0, Rule(serve, path=f"/pods/(?:{pods}){LOG}"))

    def _add(self, handler: Handler, when: When) -> Rule:
        rule = Rule(handler, **when)
        self._rules.append(rule)
        return rule

    def _open(self, path: str) -> list[_Stream]:
        return [
            stream for stream in self._streams.copy() if re.search(path, unquote(stream.request.raw_path))
        ]

    async def _serve(self, started: Future[None]) -> None:
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        authority = b64decode(self._config["clusters"][0]["cluster"]["certificate-authority-data"]).decode()
        connector = aiohttp.TCPConnector(limit=0, ssl=ssl.create_default_context(cadata=authority))
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(self._credentials.certificate_file, self._credentials.key_file)
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        runner = web.ServerRunner(server, shutdown_timeout=0.01)
        async with aiohttp.ClientSession(
            connector=connector, timeout=aiohttp.ClientTimeout()
        ) as self._session:
            await runner.setup()
            await web.SockSite(runner, self._listener, ssl_context=tls, backlog=2048).start()
            started.set_result(None)
            await self._stopping.wait()
            await runner.cleanup()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        seen = Request(request.method, unquote(request.raw_path), token)
        self.requests.append(seen)
        if self._tokens is not None and token not in self._tokens:
            return web.json_response(_failure(401), status=401)
        handler = next((rule.handler for rule in reversed(self._rules) if rule.claims(seen)), self._forward)
        try:
            return await handler(request)
        except (aiohttp.ClientError, ConnectionError):
            return _reset(request)

    async def _ask_upstream(self, request: web.BaseRequest) -> aiohttp.ClientResponse:
        headers = {name: request.headers[name] for name in _FORWARDED if name in request.headers}
        if self._tokens is not None:
            headers["Authorization"] = f"Bearer {self._config['users'][0]['user']['token']}"
        url = URL(self._config["clusters"][0]["cluster"]["server"] + request.raw_path, encoded=True)
        body = await request.content.read()
        return await self._session.request(request.method, url, headers=headers, data=body or None)

    async def _forward(self, request: web.BaseRequest) -> web.StreamResponse:
        async with await self._ask_upstream(request) as reply:
            headers = {name: reply.headers[name] for name in _RETURNED if name in reply.headers}
            response = web.StreamResponse(status=reply.status, headers=headers)
            return await self._send(request, response, reply.content.iter_any())

    async def _send(
        self, request: web.BaseRequest, response: web.StreamResponse, chunks: AsyncIterator[bytes]
    ) -> web.StreamResponse:
        stream = _Stream(request)
        self._streams.add(stream)
        try:
            await response.prepare(request)
            async for chunk in chunks:
                if stream.fate == "cut mid-line":
                    line = chunk.partition(b"\n")[0]
                    await response.write(line[:-1])
                    # Closing in order lets those bytes arrive; the body still lacks its end.
                    if request.transport:
                        request.transport.close()
                    return response
                if stream.fate == "flow":
                    await response.write(chunk)
            if stream.fate == "silence":
                await asyncio.Future()
            return response
        finally:
            self._streams.discard(stream)


def _failure(status: int) -> dict[str, Any]:
    phrase = HTTPStatus(status).phrase
    details = {"status": "Failure", "code": status, "reason": phrase.replace(" ", ""), "message": phrase}
    return {"apiVersion": "v1", "kind": "Status"} | details


def _reset(request: web.BaseRequest) -> web.StreamResponse:
    if transport := request.transport:
        if connection := transport.get_extra_info("socket"):
            with suppress(OSError):
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        transport.abort()
    return web.Response()
