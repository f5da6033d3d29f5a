"""What all parts of one simulation share: the clock, chance, the timeline and the nodes."""

import math
import random

from tests.simulation.loop import VirtualLoop
from tests.simulation.schedules import Schedule


class Node:
    def __init__(self, name: str) -> None:
        self.name = name
        self.faulty_since = math.inf
        """Since when one of its GPUs has been faulty."""
        self.inbound_cuts = 0
        self.outbound_cuts = 0
        self.cut_at: float | None = None
        """Since when it has been cut off without a break."""
        self.marked_at: float | None = None
        """When the cluster marked its pods, if they still have that mark."""

    @property
    def has_faulty_gpu(self) -> bool:
        return self.faulty_since < math.inf

    @property
    def is_connected(self) -> bool:
        return not (self.inbound_cuts or self.outbound_cuts)

    def delivers_to(self, other: "Node") -> bool:
        return self is other or not (self.outbound_cuts or other.inbound_cuts)

    def talks_to(self, other: "Node") -> bool:
        return self.delivers_to(other) and other.delivers_to(self)


class World:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.job = schedule.job()
        self.loop = VirtualLoop()
        self.chance = random.Random(schedule.seed)
        self.timeline: list[str] = []
        self.api_outages = 0

    @property
    def now(self) -> float:
        return self.loop.time()

    def note(self, subject: str, text: str) -> None:
        self.timeline.append(f"{self.now:8.2f}  {subject}: {text}")

    def reaches_api_server(self, node: Node) -> bool:
        return node.is_connected and not self.api_outages
