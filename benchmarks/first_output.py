"""From submitting a job to its ranks' output, and how fast that comes, on the sandbox's real pods."""

import asyncio
import math
import random
import re
import statistics
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

import sandbox
from airflow_mpi_provider.kubernetes.backend.backend import KubernetesBackend
from airflow_mpi_provider.kubernetes.client.credentials import ClusterConfig
from airflow_mpi_provider.kubernetes.client.resources import JOBS, PODS, Json, Resource
from airflow_mpi_provider.runner.logs.lines import unix_time
from airflow_mpi_provider.runner.parsing.parse import parse_job
from airflow_mpi_provider.runner.reporter import Reporter
from airflow_mpi_provider.runner.start import start
from benchmarks import fleet, plain_jobs
from benchmarks.plain_jobs import MPI_IMAGE, MPI_JOBS, PYTORCH_JOBS, TORCH_IMAGE
from benchmarks.table import Row, figure, mean_and_error
from benchmarks.testbed import NAMESPACES, Settings, Testbed, existing_testbed, note

_RESOURCES = {"MPIJob": MPI_JOBS, "PyTorchJob": PYTORCH_JOBS}
_LINES = 100_000
"""The kubelet would rotate more of them away."""
_FLOOD = f"""
import time
print("began", time.time())
for number in range({_LINES}):
    print("step", number, "loss 0.123456")
"""
_DDP = """
import time, torch
torch.set_num_threads(1)
torch.distributed.init_process_group("gloo")
model, rows = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512)), torch.randn(256, 512)
times = []
for step in range(301):
    model(rows).sum().backward()
    times.append(time.time())
pauses = sorted(b - a for a, b in zip(times, times[1:]))
if torch.distributed.get_rank() == 0:
    print("first step at", times[0], "rate", 1 / pauses[150])
torch.distributed.destroy_process_group()
"""
_IDLE = """
import json, os, time
def agent():
    fields = open("/proc/1/stat").read().rpartition(") ")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"), int(fields[21]) * 4096
before = agent(); time.sleep(30); after = agent()
print("agent", (after[0] - before[0]) / 30, after[1])
"""

Runs = dict[str, list[tuple[float, str]]]
"""For each way, the time of each submission and the lead's log."""


@asynccontextmanager
async def sandbox_namespace(settings: Settings) -> AsyncIterator[tuple[Testbed, str]]:
    if not sandbox.is_running():
        raise RuntimeError("The sandbox is down: see docs/verification.md.")
    async with existing_testbed(settings, sandbox.KUBECONFIG) as testbed:
        namespace = await testbed.namespace("bench")
        try:
            # Without it the first job's pods are refused, and their controller backs off.
            async with asyncio.timeout(180):
                while not await testbed.admin.get(Resource("v1", "serviceaccounts"), namespace, "default"):
                    await asyncio.sleep(0.25)
            yield testbed, namespace
        finally:
            await clear(testbed, namespace)
            await testbed.admin.call("DELETE", NAMESPACES, None, namespace)


async def mpi(settings: Settings) -> AsyncIterator[Row]:
    command = ["date", "+first output at %s.%N"]
    job = {"kind": "mpi", "image": MPI_IMAGE, "workers": 2, "command": command}
    ways = {"ours": job, "by SSH": job | {"transport": "ssh"}, "a plain MPIJob": plain_jobs.mpi_job(command)}
    runs = await _rounds(settings, ways, 8)
    for row in _compare("Submit → first rank's output, two workers", runs, _since_submission, "s", at_most=1):
        yield row


async def output(settings: Settings) -> AsyncIterator[Row]:
    command = ["python", "-u", "-c", _FLOOD]
    job = {"kind": "mpi", "image": MPI_IMAGE, "command": command}
    ways = {"ours": job, "a plain MPIJob": plain_jobs.mpi_job(command, workers=1)}

    def stamps(log: str) -> list[str]:
        return re.findall(r"^(\S+) .*step \d+ loss", log, re.MULTILINE)

    def rate(_: float, log: str) -> float:
        return len(arrived := stamps(log)) / 1000 / (unix_time(arrived[-1]) - _number("began", log))

    runs = await _rounds(settings, ways, 8)
    for row in _compare(f"One rank prints {_LINES:,} lines: thousands a second", runs, rate, "", at_least=1):
        yield row
    ours, plain = (sum(_LINES - len(stamps(log)) for _, log in each) for each in runs.values())
    compared = f"{plain:,} (a plain MPIJob)" if all(runs.values()) else ""
    yield Row("Lines lost in all those runs", f"{ours:,}", compared, goal="0", met=not ours)


