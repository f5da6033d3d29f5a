"""How the lead lets workers go, and what it then asks of Airflow."""

from __future__ import annotations

from typing import Sequence

from . import events, judge, messages
from .console import Console
from .job import Job
from .judge import Policy
from .members import Member, Members
from .publisher import Publisher
from .run import Run
from .waiting import background


class Dismissals:
    def __init__(self, job: Job, members: Members, publisher: Publisher, console: Console) -> None:
        self.has_vacancy = False
        """A worker has left after its ranks had succeeded, and no other will take its place."""
        self._job = job
        self._members = members
        self._publisher = publisher
        self._console = console

    def dismiss_leaving(self) -> None:
        """A worker that had only lost touch for a while stays."""
        for member in self._members.leaving:
            if member.departure_word == events.WORKER_FENCED:
                member.departure = None
            else:
                self._dismiss(member, needs_successor=_needs_successor(member))

    def dismiss_faulty(self, faulty: Sequence[Member], *, has_run: bool) -> None:
        """:param has_run: ranks have failed in these pods. Otherwise the check before their start has."""
        self._publisher.note_faulty([member.node for member in faulty], is_failed_check=not has_run)
        for member in faulty:
            if member is not self._members.own:
                self._dismiss_from_faulty_node(member)

    def refuse(self, faulty: Sequence[Member]) -> None:
        """Let newcomers with faulty GPUs go. The job does without them, whatever ``restart_on`` says."""
        self._publisher.note_faulty([member.node for member in faulty], is_failed_check=False)
        for member in faulty:
            self._dismiss_from_faulty_node(member)
        self._publisher.publish()

    def _dismiss_from_faulty_node(self, member: Member) -> None:
        is_evicted = member.departure_word == events.WORKER_TERMINATED
        self._dismiss(member, events.FAULTY_NODE, needs_successor=not is_evicted)

    def dismiss_if_not_needed(self, member: Member, run: Run, policy: Policy) -> None:
        """Let a worker that is leaving go at once, if the run can go on without it."""
        departure = member.departure
        assert departure is not None
        if self._job.elastic:
            background(self._drain_and_dismiss(member))
        elif member not in run.positions and self._job.optional_workers:
            self._dismiss(member, needs_successor=_needs_successor(member))
            self._publisher.publish()
        elif member not in run.positions:
            self._dismiss(member, needs_successor=False)
        elif run.go_on_without(member):
            is_replaced = judge.is_replaced(departure, policy)
            self.has_vacancy |= not is_replaced
            if departure.word == events.WORKER_FENCED:
                member.departure = None
                return
            self._console.say(f"pod {member.pod} has left after its ranks had succeeded; the job goes on")
            self._dismiss(member, needs_successor=is_replaced and _needs_successor(member))
            self._publisher.publish()

    async def _drain_and_dismiss(self, member: Member) -> None:
        if member.departure_word == events.WORKER_FENCED:
            member.departure = None
            return
        await self._members.ask([member], messages.DRAIN, self._job.grace)
        self._members.dismiss(member)

    def _dismiss(self, member: Member, word: str = events.REPLACED, *, needs_successor: bool) -> None:
        self._members.dismiss(member, word)
        self._publisher.note_left(member.pod, needs_successor=needs_successor)


def _needs_successor(member: Member) -> bool:
    """A pod that was told to stop is replaced by its Job. Any other waits for whoever watches the job."""
    departure = member.departure
    return (
        departure is not None and departure.word != events.WORKER_TERMINATED and not departure.has_successor
    )
