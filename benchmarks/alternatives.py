"""From the end of ``time_limits.capacity`` to the next alternative's pods, in the sandbox.

No node suits that alternative either, because pods that start would take the cores from the control plane.
"""

import asyncio
import shutil
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path

import sandbox
from airflow_mpi_provider.kubernetes.client.resources import Json
from benchmarks.first_output import sandbox_namespace
from benchmarks.healing import ours
from benchmarks.healing.pods import JobPods, Pod
from benchmarks.plain_jobs import MPI_IMAGE
from benchmarks.table import Row, Seconds
from benchmarks.testbed import Settings, in_background, note
from sandbox.airflow import Airflow
from sandbox.airflow_api import poll

_GOAL_SECONDS = 3
_SIZES = (2, 32)
_CAPACITY_SECONDS = 5
_DEFERRED_CAPACITY_SECONDS = 35
"""Longer than ``[mpi] min_deferral``, as the default limit is. A task cannot resume before that is over."""
_LIMIT_SECONDS = 180
_FIRST_POOL = "first"
_NEXT_POOL = "next"


@dataclass(frozen=True)
class _Way:
    name: str
    capacity_seconds: int
    running: Callable[[Json], AbstractAsyncContextManager[None]]
    """Submits a job, and follows it while the block runs."""


@dataclass(frozen=True)
class _Move:
    """Seconds after the end of the limit."""

    old_pods_gone: float
    first_pod: float
    last_pod: float


async def measure(settings: Settings, runs: int) -> AsyncIterator[Row]:
    command_line = _Way("`airflow-mpi run`", _CAPACITY_SECONDS, partial(_as_command, settings))
    async for row in _rows(settings, command_line, runs):
        yield row
    async with _airflow(settings) as airflow:
        blocking = _Way("a blocking task", _CAPACITY_SECONDS, partial(_as_task, airflow, "blocking"))
        deferred = _Way("a deferred task", _DEFERRED_CAPACITY_SECONDS, partial(_as_task, airflow, "deferred"))
        for way in (blocking, deferred):
            async for row in _rows(settings, way, runs):
                yield row


async def _rows(settings: Settings, way: _Way, runs: int) -> AsyncIterator[Row]:
    for workers in _SIZES:
        moves = [await _move(settings, way, workers) for _ in range(runs)]
        first_pod = Seconds.of([move.first_pod for move in moves])
        last_pod = Seconds.of([move.last_pod for move in moves])
        yield Row(
            f"End of the capacity limit → the next alternative's first pod, {workers} workers, {way.name}",
            f"{first_pod}; its last pod {last_pod}",
            goal=f"≤ {_GOAL_SECONDS} s",
            met=first_pod.median <= _GOAL_SECONDS,
        )


async def _move(settings: Settings, way: _Way, workers: int) -> _Move:
    pods = JobPods()
    async with (
        sandbox_namespace(settings) as (testbed, namespace),
        in_background(pods.watch(testbed.admin, namespace)),
        way.running(_job(namespace, workers, way.capacity_seconds)),
        asyncio.timeout(_LIMIT_SECONDS),
    ):
        # The launcher is one pod more.
        while len(_in_pool(pods, _NEXT_POOL)) < workers + 1:
            await asyncio.sleep(0.25)
    old_pods = _in_pool(pods, _FIRST_POOL)
    new_pods = _in_pool(pods, _NEXT_POOL)
    limit_ended = _first_creation(old_pods) + way.capacity_seconds
    move = _Move(
        old_pods_gone=max(pod.ended_at for pod in old_pods if pod.ended_at) - limit_ended,
        first_pod=new_pods[0].created_at - limit_ended,
        last_pod=new_pods[-1].created_at - limit_ended,
    )
    note(
        f"{way.name}, {workers} workers: old pods gone {move.old_pods_gone:.1f} → "
        f"first pod {move.first_pod:.1f} → last pod {move.last_pod:.1f} s"
    )
    return move


def _job(namespace: str, workers: int, capacity_seconds: int) -> Json:
    return {
        "kind": "mpi",
        "image": MPI_IMAGE,
        "command": ["true"],
        "namespace": namespace,
        "workers": workers,
        "pod": {"node_selector": {"pool": _FIRST_POOL}},
        "time_limits": {"capacity": capacity_seconds},
        "alternatives": [{"pod": {"node_selector": {"pool": _NEXT_POOL}}}],
    }


def _in_pool(pods: JobPods, pool: str) -> list[Pod]:
    return [pod for pod in pods.all if pod.manifest["spec"]["nodeSelector"]["pool"] == pool]


def _first_creation(pods: Sequence[Pod]) -> float:
    """The limit counts from this time, which the cluster rounds down to a whole second."""
    stamps = (pod.manifest["metadata"]["creationTimestamp"] for pod in pods)
    return min(datetime.fromisoformat(stamp).timestamp() for stamp in stamps)


def _as_command(settings: Settings, job: Json) -> AbstractAsyncContextManager[None]:
    return in_background(ours.follow("The command line", job, settings.new_folder("alternatives")))


@asynccontextmanager
async def _as_task(airflow: Airflow, dag_id: str, job: Json) -> AsyncIterator[None]:
    run = await asyncio.to_thread(airflow.api.trigger, dag_id, job)
    task = run.task("train")
    try:
        yield
    except TimeoutError:
        note(f"The job has not moved. Its task's log ends with:\n{task.log()[-3000:]}")
        raise
    finally:
        await asyncio.to_thread(task.mark, "failed")


@asynccontextmanager
async def _airflow(settings: Settings) -> AsyncIterator[Airflow]:
    connection = {"kube_config_path": str(sandbox.KUBECONFIG)}
    airflow = Airflow(settings.new_folder("airflow"), connections={"kubernetes_default": connection})
    shutil.copy(Path(__file__).with_name("alternatives_dag.py"), airflow.dags)
    with airflow:
        poll(lambda: airflow.api.find("dags/deferred"), "the DAGs")
        airflow.stop("dag-processor")
        yield airflow