async def idle(settings: Settings) -> AsyncIterator[Row]:
    job = {"kind": "pytorch", "image": MPI_IMAGE, "workers": 2, "command": ["python", "-c", _IDLE]}
    ((_, log),) = (await _rounds(settings, {"ours": job}, 0))["ours"]
    cpu, memory = (max(map(float, each)) for each in zip(*re.findall(r"agent (\S+) (\d+)", log), strict=True))
    text, met = f"{cpu:.2%}, {figure(memory / 1e6)} MB", cpu < 0.01 and memory < 30e6
    yield Row("An idle agent: share of a core, resident memory", text, goal="< 1%, < 30 MB", met=met)


async def pytorch(settings: Settings) -> AsyncIterator[Row]:
    command = ["python", "-c", _DDP]
    ways = {
        "ours": {"kind": "pytorch", "image": TORCH_IMAGE, "workers": 2, "command": command},
        "a plain PyTorchJob": plain_jobs.pytorch_job(["--no-python", *command]),
    }
    runs = await _rounds(settings, ways, 6)
    for row in (
        *_compare("PyTorch: submit → first step, two pods", runs, _since_submission, "s", at_most=0.8),
        *_compare("PyTorch: steps a second", runs, lambda _, log: _number("rate", log), "", at_least=0.98),
    ):
        yield row


def _number(word: str, log: str) -> float:
    """Pods share the host's clock, so the times that they print can be compared with ours."""
    return min(map(float, re.findall(rf"\b{word} ([\d.]+)", log)))


def _since_submission(submitted: float, log: str) -> float:
    return _number("first (?:output|step) at", log) - submitted


def _compare(
    measure: str,
    runs: Runs,
    value: Callable[[float, str], float],
    unit: str,
    at_most: float = math.inf,
    at_least: float = 0,
) -> list[Row]:
    values = {way: [value(*run) for run in each] for way, each in runs.items()}

    def mean(way: str) -> str:
        note(f"{way}: {', '.join(map(figure, values[way]))}")
        return f"{mean_and_error(values[way])} {unit}".strip()

    ours, goal, rows = mean("ours"), f"≥ {at_least}" if at_least else f"≤ {at_most}", []
    for way in list(values)[1:]:
        if values[way]:
            ratio = statistics.mean(values["ours"]) / statistics.mean(values[way])
            rows.append(
                Row(measure, ours, f"{mean(way)} ({way})", figure(ratio), goal, at_least <= ratio <= at_most)
            )
        else:
            rows.append(Row(measure, ours, f"not measured: {way} needs its controller in the sandbox"))
    return rows


async def _rounds(settings: Settings, ways: Mapping[str, Json], count: int) -> Runs:
    """The ways take turns, so that a slow minute hits them all. Each is our parameters, or a manifest."""
    runs: Runs = {way: [] for way in ways}
    dice = random.Random(0)
    for _ in range(max(2, settings.size(count)) if count else 1):
        for way, job in ways.items():
            # A name that was looked up too early stays unknown for a while, so no name is used twice.
            async with sandbox_namespace(settings) as (testbed, namespace):
                if job["kind"] in _RESOURCES and not await plain_jobs.is_served(
                    testbed, _RESOURCES[job["kind"]]
                ):
                    continue
                # The kubelet looks at its containers once a second, and the last round ended at such a look.
                await asyncio.sleep(dice.random())
                began = time.time()
                await (plain_jobs.submit if job["kind"] in _RESOURCES else _submit)(testbed, namespace, job)
                runs[way].append((began, await plain_jobs.lead_log(testbed, namespace, timestamps=True)))
                note(f"{way}: ended after {time.time() - began:.1f} s.")
    return runs


async def _submit(testbed: Testbed, namespace: str, job: dict[str, Any]) -> None:
    spec = parse_job(None, job | {"namespace": namespace, "backend": "native"}, testbed.settings.folder)
    async with KubernetesBackend.open(ClusterConfig(kube_config_path=str(testbed.kubeconfig))) as backend:
        await start(backend, spec, fleet.new_attempt(), Reporter())


async def clear(testbed: Testbed, namespace: str) -> None:
    """Remove the jobs, and wait until the nodes are idle again."""
    options = {"propagationPolicy": "Background"}
    for resource in (MPI_JOBS, PYTORCH_JOBS, JOBS):
        if await plain_jobs.is_served(testbed, resource):
            await testbed.admin.request("DELETE", resource.path(namespace), "delete the job", body=options)
    await testbed.admin.request("DELETE", PODS.path(namespace), "delete pods", body={"gracePeriodSeconds": 1})
    async with asyncio.timeout(180):
        while await testbed.admin.items(PODS, namespace):
            await asyncio.sleep(0.25)
