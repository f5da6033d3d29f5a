"""``python -m benchmarks [ROW ...]``: measure us and the peer, and print the table as it fills."""

import argparse
import asyncio
import os
import platform
import resource
import sys
import tempfile
import traceback
from collections.abc import AsyncIterator, Collection
from contextlib import nullcontext
from functools import partial
from importlib.metadata import version
from pathlib import Path

from benchmarks import (
    alternatives,
    backfill,
    dag_check,
    elasticity,
    first_output,
    fleet,
    healing,
    imports,
    large_code,
    logs,
    many_workers,
    rendering,
    scale,
    waiting,
)
from benchmarks.healing.cases import Selection
from benchmarks.inspection import agent_cost, cost, hangs, stragglers
from benchmarks.table import HEADER, Row
from benchmarks.testbed import Settings, Testbed, bare_testbed, note

ROWS = {
    "imports": "the time to import the operator",
    "rendering": "the time to render the largest job",
    "dag-check": "the time to check a DAG of 100 tasks",
    "many-workers": "one lead with 256 simulated workers",
    "first-output": "from submitting to the first rank's output; needs the sandbox",
    "output": "how fast a rank's output arrives; needs the sandbox",
    "large-code": "what a large repository adds to a start; needs the sandbox",
    "idle": "what an idle agent costs; needs the sandbox",
    "pytorch": "the time to the first step, and steps a second; needs the sandbox with all images",
    "probe": "what the probe costs a rank; needs that too",
    "agent": "what the agent costs while ranks train, also 1,024 simulated ones; needs that too",
    "hangs": "how often the report of a hang is right; needs that too",
    "stragglers": "how soon a slow rank is named; needs that too",
    "even": "whether a job without a slow rank names one; needs that too",
    "busy-even": "the same, while a process spins on each core",
    "healing": "the time lost to six faults; needs that too, with three nodes and their taint",
    "elasticity": "the time lost when a node goes and later returns; needs those three nodes",
    "alternatives": "from the end of the wait for capacity to the next pods; needs the sandbox",
    "waiting": "requests, CPU, memory, delays and stalls with 1,000 jobs",
    "talkative": "requests while 1,000 logs are followed, as they grow and while they are quiet",
    "flood": "200 MB of output",
    "wide": "one job of 1,000 workers",
    "unrelated": "10,000 unrelated pods",
    "many": "10,000 jobs",
}


class _Table:
    def __init__(self, wanted: Collection[str]) -> None:
        self.wanted = set(wanted)
        self.missed = self.broken = False

    async def add(self, name: str, rows: AsyncIterator[Row]) -> None:
        """Print these rows if they are wanted. One broken measurement must not cost all that follow."""
        if name not in self.wanted:
            return
        note(f"Measuring {ROWS[name]}.")
        try:
            async for row in rows:
                print(row, flush=True)
                self.missed |= row.met is False
        except Exception as error:
            traceback.print_exc()
            print(Row(ROWS[name], f"not measured: {type(error).__name__}"), flush=True)
            self.broken = True


async def _measure(settings: Settings, table: _Table, selection: Selection) -> None:
    packages = ("apache-airflow", "apache-airflow-providers-cncf-kubernetes")
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {versions}\n\n{HEADER}", flush=True)
    alone = {
        "imports": imports.measure,
        "rendering": rendering.measure,
        "dag-check": dag_check.measure,
        "many-workers": many_workers.measure,
        "first-output": first_output.mpi,
        "output": first_output.output,
        "large-code": large_code.measure,
        "idle": first_output.idle,
        "pytorch": first_output.pytorch,
        "probe": cost.cost,
        "agent": agent_cost.measure,
        "hangs": hangs.hangs,
        "stragglers": stragglers.stragglers,
        "even": stragglers.even_jobs,
        "busy-even": stragglers.busy_even_jobs,
        "healing": partial(healing.measure, selection=selection),
        "elasticity": partial(elasticity.measure, selection=selection),
        "alternatives": partial(alternatives.measure, runs=selection.runs),
    }
    for name, measure in alone.items():
        await table.add(name, measure(settings))
    if table.wanted - alone.keys():
        async with bare_testbed(settings) as testbed:
            await _measure_on(testbed, table)
    note("Done.")


async def _measure_on(testbed: Testbed, table: _Table) -> None:
    jobs = []
    if {"talkative", "unrelated"} & table.wanted:
        jobs = await fleet.our_jobs(testbed, await testbed.namespace("fleet"), testbed.settings.size(1000))
    async with logs.quiet(testbed, jobs) if "talkative" in table.wanted else nullcontext() as quiet:
        await table.add("waiting", waiting.measure(testbed))
        await table.add("flood", logs.flood(testbed))
        await table.add("wide", scale.wide(testbed))
        await table.add("unrelated", scale.unrelated(testbed, jobs))
        if quiet:
            await table.add("talkative", quiet.rows())
    # Last, because it leaves the server heavy.
    await table.add("many", scale.many(testbed))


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
    Selection.add_options(parser)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(rows):
        parser.error(f"there is no row {unknown.pop()!r}; choose from {', '.join(rows)}")
    if "backfill" in options.rows and len(options.rows) > 1:
        parser.error("backfill runs alone")
    if options.scale <= 0:
        parser.error("--scale must be above 0")
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    if options.profiles:
        options.profiles.mkdir(parents=True, exist_ok=True)
    # Every log stream and every trigger of the peer's holds a socket.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory(prefix="airflow-mpi-bench-") as folder:
        settings = Settings(Path(folder), options.scale, options.profiles and options.profiles.resolve())
        if options.rows == ["backfill"]:
            return int(not asyncio.run(backfill.run(settings)))
        table = _Table(options.rows or ROWS)
        asyncio.run(_measure(settings, table, Selection.from_options(options)))
    return int(table.broken or (options.strict and table.missed))


if __name__ == "__main__":
    sys.exit(main())
