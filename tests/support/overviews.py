"""A lead's monitor that has had the readings of a large job."""

import asyncio

from airflow_mpi_provider.agent.job import PER_RANK, Job, Role
from airflow_mpi_provider.agent.monitor import Monitor
from benchmarks.inspection.readings import RANKS_IN_POD, reading

NAME = "train-a123456789-0"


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
