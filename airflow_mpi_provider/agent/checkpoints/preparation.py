"""What the lead has the pods do on the volume before each start of the ranks."""

from __future__ import annotations

import asyncio
from typing import Callable, Collection, Sequence

from .. import events, messages
from ..console import Console
from ..events import Saves, Verdict, VolumeMark
from ..job import Job
from ..members import Member, Members
from ..publisher import Publisher
from .answers import Contents, Outcome
from .watch import Watch

_NOTICE_SECONDS = 15.0
_MOST_NAMED = 3
_REMEDY = "Use a ReadWriteMany claim or a path that all nodes share, or keep the job on one node"


class Preparation:
    def __init__(
        self, job: Job, members: Members, publisher: Publisher, console: Console, new_id: Callable[[], str]
    ) -> None:
        self._job = job
        self._members = members
        self._publisher = publisher
        self._console = console
        self._new_id = new_id
        self._checked: set[Member] = set()
        """The pods that need no check of their volume before the next start."""
        self._has_set_aside = False
        self._contents: Contents | None = None
        """What the folder holds for the next start, if that is known."""

    @property
    def is_done(self) -> bool:
        pods = self._pods()
        return not pods or (self._has_set_aside and self._checked.issuperset(pods))

    @property
    def saves(self) -> Saves:
        """What the next run begins with. Only a budget that rewards progress has a use for surveys."""
        is_watched = self._contents is not None and self._job.budget.rewards_progress
        return Saves.NONE_NEW if is_watched else Saves.UNWATCHED

    def watch_run(self, pods: Collection[Member]) -> Watch:
        """Ranks have started in these pods, so the next start has to be prepared anew."""
        watch = Watch(self._job, self._members, self._publisher, pods, self._contents)
        self._checked.clear()
        self._has_set_aside = False
        self._contents = None
        return watch

    async def take_step(self, give_up: Callable[[], bool]) -> Verdict | None:
        """Returns the verdict if the job cannot use the volume. A step that a pod leaves is taken again."""
        pods = self._pods()
        unchecked = [member for member in pods if member not in self._checked]
        mark = self._publisher.state.volume_mark
        if not unchecked:
            return await self._set_aside(pods[0], give_up)
        if mark is None:
            return await self._write_mark(pods, give_up)
        return await self._find_mark(unchecked, mark, give_up)

    def _pods(self) -> list[Member]:
        pods = (self._members.own, *self._members.workers.values())
        return [member for member in pods if member.can_reach_volume(self._job) and not member.departure]

    async def _write_mark(self, pods: Sequence[Member], give_up: Callable[[], bool]) -> Verdict | None:
        writer = pods[0]
        mark = VolumeMark(f"mark-{self._new_id()}", writer.pod, writer.node)
        outcomes = await self._ask([writer], messages.WRITE_MARK, give_up, mark.name)
        outcome = outcomes.get(writer)
        if outcome and outcome.error:
            # No pod can be checked without a mark.
            self._checked.update(pods)
        elif outcome and not outcome.has_timed_out:
            self._publisher.note_volume_mark(mark)
            self._checked.add(writer)
        return self._timeout_among(outcomes)

    async def _find_mark(
        self, pods: Sequence[Member], mark: VolumeMark, give_up: Callable[[], bool]
    ) -> Verdict | None:
        outcomes = await self._ask(pods, messages.FIND_MARK, give_up, mark.name)
        self._checked.update(outcomes)
        apart = [member for member, outcome in outcomes.items() if outcome.lacks_mark]
        if not apart:
            return self._timeout_among(outcomes)
        return self._failure(
            f"the pods do not share {self._job.checkpoints_source}, which `checkpoints` names: what "
            f"{_place(mark.pod, mark.node)} wrote there is missing in {_places(apart)}. {_REMEDY}"
        )

    async def _set_aside(self, pod: Member, give_up: Callable[[], bool]) -> Verdict | None:
        outcomes = await self._ask([pod], messages.SET_ASIDE, give_up)
        if outcome := outcomes.get(pod):
            self._has_set_aside = True
            self._contents = outcome.contents
            for notice in outcome.notices:
                self._say(notice)
        return self._timeout_among(outcomes)

    async def _ask(
        self, pods: Sequence[Member], task: str, give_up: Callable[[], bool], argument: str = ""
    ) -> dict[Member, Outcome]:
        """The wait has an end, since each pod limits its own time for a task."""

        def must_stop() -> bool:
            return give_up() or any(member.departure for member in pods)

        source = self._job.checkpoints_source
        waiting = f"the ranks start when the checkpoints on {source} have been checked"
        notice = asyncio.get_running_loop().call_later(_NOTICE_SECONDS, self._console.say, waiting)
        answers = await self._members.ask(pods, task, give_up=must_stop, argument=argument)
        notice.cancel()
        outcomes = {member: Outcome(*answer) for member, answer in answers.items()}
        for member, outcome in outcomes.items():
            if outcome.error:
                self._say(f"pod {member.pod} could not check {source}: {outcome.error}")
        return outcomes

    def _say(self, text: str) -> None:
        """A file's name may hold a line break, and what follows must not be taken for an event."""
        self._console.say(" ".join(text.splitlines()))

    def _timeout_among(self, outcomes: dict[Member, Outcome]) -> Verdict | None:
        waiting = [member for member, outcome in outcomes.items() if outcome.has_timed_out]
        if not waiting:
            return None
        return self._failure(
            f"{self._job.checkpoints_source}, which `checkpoints` names, does not answer in "
            f"{_places(waiting)}. Check its server, and its mount on the node"
        )

    def _failure(self, reason: str) -> Verdict:
        self._console.say(reason)
        return Verdict(events.VOLUME, reason, exit_code=1)


def _place(pod: str, node: str) -> str:
    return f"pod {pod} on node {node}" if node else f"pod {pod}"


def _places(members: Sequence[Member]) -> str:
    named = ", ".join(_place(member.pod, member.node) for member in members[:_MOST_NAMED])
    return f"{named} and {len(members) - _MOST_NAMED} more" if len(members) > _MOST_NAMED else named
