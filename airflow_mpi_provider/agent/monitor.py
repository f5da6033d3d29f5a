"""What the lead makes of its pods' readings: the overview, the usage, stragglers and idle GPUs."""

from __future__ import annotations

import heapq
from typing import Callable, Iterable, Sequence

from . import limits, rank_table
from .job import Job, Role
from .limits import GpuIdleness
from .measures import MAX_STRAGGLERS, Overview, Rank, Straggler, Usage
from .rank_table import PodRecord
from .readings import GpuLoad, Reading, TrainerReading
from .stragglers import Stragglers
from .usage_log import UsageLog
from .waiting import now

_MAX_RANKS = 4096
_MAX_STACKS = 64
_FULLEST_PODS = 4
_SHORTEST_SECONDS = 0.5
"""Readings that are closer together give no useful rate."""


class Monitor:
    def __init__(self, job: Job, unix_time: Callable[[], float]) -> None:
        self.log = UsageLog()
        self._job = job
        self._unix_time = unix_time
        self._pods: dict[str, PodRecord] = {}
        self._stragglers = Stragglers()
        self._trainer: TrainerReading | None = None
        self._counted_at = now()
        self._has_news = False

    def begin_run(self) -> None:
        self._pods = {}
        self._stragglers = Stragglers()
        self._trainer = None
        self._counted_at = now()
        self._has_news = False

    def add_pod(self, name: str, node: str, number: int, role: Role, *, has_agent: bool) -> None:
        idleness = GpuIdleness(asks_for_gpus=role.asks_for_gpus) if self._job.reads_gpus(role) else None
        if idleness and not has_agent:
            idleness.add((), now())
        self._pods[name] = PodRecord(name, node, number, idleness, now())

    def note_departure(self, name: str) -> None:
        """No further reading comes from this pod, and the run may go on without it."""
        if pod := self._pods.get(name):
            pod.reading = Reading(ranks=[rank._replace(is_running=False) for rank in pod.reading.ranks])
            pod.cpus = 0
            pod.idleness = None

    def add(self, name: str, reading: Reading) -> None:
        pod = self._pods.get(name)
        if pod is None:
            return
        self.log.add_usage(
            Usage(self._unix_time(), now() - self._counted_at, reading.cpu_seconds, reading.peak_memory_bytes)
        )
        self._counted_at = now()
        if now() >= pod.read_at + _SHORTEST_SECONDS:
            pod.cpus = reading.cpu_seconds / (now() - pod.read_at)
        pod.read_at = now()
        pod.reading = reading
        pod.peak_memory_bytes = max(pod.peak_memory_bytes, reading.peak_memory_bytes)
        if reading.gpus is not None:
            self._add_gpus(pod, reading.gpus)
        for rank in reading.ranks:
            if rank.rank is not None and rank.profile:
                self._stragglers.add(rank.rank, rank.profile)
        if reading.trainer:
            self._add_trainer(reading.trainer)
        self._has_news = True

    def _add_trainer(self, trainer: TrainerReading) -> None:
        """Ranks that train apart each have a Trainer, and the first rank's is shown."""
        if self._trainer is None or (trainer.rank or 0) <= (self._trainer.rank or 0):
            self._trainer = trainer

    def _add_gpus(self, pod: PodRecord, gpus: Sequence[GpuLoad]) -> None:
        seconds = now() - pod.gpus_read_at
        known = [load.utilization for load in gpus if load.utilization is not None]
        usage = Usage(
            read_gpu_seconds=seconds * len(known),
            busy_gpu_seconds=seconds * sum(known) / 100,
            peak_gpu_memory_bytes=rank_table.most_gpu_memory(gpus),
        )
        self.log.add_usage(usage)
        pod.gpus = gpus
        pod.gpus_read_at = now()
        if pod.idleness:
            pod.idleness.add(gpus, now())

    def take_overview(self) -> Overview | None:
        """None if no reading has arrived since the last one. Each overview is a moment of the history."""
        pods = list(self._pods.values())
        if not self._has_news or not pods:
            return None
        self._has_news = False
        at = self._unix_time()
        ranks, stacks = rank_table.table(pods)
        if not ranks:
            return None
        if any(rank.is_running for rank in ranks):
            self.log.add_moment(rank_table.moment(at, pods, ranks))
        overview = Overview(
            at=at,
            rank_count=len(ranks),
            ranks=tuple(ranks),
            stacks=tuple(stacks),
            stragglers=self._find_stragglers(ranks),
            training=rank_table.training(ranks, self._trainer),
            usage=self.log.usage,
        )
        is_too_large = len(ranks) > _MAX_RANKS or len(stacks) > _MAX_STACKS
        return overview.with_ranks(_MAX_RANKS, _MAX_STACKS) if is_too_large else overview

    def _find_stragglers(self, ranks: Sequence[Rank]) -> tuple[Straggler, ...]:
        readings = (rank for pod in self._pods.values() for rank in pod.reading.ranks)
        sampled = [
            each.rank for each in readings if each.rank is not None and each.is_running and each.profile
        ]
        self._stragglers.judge(sampled)
        rows = {rank.rank: rank for rank in ranks}
        findings = [each for each in self._stragglers.findings if each.rank in rows]
        return tuple(
            Straggler(each.rank, rows[each.rank].pod, rows[each.rank].node, each.line, each.lost_share)
            for each in findings[:MAX_STRAGGLERS]
        )

    @property
    def idle_seconds(self) -> float:
        return limits.idle_seconds(self._idleness())

    @property
    def hides_idleness(self) -> bool:
        return limits.hides_idleness(self._idleness())

    def _idleness(self) -> list[GpuIdleness]:
        return [pod.idleness for pod in self._pods.values() if pod.idleness]

    def usual_place(self) -> str:
        """Where most ranks are, as a clause. It is empty if none has a stack."""
        _, stacks = rank_table.table(list(self._pods.values()))
        return f"{stacks[-1].ranks} spent the time at {stacks[-1].line}" if stacks else ""

    def memory_of(self, number: int) -> int | None:
        """What a rank holds, or the most that it has held if it has ended."""
        readings = (rank for pod in self._pods.values() for rank in pod.reading.ranks)
        return next((rank.memory_bytes for rank in readings if rank.rank == number), None)

    def memory_peaks(self, wanted: Iterable[str]) -> dict[str, int]:
        """The most that these pods, and the fullest ones, have held in this run."""
        fullest = heapq.nlargest(_FULLEST_PODS, self._pods.values(), key=lambda pod: pod.peak_memory_bytes)
        named = [self._pods[name] for name in wanted if name in self._pods]
        return {pod.name: pod.peak_memory_bytes for pod in (*fullest, *named) if pod.peak_memory_bytes}
