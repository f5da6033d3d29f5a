"""What the agent costs while it measures ranks, and how much a job sends to Airflow."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from pathlib import Path

from airflow_mpi_provider.agent.messages import Measured
from benchmarks.first_output import sandbox_namespace
from benchmarks.inspection.jobs import run_program
from benchmarks.inspection.readings import RANKS_IN_POD, reading
from benchmarks.many_workers import RunningLead, lead_with_workers
from benchmarks.table import Row, figure
from benchmarks.testbed import Settings

_WARM_UP_SECONDS = 60
_SECONDS = 60


async def measure(settings: Settings) -> AsyncIterator[Row]:
    async with sandbox_namespace(settings) as (_, namespace):
        command = ["python", "/agent_program.py"]
        outcome = await run_program(
            settings, namespace, "agent_program.py", command=command, workers=2, slots_per_worker=RANKS_IN_POD
        )
    for name in ("lead", "worker"):
        yield _cost_row(f"The {name}'s agent beside 8 training ranks", *outcome.metrics[name])
    for pods in (8, 128):
        async with lead_with_workers(settings, pods, RANKS_IN_POD) as lead:
            for row in await _simulated_rows(lead, f"{pods * RANKS_IN_POD:,} simulated ranks"):
                yield row


def _cost_row(title: str, share: float, resident: float) -> Row:
    text = f"{share:.2%}, {figure(resident / 1e6)} MB"
    return Row(
        f"{title}: share of a core, memory", text, goal="< 1%, < 30 MB", met=share < 0.01 and resident < 30e6
    )


async def _simulated_rows(lead: RunningLead, title: str) -> list[Row]:
    process = Path(f"/proc/{lead.pid}")

    def cpu_seconds() -> float:
        return sum(int(path.read_text().split()[0]) for path in process.glob("task/*/schedstat")) / 1e9

    await _send_readings(lead, _WARM_UP_SECONDS)
    began_at = time.monotonic()
    before = cpu_seconds()
    await _send_readings(lead, _SECONDS)
    share = (cpu_seconds() - before) / (time.monotonic() - began_at)
    resident = int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    summary = [line for line in (lead.folder / "log").read_bytes().split(b"\n") if b"Overview" in line][-1]
    whole = (lead.folder / "state").stat().st_size
    return [
        _cost_row(f"A lead of {title}", share, resident),
        Row("The same: one summary for Airflow; all that `top` reads", f"{len(summary):,} B; {whole:,} B"),
    ]


async def _send_readings(lead: RunningLead, seconds: int) -> None:
    """The workers also send their heartbeats. Rank 5 is a straggler."""
    for second in range(seconds):
        for pod, worker in enumerate(lead.workers):
            worker.link.tick()
            if second % round(lead.job.reading_seconds) == 0:
                worker.link.send(Measured(reading(pod, slow_rank=5, steps=int(time.monotonic()))))
        await asyncio.sleep(1)
