"""Parsing and rendering the largest job that is allowed."""

import time
from collections.abc import AsyncIterator
from pathlib import Path

from airflow_mpi_provider.runner.parsing.parse import parse_job
from benchmarks import fleet
from benchmarks.table import Row, figure
from benchmarks.testbed import Settings

_GOAL_SECONDS = 5


async def measure(settings: Settings) -> AsyncIterator[Row]:
    for kind, most_workers in {"mpi": 9999, "mxnet": 9998}.items():
        workers = settings.size(most_workers)
        began = time.process_time()
        spec = parse_job(kind, {"image": "any", "command": "true", "workers": workers}, Path.cwd())
        fleet.native_plan(spec, "default")
        cpu = time.process_time() - began
        name = f"Rendering a job of {workers:,} workers, kind `{kind}`"
        yield Row(name, f"{figure(cpu)} s CPU", goal=f"< {_GOAL_SECONDS} s", met=cpu < _GOAL_SECONDS)
