"""The reading of a pod with eight busy GPUs, for jobs that are too large to run here."""

import time

from airflow_mpi_provider.agent import channel, rank_table
from airflow_mpi_provider.agent.measures import MAX_POINTS, Overview, Point, Usage
from airflow_mpi_provider.agent.readings import GpuLoad, Profile, RankReading, Reading

RANKS_IN_POD = 8


def reading(pod: int, slow_rank: int | None, steps: int = 1000) -> Reading:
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


def summary_line(lead: str) -> str:
    """What the lead of one such pod writes to its main log each minute, once its history is full."""
    now = time.time()
    pod = rank_table.PodRecord(lead, "gpu-node-1", 0, None, now)
    pod.reading = reading(0, slow_rank=None)
    ranks, stacks = rank_table.table([pod])
    history = tuple(Point(now - 60 * age, 8.1, 2**35, 93, 2**36, 2.5) for age in reversed(range(MAX_POINTS)))
    usage = Usage(since=1, seconds=now)
    overview = Overview(now, len(ranks), tuple(ranks), tuple(stacks), usage=usage, history=history)
    return channel.encode(channel.pack(overview), lead).decode().rstrip("\n")
