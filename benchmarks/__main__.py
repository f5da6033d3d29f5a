"""``python -m benchmarks [ROW ...]``: measure us and the peer, and print the table as it fills."""

import argparse
import asyncio
import os
import platform
import resource
import sys
import tempfile
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack
from importlib.metadata import version
from pathlib import Path

from benchmarks import backfill, first_output, fleet, imports, logs, scale, waiting
from benchmarks.stage import Settings, Stage, bare_stage, note
from benchmarks.table import HEADER, Row

ROWS = {
    "imports": "the time to import the operator",
    "first-output": "from submitting to the first rank's output; needs the sandbox",
    "waiting": "requests, CPU, memory, delays and stalls with 1,000 jobs",
    "quiet": "requests while 1,000 quiet logs are followed",
    "flood": "200 MB of output",
    "wide": "one job of 1,000 workers",
    "unrelated": "10,000 unrelated pods",
    "many": "10,000 jobs",
}


async def _rows(settings: Settings, wanted: Collection[str]) -> AsyncIterator[Row]:
    if "imports" in wanted:
        async for row in imports.measure(settings):
            yield row
    if "first-output" in wanted:
        async for row in first_output.measure(settings):
            yield row
    if set(wanted) - {"imports", "first-output"}:
        async with bare_stage(settings) as stage:
            async for row in _api_rows(stage, wanted):
                yield row


async def _api_rows(stage: Stage, wanted: Collection[str]) -> AsyncIterator[Row]:
    jobs = []
    if {"quiet", "unrelated", "many"} & set(wanted):
        namespace = await stage.namespace("fleet")
        jobs = await fleet.our_jobs(stage, namespace, stage.settings.size(1000))
    measures = {
        "waiting": waiting.measure(stage),
        "flood": logs.flood(stage),
        "wide": scale.wide(stage),
        "unrelated": scale.unrelated(stage, jobs),
    }
    async with AsyncExitStack() as stack:
        quiet = await stack.enter_async_context(logs.quiet(stage, jobs)) if "quiet" in wanted else None
        for name in filter(wanted.__contains__, measures):
            note(f"Measuring {ROWS[name]}.")
            async for row in measures[name]:
                yield row
        for row in await quiet.rows() if quiet else ():
            yield row
    # Last, because it adds to the quiet jobs' namespace and leaves the server heavy.
    if "many" in wanted:
        note(f"Measuring {ROWS['many']}.")
        async for row in scale.many(stage, jobs):
            yield row


async def _table(settings: Settings, wanted: Collection[str]) -> bool:
    packages = ("apache-airflow", "apache-airflow-providers-cncf-kubernetes")
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {versions}\n\n{HEADER}", flush=True)
    all_met = True
    async for row in _rows(settings, wanted):
        print(row, flush=True)
        all_met &= row.met is not False
    note("Done.")
    return all_met


def main() -> int:
    rows = ROWS | {
        "backfill": "100 runs through a real Airflow on real pods; runs only when named, and alone"
    }
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        epilog="rows:\n" + "\n".join(f"  {name:14}{text}" for name, text in rows.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="what to measure; by default the whole table")
    parser.add_argument("--scale", type=float, default=1, help="multiply sizes by this; the goals assume 1")
    parser.add_argument(
        "--profiles", type=Path, metavar="FOLDER", help="profile our triggerers into this folder"
    )
    parser.add_argument("--strict", action="store_true", help="exit with 1 if a goal is missed")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(rows):
        parser.error(f"there is no row {unknown.pop()!r}; choose from {', '.join(rows)}")
    if "backfill" in options.rows and len(options.rows) > 1:
        parser.error("backfill runs alone")
    if options.scale <= 0:
        parser.error("--scale must be above 0")
    if options.profiles:
        options.profiles.mkdir(parents=True, exist_ok=True)
    # Every log stream and every trigger of the peer's holds a socket.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory(prefix="airflow-mpi-bench-") as folder:
        settings = Settings(Path(folder), options.scale, options.profiles and options.profiles.resolve())
        if options.rows == ["backfill"]:
            return int(not asyncio.run(backfill.run(settings)))
        all_met = asyncio.run(_table(settings, options.rows or ROWS))
    return int(options.strict and not all_met)


if __name__ == "__main__":
    sys.exit(main())
