"""Readings of a large job, as its pods would send them."""

import asyncio

from airflow_mpi_provider.agent.job import PER_RANK, Job, Role
from airflow_mpi_provider.agent.monitor import Monitor
from airflow_mpi_provider.agent.readings import GpuLoad, Profile, RankReading, Reading

NAME = "train-a123456789-0"
RANKS_IN_POD = 8


def reading(pod, slow_rank, steps=1000):
    ranks = []
    for rank in range(pod * RANKS_IN_POD, (pod + 1) * RANKS_IN_POD):
        number, function = (31, "load") if rank == slow_rank else (52 + rank % 3, "step")
        line = f"train.py:{number} in {function}"
        frames = [
            f"/app/train.py, line {number}, in {function}: x",
            "/app/train.py, line 90, in main: step()",
        ]
        waiting = 0 if rank == slow_rank else 20
        profile = Profile(80, waiting, {line: 80 - waiting}, has_steps=True, has_moved=True)
        ranks.append(
            RankReading(rank, True, 1.02, 2**32 + rank, steps, 2.5, waiting / 80, line, frames, profile)
        )
    return Reading(16, 2**35, 2**35, ranks, 0.1, None, [GpuLoad(93, 2**36)] * RANKS_IN_POD)


def monitored(pods, slow_rank, readings=6):
    """The monitor of such a job, and its last overview."""

    async def feed():
        role = Role("worker", pods, RANKS_IN_POD, PER_RANK)
        monitor = Monitor(Job(NAME, [role]), lambda: 1_800_000_000.0)
        names = [f"{NAME}-worker-{pod}-x7k2p" for pod in range(pods)]
        for pod, name in enumerate(names):
            monitor.add_pod(name, f"gpu-node-{pod}", pod, role, has_agent=True)
        for _ in range(readings):
            for pod, name in enumerate(names):
                monitor.add(name, reading(pod, slow_rank))
            overview = monitor.take_overview()
        return monitor, overview

    return asyncio.run(feed())
