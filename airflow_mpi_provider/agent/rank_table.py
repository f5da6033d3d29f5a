"""The pods' last readings as one table of ranks. It is pure."""

from __future__ import annotations

from typing import Iterable, Sequence

from .hangs import spans
from .limits import GpuIdleness
from .measures import Point, Rank, Stack, Training
from .readings import GpuLoad, RankReading, Reading, TrainerReading


class PodRecord:
    """What the lead knows of one pod in the current run."""

    def __init__(self, name: str, node: str, number: int, idleness: GpuIdleness | None, at: float) -> None:
        self.name = name
        self.node = node
        self.number = number
        """Its place among the job's pods."""
        self.idleness = idleness
        """None for a pod that reads no GPUs."""
        self.reading = Reading()
        self.read_at = at
        self.gpus: Sequence[GpuLoad] = ()
        self.gpus_read_at = at
        self.cpus = 0.0
        self.peak_memory_bytes = 0


def table(pods: Sequence[PodRecord]) -> tuple[list[Rank], list[Stack]]:
    """In a job without ranks, such as MXNet's, each pod's program stands in for one."""
    has_ranks = any(rank.rank is not None for pod in pods for rank in pod.reading.ranks)
    rows = [
        (pod.number if rank.rank is None else rank.rank, pod, rank, _gpus_of(pod, index))
        for pod in pods
        for index, rank in enumerate(pod.reading.ranks)
        if rank.rank is not None or not has_ranks
    ]
    rows.sort(key=lambda row: row[0])
    groups: dict[tuple[str, ...], list[int]] = {}
    for number, _, rank, _ in rows:
        if rank.line:
            groups.setdefault(_stack_key(rank), []).append(number)
    keys = sorted(groups, key=lambda key: len(groups[key]))
    places = {key: place for place, key in enumerate(keys)}
    ranks = [
        Rank(
            rank=number,
            pod=pod.name,
            node=pod.node,
            is_running=rank.is_running,
            steps=rank.steps,
            steps_per_second=_rounded(rank.steps_per_second),
            cpus=rank.cpus,
            memory_bytes=rank.memory_bytes,
            gpu_utilization=_mean(load.utilization for load in gpus),
            gpu_memory_bytes=most_gpu_memory(gpus),
            waiting_share=rank.waiting_share,
            stack=places.get(_stack_key(rank)),
        )
        for number, pod, rank, gpus in rows
    ]
    return ranks, [Stack(spans(groups[key]), key[0], key[1:]) for key in keys]


def _stack_key(rank: RankReading) -> tuple[str, ...]:
    return (rank.line, *rank.frames)


def _gpus_of(pod: PodRecord, index: int) -> Sequence[GpuLoad]:
    """In a container, nvidia-smi cannot say which process uses a GPU. By convention they go in order."""
    each, rest = divmod(len(pod.gpus), len(pod.reading.ranks))
    return pod.gpus if rest else pod.gpus[index * each : (index + 1) * each]


def training(ranks: Sequence[Rank], trainer: TrainerReading | None) -> Training | None:
    first = next((rank for rank in ranks if rank.steps), None)
    if trainer is None:
        return Training(first.steps or 0, first.steps_per_second) if first else None
    rate = trainer.steps_per_second
    left = round(max(0, trainer.total - trainer.step) / rate) if rate else None
    return Training(trainer.step, _rounded(rate), trainer.total, left)


def moment(at: float, pods: Sequence[PodRecord], ranks: Sequence[Rank]) -> Point:
    gpus = [load for pod in pods for load in pod.gpus]
    return Point(
        at=at,
        cpus=round(sum(pod.cpus for pod in pods), 2),
        memory_bytes=max(pod.reading.memory_bytes for pod in pods),
        gpu_utilization=_mean(load.utilization for load in gpus),
        gpu_memory_bytes=most_gpu_memory(gpus),
        steps_per_second=next((rank.steps_per_second for rank in ranks if rank.steps), None),
    )


def most_gpu_memory(gpus: Iterable[GpuLoad]) -> int | None:
    return max((load.memory_bytes for load in gpus if load.memory_bytes is not None), default=None)


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(sum(known) / len(known), 1) if known else None


def _rounded(rate: float | None) -> float | None:
    return None if rate is None else float(f"{rate:.3g}")
