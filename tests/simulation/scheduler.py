"""The scheduler of a pool that has room for only so many pods."""

import math
from collections.abc import Callable

from tests.simulation.containers import Container, LeadContainer
from tests.simulation.world import World


class Scheduler:
    """Pods get their nodes in the order in which they were made, and keep them until they have ended."""

    def __init__(self, world: World, changed: Callable[[], None]) -> None:
        self.placed: list[Container] = []
        """All that have ever had a node, in the order in which they got it."""
        self.places_only_lead = False
        """The workers' Job has no pod that waits, since its ``parallelism`` has been lowered."""
        self.short_until = 0.0
        """When the last pod that had to wait got its node. It is infinite if one has waited to the end."""
        self.room = math.inf if world.schedule.room is None else world.schedule.room
        """For how many more pods. It is negative while the pool has more pods than it can keep."""
        self._world = world
        self._changed = changed
        self._waiting: dict[Container, Callable[[], None]] = {}

    @property
    def has_room(self) -> bool:
        return self.room > 0

    def add(self, container: Container, start: Callable[[], None]) -> None:
        """:param start: is called when the pod has its node."""
        if self.has_room and not self.places_only_lead:
            self._place(container, start)
            return
        self._world.note(container.pod, "waits for a node")
        self._waiting[container] = start
        self.short_until = math.inf

    def withdraw(self, container: Container) -> None:
        self._waiting.pop(container, None)

    def add_room(self, pods: int) -> None:
        """A negative number takes room away."""
        self.room += pods
        for container in list(self._waiting):
            is_allowed = isinstance(container, LeadContainer) or not self.places_only_lead
            if self.has_room and is_allowed:
                self._place_waiting(container)

    def _place_waiting(self, container: Container) -> None:
        self._world.note(container.pod, "gets a node")
        self._place(container, self._waiting.pop(container))
        if not self._waiting:
            self.short_until = self._world.now
        if self.places_only_lead:
            self.places_only_lead = False
            self._world.loop.after(0, self.add_room, 0)
        self._changed()

    def _place(self, container: Container, start: Callable[[], None]) -> None:
        self.room -= 1
        container.is_placed = True
        self.placed.append(container)
        start()
