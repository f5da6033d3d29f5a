"""How many workers a job with ``min_workers`` runs on: when it starts without some, and when it grows."""

from __future__ import annotations

import math
from typing import Callable, Collection, NamedTuple

from . import events
from .job import Job
from .members import Member, Members
from .publisher import Publisher
from .waiting import now

LAST_CALL_SECONDS = 10.0
"""How long the ranks wait for the other workers at their first start, and after training has stopped."""
SHORTEST_CALL_SECONDS = 3.0
"""A dead node is noticed only after that time. A successor for which there is room still gets this long."""
_HISTORY_SECONDS = 30.0
"""How long a lead that follows another waits for one of that lead's workers."""
FIRST_HOLD_SECONDS = 10.0
"""How long a further worker has to stay before the ranks start again for it."""
_HOLD_FACTOR = 4
"""By this the hold grows with each recent growth that a loss has followed."""
_LONGEST_HOLD_SECONDS = 1800.0
_RECENT_SECONDS = 7200.0
_IN_TOUCH_SECONDS = 3.0


class Growth(NamedTuple):
    at: float = math.inf
    newcomers: int = 0


class Sizing:
    def __init__(
        self, job: Job, members: Members, publisher: Publisher, unix_time: Callable[[], float]
    ) -> None:
        self._optional = job.optional_workers
        self._members = members
        self._publisher = publisher
        self._unix_time = unix_time

    def start_time(self, gathering_since: float, *, lacks_history: bool) -> float:
        """When the ranks start without the workers that are missing now. Infinity if too many are."""
        if not self._optional:
            return math.inf
        needed = len(self._members.positions) - self._optional
        arrivals = sorted(member.joined_at for member in self._members.available)
        if len(arrivals) < needed:
            return math.inf
        enough_at = max([gathering_since, *arrivals[:needed]])
        if lacks_history:
            return enough_at + _HISTORY_SECONDS
        state = self._publisher.state
        fault = state.open_fault
        if fault is None:
            return enough_at + LAST_CALL_SECONDS
        if len(self._members.vacant) <= state.vacant_in_run:
            # The job has lost nobody, so no successor is on its way.
            return enough_at
        stopped_at = now() - (self._unix_time() - fault.began_at)
        return max(stopped_at + LAST_CALL_SECONDS, enough_at + SHORTEST_CALL_SECONDS)

    def growth(self, running: Collection[Member]) -> Growth:
        """When the run of these pods is stopped for the workers that have arrived since its start."""
        if not self._publisher.state.vacant_in_run:
            return Growth()
        waiting = (member for member in self._members.available if member not in running)
        newcomers = [member for member in waiting if _is_in_touch(member)]
        if not newcomers:
            return Growth()
        first_arrival = min(member.joined_at for member in newcomers)
        return Growth(first_arrival + self._hold_seconds(), len(newcomers))

    def _hold_seconds(self) -> float:
        since = self._unix_time() - _RECENT_SECONDS
        causes = [fault.cause for fault in self._publisher.state.faults if fault.at >= since]
        undone = list(zip(causes, causes[1:])).count((events.GROWTH, events.DISRUPTION))
        if undone and not self._publisher.budget.allows(is_counted=True):
            # The next such loss could end a job that is able to finish as it is.
            return math.inf
        return min(_LONGEST_HOLD_SECONDS, FIRST_HOLD_SECONDS * float(_HOLD_FACTOR**undone))


def _is_in_touch(member: Member) -> bool:
    return member.link.is_connected and member.seconds_out_of_touch < _IN_TOUCH_SECONDS
