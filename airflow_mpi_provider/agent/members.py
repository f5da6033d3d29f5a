"""The lead's view of the job's pods: who has called, who holds which position, and who has left."""

from __future__ import annotations

import asyncio
import math
from dataclasses import replace
from typing import Any, Callable, Collection, Sequence

from . import events, messages
from .events import Departure
from .host import LeadHost
from .job import FENCE_SILENCE, LOST_SILENCE, Job
from .link import Connection, Link, join
from .messages import Answer, Ask, Bye, Envelope, Hello, Message, Terminating, Welcome
from .positions import Position, deal, group_of
from .waiting import Changes, background, now

_GOODBYE_SECONDS = 4.0


class Member:
    """One pod of the job."""

    def __init__(
        self, worker_id: str, own: Position, pod: str, node: str, receiver: Callable[[Member, Message], None]
    ) -> None:
        self.id = worker_id
        self.own = own
        """The position for which its pod was made. That of a pod with a new index is none of the job's."""
        self.pod = pod
        self.node = node
        self.link = Link(lambda message: receiver(self, message))
        self.has_agent = True
        self.joined_at = 0.0
        """When it first called this lead."""
        self.told_to_stop_at = math.inf
        """When the lead heard that its pod had got SIGTERM."""
        self.departure: Departure | None = None
        self.is_lost = False
        """Nothing more is expected from it, and its ranks have stopped."""
        self.answers: dict[str, Any] = {}

    @property
    def departure_word(self) -> str:
        return self.departure.word if self.departure else ""

    @property
    def seconds_out_of_touch(self) -> float:
        """For how long messages have not arrived, in one direction or in both."""
        return max(self.link.silence, self.link.undelivered)

    @property
    def is_out_of_touch(self) -> bool:
        """Whether it has killed its ranks by now, and may soon report the lead as lost."""
        return self.is_lost or self.seconds_out_of_touch > FENCE_SILENCE

    def can_reach_volume(self, job: Job) -> bool:
        """Whether it can be asked about the volume of ``checkpoints``."""
        return self.has_agent and job.roles[self.own.role].has_checkpoints


