"""Reads a log that `kubelet` writes, as a cluster would serve it."""

import asyncio
import mmap
import os
from collections.abc import AsyncGenerator, Callable
from pathlib import Path
from typing import BinaryIO

from airflow_mpi_provider.job.backend_values import LogGoneError

_CHUNK = 32 * 1024
_POLL = 0.02


async def read_log(
    path: Path, since: str | None, tail: int | None, growing: Callable[[], bool]
) -> AsyncGenerator[bytes, None]:
    try:
        file = path.open("rb", buffering=0)
    except FileNotFoundError:
        raise LogGoneError(f"{path} does not exist") from None
    with file:
        if since or tail:
            file.seek(_start(file, (since or "").encode(), tail))
        yield b""
        while True:
            more_to_come = growing()
            if chunk := file.read(_CHUNK):
                yield chunk
            elif not more_to_come:
                return
            await asyncio.sleep(0 if chunk else _POLL)


def _start(file: BinaryIO, since: bytes, tail: int | None) -> int:
    """The offset of the first line wanted, found from the end: the log may be far larger than that part."""
    position = os.fstat(file.fileno()).st_size
    lines = 0
    if not position:
        return 0
    with mmap.mmap(file.fileno(), position, access=mmap.ACCESS_READ) as log:
        while position and lines != tail:
            start = log.rfind(b"\n", 0, position - 1) + 1
            # The newest line may be unfinished, and is never skipped.
            if lines and log[start : start + len(since)] < since:
                break
            position = start
            lines += 1
    return position
