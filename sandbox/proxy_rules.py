"""Which requests the proxy treats specially, and for how long."""

import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Self, TypedDict

from aiohttp import web

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


@dataclass(frozen=True)
class Request:
    """One request that the proxy received."""

    method: str
    path: str
    """With the query, decoded."""
    token: str = field(repr=False)
    at: float = field(default_factory=time.monotonic)

    def matches(self, method: str | None, path: str) -> bool:
        return method in (None, self.method) and re.search(path, self.path) is not None


class When(TypedDict, total=False):
    """The conditions of a ``Rule``."""

    method: str | None
    path: str
    skip: int
    times: int | None
    seconds: float | None


@dataclass
class Rule:
    """Handles matching requests until it is used up or cancelled; ``with`` cancels it at the block's end."""

    handler: Handler
    method: str | None = None
    path: str = ""
    """A regular expression, searched for in the path and query."""
    skip: int = 0
    """How many matching requests pass first."""
    times: int | None = None
    seconds: float | None = None
    hits: int = field(default=0, init=False)
    _made: float = field(default_factory=time.monotonic, init=False)

    @property
    def active(self) -> bool:
        unspent = self.times is None or self.hits < self.times
        return unspent and (self.seconds is None or time.monotonic() < self._made + self.seconds)

    def claims(self, request: Request) -> bool:
        if not (self.active and request.matches(self.method, self.path)):
            return False
        if self.skip:
            self.skip -= 1
            return False
        self.hits += 1
        return True

    def cancel(self) -> None:
        self.times = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()
