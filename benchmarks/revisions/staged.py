"""The rows that need a revision's inner parts. Each revision measures them itself, in a `probe` process."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks.revisions.revision import Meter, Reading, Revision
from benchmarks.testbed import Settings

_PROBE = Path(__file__).with_name("probe.py")


@asynccontextmanager
async def probed(row: str, revision: Revision, settings: Settings) -> AsyncIterator[Meter]:
    probe = await revision.python(_PROBE, row, str(settings.scale))
    requests = probe.stdin
    answers = probe.stdout
    assert requests is not None
    assert answers is not None

    async def answer() -> bytes:
        line = await answers.readline()
        if not line:
            raise RuntimeError(f"The row {row} has stopped in {revision.name}. Its error is above.")
        return line

    async def measure() -> list[Reading]:
        requests.write(b"\n")
        return [Reading(*reading) for reading in json.loads(await answer())]

    try:
        await answer()
        yield measure
    finally:
        # At the end of its input, the probe stops the servers that it has started.
        requests.close()
        await probe.wait()
