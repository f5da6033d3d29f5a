"""What a large repository adds to a job's start: on the worker, and until the first line in a real pod."""

import asyncio
import json
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from random import Random
from subprocess import DEVNULL, PIPE

import sandbox
from benchmarks.first_output import sandbox_namespace
from benchmarks.plain_jobs import MPI_IMAGE
from benchmarks.table import Row, figure
from benchmarks.testbed import Settings, note
from benchmarks.triggerer import airflow_environment
from tests.support.object_store import BUCKET, proxy_for_pods, seaweedfs

_FILES = 10_000
_FILE_BYTES = 5000
_ROUNDS = 5
_IGNORED = "\n".join(
    [
        *(f"*.ending{number}" for number in range(50)),
        *(f"name{number}/" for number in range(50)),
        *(f"docs/built{number}/" for number in range(10)),
        "data/",
    ]
)
"""As long as the usual .gitignore for Python."""
# Each start has a new process, as a task has. So the time includes importing the storage's provider.
_PROGRAM = """
import asyncio, json, pathlib, sys, time
import airflow_mpi_provider._airflow.tasks.operator_run
from airflow_mpi_provider._airflow.compat.object_storage import ObjectStorage
from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.job.stored.tracking import Attempt, new_job_id
from airflow_mpi_provider.kubernetes.backend.backend import KubernetesBackend
from airflow_mpi_provider.kubernetes.client.credentials import ClusterConfig
from airflow_mpi_provider.runner.parsing.parse import parse_job
from airflow_mpi_provider.runner.reporter import Reporter
from airflow_mpi_provider.runner.run import run

async def start(job):
    spec = parse_job("pytorch", job, pathlib.Path())
    marks = {"read": time.time()}
    def note(text):
        if text.startswith("Size:"):
            marks["worker"] = time.time()
    reporter = Reporter(info=note, code_store=ObjectStorage())
    async with KubernetesBackend.open(ClusterConfig(kube_config_path=sys.argv[2])) as backend:
        outcome = await run(backend, spec, Attempt(job_id=new_job_id()), reporter)
    return marks["read"], marks["worker"], outcome.result

began = time.time()
try:
    read, worker, first_line = asyncio.run(start(json.loads(sys.argv[1])))
except InvalidJobError:
    read = worker = first_line = time.time()
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(json.dumps([read - began, worker - began, first_line - began, int(peak) / 1000]))
"""


@dataclass(frozen=True)
class _Start:
    read: float
    """Seconds until the parameters are checked, which includes reading the code."""
    worker: float
    """Seconds until the job is ready to be created, with its code read and stored."""
    first_line: float
    megabytes: float
    """The worker's peak."""

    @classmethod
    def median(cls, starts: list["_Start"]) -> "_Start":
        columns = zip(*map(astuple, starts), strict=True)
        return cls(*map(statistics.median, columns))


async def measure(settings: Settings) -> AsyncIterator[Row]:
    files = settings.size(_FILES)
    found = await _starts(settings, files)
    # A pod's start varies by half a second. The quicker of the two small jobs makes the stricter baseline.
    small = replace(found["small"], first_line=min(found["small"].first_line, found["ignored"].first_line))
    size = f"{files:,} files and {files * _FILE_BYTES // 10**6} MB"
    for case, when, goal in (("new", "the first time", 5), ("stored", "once it is stored", 1)):
        for part, until in (("worker", "on the worker"), ("first_line", "until a pod's first line")):
            added = getattr(found[case], part) - getattr(small, part)
            yield Row(
                f"What {size} add {when}, {until}", f"{figure(added)} s", goal=f"< {goal} s", met=added < goal
            )
    ignored = found["ignored"].read - small.read
    name = f"What an ignored folder of {10 * files:,} files adds to reading the code"
    yield Row(name, f"{ignored:+.3f} s", goal="nothing", met=ignored < 0.05)
    for case, when in (("new", "the first time"), ("stored", "once stored")):
        large, usual = found[f"ten times, {case}"], found[case]
        ratio = (large.first_line - small.first_line) / (usual.first_line - small.first_line)
        growth = large.megabytes / usual.megabytes
        yield Row(
            f"Ten times that size, {when}: added until the first line; the worker's peak memory",
            f"{figure(large.first_line - small.first_line)} s, {figure(large.megabytes)} MB",
            f"{figure(usual.first_line - small.first_line)} s, {figure(usual.megabytes)} MB",
            f"{figure(ratio)} time, {figure(growth)} memory",
            "about 10 (≤ 12); flat (≤ 1.5)",
            ratio <= 12 and growth <= 1.5,
        )
    yield Row("Refusing that larger one without a store", f"{figure(found['refused'].worker)} s")


async def _starts(settings: Settings, files: int) -> dict[str, _Start]:
    folder = settings.new_folder("large-code")
    repositories = {"small": 10, "ignored": 10, "usual": files, "large": 10 * files}
    for name, count in repositories.items():
        _write_repository(folder / name, count)
    (folder / "ignored/data").symlink_to(folder / "large/src")
    starts = defaultdict(list)
    with (
        seaweedfs(settings.new_folder("seaweedfs")) as store,
        proxy_for_pods(store, settings.new_folder("proxy")) as proxy,
    ):
        environment = airflow_environment(folder / "home") | {"AIRFLOW_CONN_STORE": store.connection()}
        async with sandbox_namespace(settings) as (_, namespace):
            job = {"image": MPI_IMAGE, "command": ["date", "+::result::%s.%N"], "backend": "native"}
            job |= {"namespace": namespace, "env_vars": proxy.variables}
            for _ in range(settings.size(_ROUNDS)):
                url = f"s3://store@{BUCKET}/{time.time_ns()}"
                cases = {
                    "small": ("small", url),
                    "ignored": ("ignored", url),
                    "new": ("usual", url),
                    "stored": ("usual", url),
                    "ten times, new": ("large", url),
                    "ten times, stored": ("large", url),
                    "refused": ("large", None),
                }
                for case, (name, store_url) in cases.items():
                    code = {"path": str(folder / name), "store": store_url}
                    starts[case].append(await _start(job | {"code": code}, environment))
                    note(f"{case}: {starts[case][-1]}")
                    # The next start should not pay for the removal of this pod's files.
                    await asyncio.to_thread(os.sync)
    return {case: _Start.median(each) for case, each in starts.items()}


def _write_repository(folder: Path, files: int) -> None:
    """Text that compresses to about a third, as source code does."""
    random = Random(files)
    words = [random.randbytes(random.randint(1, 5)).hex() for _ in range(300)]
    for number in range(files):
        path = folder / "src" / f"package{number // 400}" / f"part{number // 20}" / f"module{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(" ".join(random.choices(words, k=_FILE_BYTES // 6))[:_FILE_BYTES])
    (folder / ".gitignore").write_text(_IGNORED)


async def _start(job: dict[str, object], environment: dict[str, str]) -> _Start:
    arguments = ("-c", _PROGRAM, json.dumps(job), str(sandbox.KUBECONFIG))
    process = await asyncio.create_subprocess_exec(
        sys.executable, *arguments, env=environment, stdout=PIPE, stderr=DEVNULL
    )
    output, _ = await process.communicate()
    if process.returncode:
        raise RuntimeError("The job failed.")
    return _Start(*json.loads(output.splitlines()[-1]))
