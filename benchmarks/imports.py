"""What an operator's import adds to parsing a DAG file."""

import asyncio
import statistics
import sys
from collections.abc import AsyncIterator
from subprocess import PIPE

from benchmarks.table import Row, figure
from benchmarks.testbed import Settings
from benchmarks.triggerer import airflow_environment

_OURS = "from airflow_mpi_provider import MPIJobOperator"
_PEER = "from airflow.providers.cncf.kubernetes.operators.job import KubernetesJobOperator"
# Like Airflow's DAG processor, this forks for each parse.
_PROGRAM = """
import os, sys, time
from airflow.sdk import DAG, BaseOperator

for statement in sys.argv[1:]:
    if not os.fork():
        began = time.perf_counter()
        exec(statement)
        print(time.perf_counter() - began, flush=True)
        os._exit(0)
    os.wait()
"""


async def measure(settings: Settings) -> AsyncIterator[Row]:
    statements = [_OURS, _PEER] * settings.size(3)
    environment = airflow_environment(settings.new_folder("imports"))
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", _PROGRAM, *statements, env=environment, stdout=PIPE
    )
    times = [float(line) for line in (await process.communicate())[0].split()]
    if len(times) != len(statements):
        raise RuntimeError("An import failed.")
    ours, peer = statistics.median(times[::2]), statistics.median(times[1::2])
    figures = f"{figure(ours)} s", f"{figure(peer)} s", f"1/{figure(peer / ours)}"
    yield Row("Importing the operator, beyond Airflow itself", *figures, "≤ 1/10", ours <= peer / 10)