class Members:
    def __init__(
        self,
        job: Job,
        positions: Sequence[Position],
        host: LeadHost,
        changes: Changes,
        receiver: Callable[[Member, Message], None],
        departed: Callable[[Member], None],
    ) -> None:
        role = job.roles[0]
        identity = host.identity
        own_position = Position(role.name, 0, role.first_index)
        self.own = Member("", own_position, identity.pod, identity.node, self._receive)
        self.positions = positions
        self.workers: dict[str, Member] = {}
        """Those that have called and have not been dismissed, by their ids."""
        self.handover: Sequence[Any] | None = None
        """What the last lead has left with the workers."""
        self._job = job
        self._host = host
        self._changes = changes
        self._receiver = receiver
        self._departed = departed
        self._id = host.new_id()
        self._by_name = {position.name: position for position in positions}
        self._by_group = {position.group: position for position in positions}
        self._held: dict[Position, str] = {}
        self._in_run_by_name: dict[str, Member] = {}
        self._goodbye: Bye | None = None

    def start(self, own_pod: Link) -> None:
        join(self.own.link, own_pod)
        if self.positions:
            background(self._tick())

    @property
    def leaving(self) -> list[Member]:
        return [member for member in self.workers.values() if member.departure]

    @property
    def is_complete(self) -> bool:
        return len(self.workers) >= len(self.positions) and not self.vacant

    @property
    def vacant(self) -> list[Position]:
        return self.vacant_without(())

    @property
    def available(self) -> list[Member]:
        """The workers that would get a position if the ranks started now."""
        return [self.workers[worker] for worker in self._dealt().values()]

    def was_in_run(self, member: Member) -> bool:
        """Whether this pod has had a position in the current run, or else in the last one."""
        return member is self.own or member.id in self._held.values()

    def vacant_without(self, workers: Collection[Member]) -> list[Position]:
        dealt = self._dealt_without(workers)
        return [position for position in self.positions if position not in dealt]

    def renamed_hosts(self) -> dict[str, str]:
        """For each position that a pod of another name holds, the two host names. A vacant one has ""."""
        names = {position.name: self.workers[worker].own.name for position, worker in self._held.items()}
        names[f"{self.own.own.name}-0"] = f"{self.own.own.name}-{self._host.identity.pod_index}"
        prefix = f"{self._job.name}-"
        renamed = {prefix + first: prefix + current for first, current in names.items() if first != current}
        unheld = [position for position in self.positions if position not in self._held]
        vacant = unheld if self._job.optional_workers else []
        return {**renamed, **{prefix + position.name: "" for position in vacant}}

    def deal(self, held_back: Collection[Member] = ()) -> dict[Member, Position]:
        """Fix the positions for a run. They come in the order of their ranks.

        :param held_back: the workers that get none.
        """
        self._held = self._dealt_without(held_back)
        workers = {self.workers[self._held[each]]: each for each in self.positions if each in self._held}
        self._in_run_by_name = {position.name: member for member, position in workers.items()}
        self._in_run_by_name.update({member.own.name: member for member in workers})
        return {self.own: self.own.own, **workers}

    def _dealt_without(self, workers: Collection[Member]) -> dict[Position, str]:
        ids = {member.id for member in workers}
        return {position: worker for position, worker in self._dealt().items() if worker not in ids}

    def _dealt(self) -> dict[Position, str]:
        present = {member.id: member.own for member in self.workers.values() if not member.departure}
        # A pod's own variables and host name may give its number, and then no other pod can stand in for it.
        is_flexible = self._job.renumbers_workers or not (self._job.has_launcher or self._job.prints_in_pods)
        return deal(self.positions, present, self._held, is_flexible=is_flexible)

    async def ask(
        self,
        asked: Sequence[Member],
        task: str,
        seconds: float | None = None,
        give_up: Callable[[], bool] = bool,
        argument: str = "",
    ) -> dict[Member, Any]:
        """Have these pods do a task. Returns the answers once each pod has answered or is lost."""
        for member in asked:
            member.answers.pop(task, None)
            member.link.send(Ask(task, argument))

        def is_done() -> bool:
            return give_up() or all(member.is_lost or task in member.answers for member in asked)

        await self._changes.until(is_done, seconds)
        return {member: member.answers[task] for member in asked if task in member.answers}

    def dismiss(self, member: Member, word: str = events.REPLACED) -> None:
        member.link.send(Bye(word, is_final=True))
        member.is_lost = True
        self.workers.pop(member.id, None)

    async def say_goodbye(self, goodbye: Bye) -> None:
        """Return when the workers have hung up."""
        self._goodbye = goodbye
        for member in self.workers.values():
            member.link.send(self._goodbye)

        def have_hung_up() -> bool:
            return all(member.is_lost or not member.link.is_connected for member in self.workers.values())

        await self._changes.until(have_hung_up, _GOODBYE_SECONDS)

    def admit(self, connection: Connection, hello: Hello) -> None:
        position = self._made_for(hello.name)
        if position is None:
            connection.abort()
            return
        member = self.workers.get(hello.worker_id)
        if member is None and hello.lead_id is None and self._goodbye is None:
            member = Member(hello.worker_id, position, hello.pod, hello.node, self._receive)
            member.joined_at = now()
            self.workers[member.id] = member
            self._take_over(hello)
        if member is None or member.is_lost:
            refusal = self._goodbye or Bye(events.REPLACED, is_final=True)
            connection.send(Envelope(Welcome(self._id, refusal.termination_message, refusal.is_final)))
            connection.receiver = lambda _: None
            return
        connection.send(Envelope(Welcome(self._id)))
        connection.on_close = self._changes.notify
        member.link.attach(connection)
        self._changes.notify()

    def _made_for(self, name: str) -> Position | None:
        if name in self._by_name or not self._job.renumbers_workers:
            return self._by_name.get(name)
        alike = self._by_group.get(group_of(name))
        return alike._replace(name=name) if alike else None

    def _take_over(self, hello: Hello) -> None:
        """Learn what a worker knows from the last lead."""
        if hello.position in self._by_name:
            self._held.setdefault(self._by_name[hello.position], hello.worker_id)
        self.handover = self.handover or hello.handover

    def admit_plain(self, name: str, link: Link) -> Callable[[], None]:
        host_name = f"{self._job.name}-{name}"
        member = Member(self._host.new_id(), self._by_name[name], host_name, "", self._receive)
        member.has_agent = False
        self.workers[member.id] = member
        join(member.link, link)
        if self._goodbye:
            member.link.send(self._goodbye)
        self._changes.notify()
        return lambda: self._lose(member, events.WORKER_LOST)

    def link_to(self, name: str) -> Link | None:
        # A copy of the hostfile that `setup` has made still has the positions' names.
        member = self._in_run_by_name.get(name)
        return member.link if member and member.id in self.workers else None

    def needs_worker(self, name: str) -> bool:
        present = [member for member in self.workers.values() if not member.departure]
        return all(member.own.name != name for member in present) and bool(self.vacant)

    def note_departure(self, member: Member, word: str, began_at: float) -> None:
        """A worker that has lost touch for a while may leave for good afterwards."""
        earlier = member.departure
        if earlier and earlier.word != events.WORKER_FENCED:
            return
        if earlier:
            began_at = min(began_at, earlier.began_at)
        host = f"{self._job.name}-{member.own.name}"
        has_successor = member.is_lost and self._has_successor(member)
        member.departure = Departure(member.pod, host, word, began_at, has_successor)
        self._departed(member)
        self._changes.notify()

    def _lose(self, member: Member, word: str) -> None:
        if member.is_lost:
            return
        member.is_lost = True
        if self._goodbye is None:
            self.note_departure(member, word, now() - member.link.silence)
        if member.departure and self._has_successor(member):
            member.departure = replace(member.departure, has_successor=True)
        self._changes.notify()

    def _has_successor(self, member: Member) -> bool:
        others = (other for other in self.workers.values() if other is not member and not other.is_lost)
        successors = sum(other.link.is_connected and self._succeeds(other, member) for other in others)
        if not successors or not self._job.renumbers_workers:
            return successors > 0
        # A pod that was made for a vacant position says nothing about this worker.
        alike = (position for position in self.positions if position.group == member.own.group)
        return successors > sum(self._held.get(position) not in self.workers for position in alike)

    def _succeeds(self, other: Member, member: Member) -> bool:
        if not self._job.renumbers_workers:
            return other.own == member.own
        # Such a Job uses an index again after a crash too, so only a new index shows a disruption.
        is_spare = other.id not in self._held.values() and member.id in self._held.values()
        return is_spare and other.own.group == member.own.group and other.own != member.own

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(1)
            for member in list(self.workers.values()):
                if member.has_agent and not member.is_lost:
                    self._check(member)
            self._changes.notify()

    def _check(self, member: Member) -> None:
        link = member.link
        link.tick()
        if link.silence > LOST_SILENCE:
            self._lose(member, events.WORKER_SILENT if link.is_connected else events.WORKER_LOST)
        elif not link.is_connected and link.silence > 1 and self._has_successor(member):
            # Its node has closed the connection and its successor is here, so its container has ended.
            self._lose(member, events.WORKER_LOST)
        elif not link.is_connected and now() > member.told_to_stop_at + self._job.grace:
            # Its kubelet has killed it by now. In a full pool no successor comes to show that.
            self._lose(member, events.WORKER_LOST)
        elif link.undelivered > LOST_SILENCE and self._goodbye is None:
            # It does not hear us, and is about to end. Only its silence proves that its ranks have stopped.
            self.note_departure(member, events.WORKER_SILENT, now() - link.undelivered)

    def _receive(self, member: Member, message: Message) -> None:
        if member.is_lost:
            return
        is_output = isinstance(message, messages.Data) and message.stream == messages.OUTPUT
        if is_output or isinstance(message, messages.Measured):
            # These come all the time, and seldom change what anyone waits for.
            self._receiver(member, message)
            return
        if isinstance(message, (messages.Data, messages.CommandExited)):
            self._host.handle_command(message)
            return
        if isinstance(message, Answer):
            member.answers[message.task] = message.value
        elif isinstance(message, Terminating):
            member.told_to_stop_at = now()
            self.note_departure(member, events.WORKER_TERMINATED, now())
        else:
            self._receiver(member, message)
        self._changes.notify()
