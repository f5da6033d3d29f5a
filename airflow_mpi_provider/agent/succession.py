"""How a lead that has to leave passes the job on to the next one. The workers stay, and carry its state."""

from __future__ import annotations

import math
from dataclasses import asdict, replace
from typing import Any, Container, Mapping, NamedTuple

from . import events
from .events import AgentState, Fault, Vacancies, VolumeMark
from .job import Job
from .measures import Straggler, Usage
from .members import Member, Members
from .messages import Bye
from .publisher import Publisher
from .waiting import now

_HANDOVER_SECONDS = 1.5
"""A lead that has less of its grace period left would be killed before it had handed over."""


class Handover(NamedTuple):
    state_fields: Mapping[str, Any]
    has_found_launcher: bool
    """The command has turned out to start a launcher."""

    @property
    def state(self) -> AgentState:
        # A message has lists in place of tuples.
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in self.state_fields.items()
        }
        fields["faults"] = tuple(Fault(**fault) for fault in fields["faults"])
        fields["stragglers"] = tuple(Straggler(**straggler) for straggler in fields["stragglers"])
        fields["usage"] = fields["usage"] and Usage(**fields["usage"])
        fields["volume_mark"] = fields["volume_mark"] and VolumeMark(**fields["volume_mark"])
        fields["vacancies"] = Vacancies(**fields["vacancies"])
        return AgentState(**fields)


class Succession:
    def __init__(self, job: Job, pod_index: int, members: Members, publisher: Publisher) -> None:
        self._job = job
        self._members = members
        self._publisher = publisher
        self._follows_another = job.replaces_lead and pod_index > 0
        self._has_taken_over = False
        self._killed_at = math.inf

    @property
    def lacks_history(self) -> bool:
        """This lead follows another, and has yet to learn that one's state from a worker."""
        return self._follows_another and not self._has_taken_over

    @property
    def spare_seconds(self) -> float:
        """How much longer this lead can wait for something, and still hand over afterwards."""
        return self._killed_at - 2 * _HANDOVER_SECONDS - now()

    def note_sigterm(self) -> None:
        self._killed_at = min(self._killed_at, now() + self._job.grace)

    def can_hand_over(self, faulty: Container[Member] = ()) -> bool:
        """:param faulty: the workers that will not stay."""
        if not self._job.replaces_lead or self.lacks_history or now() > self._killed_at - _HANDOVER_SECONDS:
            return False
        workers = self._members.workers.values()
        staying = [member for member in workers if member.departure is None and member not in faulty]
        is_heard = any(each.link.is_connected and not each.is_out_of_touch for each in staying)
        return is_heard and all(member.has_agent for member in staying)

    def hand_over(self, *, has_found_launcher: bool) -> Bye:
        """The goodbye that has the workers wait for the next lead."""
        self._publisher.note_left(self._members.own.pod, needs_successor=False)
        self._publisher.publish()
        # Each worker gets a copy, so the result and the metrics stay behind. Airflow has read them.
        state = replace(self._publisher.state, result=None, metrics={}, hang=None)
        return Bye(events.HANDED_OVER, is_final=False, handover=Handover(asdict(state), has_found_launcher))

    def take_over(self) -> Handover | None:
        """Go on from the last lead's state. Returns it once, as soon as a worker has brought it."""
        if self._has_taken_over or self._members.handover is None:
            return None
        self._has_taken_over = True
        handover = Handover(*self._members.handover)
        self._publisher.inherit(handover.state)
        return handover
