"""How many workers a job with ``min_workers`` runs on: when it starts without some, and when it grows."""

from __future__ import annotations

import math
from typing import Callable, Collection, NamedTuple

from . import events
from .events import Fault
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
"""By this the hold grows with each recent setback."""
_LONGEST_HOLD_SECONDS = 1800.0
_RECENT_SECONDS = 7200.0
_SHORT_RUN_SECONDS = 300.0
"""Two losses that are this close suggest capacity that comes and goes."""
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

    @property
    def _needed(self) -> int:
        return len(self._members.positions) - self._optional

    def start_time(self, gathering_since: float, *, lacks_history: bool) -> float:
        """When the ranks start without the workers that are missing now. Infinity if too many are."""
        if not self._optional:
            return math.inf
        needed = self._needed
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

    def held_back(self) -> list[Member]:
        """The new workers that the restart after a fault leaves out, since they may soon be gone again."""
        fault = self._publisher.state.open_fault
        if not self._optional or fault is None or fault.cause == events.GROWTH or not self._setbacks():
            return []
        available = self._members.available
        # A worker whose hold is nearly over would make the ranks start again within seconds.
        arrived_after = now() - self._hold_seconds() + FIRST_HOLD_SECONDS
        newcomers = (member for member in available if not self._members.was_in_run(member))
        recent = [member for member in newcomers if member.joined_at > arrived_after]
        recent.sort(key=lambda member: member.joined_at, reverse=True)
        return recent[: max(0, len(available) - self._needed)]

    def can_refuse(self, workers: Collection[Member]) -> bool:
        """Whether a job that has run before can go on without these, none of which was in its last run."""
        if not self._optional or self._publisher.state.started_at is None:
            return False
        others = [member for member in self._members.available if member not in workers]
        return len(others) >= self._needed and not any(map(self._members.was_in_run, workers))

    def growth(self, sound: Collection[Member]) -> Growth:
        """When the current run is stopped for the workers that it does not have.

        :param sound: those of them that have passed the check of their GPUs.
        """
        if not self._publisher.state.vacant_in_run:
            return Growth()
        waiting = (member for member in self._members.available if member in sound)
        newcomers = [member for member in waiting if _is_in_touch(member)]
        if not newcomers:
            return Growth()
        first_arrival = min(member.joined_at for member in newcomers)
        return Growth(first_arrival + self._hold_seconds(), len(newcomers))

    def _hold_seconds(self) -> float:
        setbacks = self._setbacks()
        if setbacks and not self._has_restart_for_a_loss():
            # The next such loss could end a job that is able to finish as it is.
            return math.inf
        return min(_LONGEST_HOLD_SECONDS, FIRST_HOLD_SECONDS * float(_HOLD_FACTOR**setbacks))

    def _has_restart_for_a_loss(self) -> bool:
        """The budget includes the restart after a fault only once the ranks have started again."""
        budget = self._publisher.budget
        fault = self._publisher.state.open_fault
        if fault and fault.is_counted:
            budget = budget._replace(restarts=budget.restarts + 1)
        return budget.allows(is_counted=True)

    def _setbacks(self) -> int:
        """How many recent restarts were for workers that did not stay."""
        state = self._publisher.state
        since = self._unix_time() - _RECENT_SECONDS
        faults = [fault for fault in state.faults if fault.at >= since]
        setbacks = sum(map(_is_setback, faults, faults[1:]))
        if faults and not state.open_fault:
            setbacks += _has_gained_nothing(faults[-1], state.vacant_in_run)
        return setbacks


def _is_setback(fault: Fault, following: Fault) -> bool:
    """:param following: has ended the run that came after ``fault``."""
    if following.cause != events.DISRUPTION:
        return _has_gained_nothing(fault, following.vacant_in_run)
    is_short = following.began_at - (fault.resumed_at or 0) < _SHORT_RUN_SECONDS
    return fault.cause == events.GROWTH or (fault.cause == events.DISRUPTION and is_short)


def _has_gained_nothing(fault: Fault, vacant_afterwards: int) -> bool:
    """Whether this was a growth whose workers left while the ranks saved."""
    return fault.cause == events.GROWTH and vacant_afterwards >= fault.vacant_in_run


def _is_in_touch(member: Member) -> bool:
    return member.link.is_connected and member.seconds_out_of_touch < _IN_TOUCH_SECONDS
