"""A pod's log that a test writes, served the way the kubelet serves a real one."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from datetime import UTC, datetime

_BATCH = 500


class ScriptedLog:
    """Its methods may be called from any thread."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._lines: list[tuple[bytes, bytes]] = []
        self._oldest = 0
        self._closed = False
        self._changed = asyncio.Event()

    def write(self, *lines: str | bytes, at: float | None = None, repeat: int = 1) -> None:
        """Append lines, given without their line ends. All get one timestamp: ``at``, or now."""
        moment = datetime.fromtimestamp(time.time() if at is None else at, UTC)
        stamp = f"{moment:%Y-%m-%dT%H:%M:%S.%f}000Z ".encode()
        encoded = (line.encode() if isinstance(line, str) else line for line in lines)
        self._lines += [(stamp, line + b"\n") for line in encoded] * repeat
        self._announce()

    def rotate(self) -> None:
        """Make all lines so far unavailable to new requests. Open streams carry on."""
        self._oldest = len(self._lines)

    def close(self) -> None:
        """End the streams that follow the log, as the container's exit does."""
        self._closed = True
        self._announce()

    def _announce(self) -> None:
        def wake() -> None:
            self._changed.set()
            self._changed = asyncio.Event()

        self._loop.call_soon_threadsafe(wake)

    async def read(self, query: Mapping[str, str]) -> AsyncIterator[bytes]:
        """Yield the answer to a request with this query."""
        room = int(query.get("limitBytes", 2**63))
        async for chunk in self._chunks(query):
            yield chunk[:room]
            room -= len(chunk)
            if room <= 0:
                return

    async def _chunks(self, query: Mapping[str, str]) -> AsyncIterator[bytes]:
        follow, stamped = (query.get(key, "").lower() in ("true", "1") for key in ("follow", "timestamps"))
        # The API server drops the fraction of a second.
        since = query.get("sinceTime", "")[: len("2000-01-01T00:00:00")].encode()
        position = max(self._oldest, len(self._lines) - int(query.get("tailLines", 2**63)))
        while True:
            changed, closed = self._changed, self._closed
            while batch := self._lines[position : position + _BATCH]:
                position += len(batch)
                if chunk := b"".join(stamp * stamped + line for stamp, line in batch if stamp >= since):
                    yield chunk
                await asyncio.sleep(0)  # Or a reader that has left goes unnoticed until the log's end.
            if closed or not follow:
                return
            await changed.wait()
