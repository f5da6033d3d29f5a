"""How the lead learns whether a run has saved a checkpoint, which is progress for the restart budget."""

from __future__ import annotations

import asyncio
from typing import Collection

from .. import messages
from ..events import Saves
from ..job import Job
from ..members import Member, Members
from ..publisher import Publisher
from ..waiting import background, now
from .answers import Contents, Outcome

_SURVEY_SECONDS = (1.0, 15.0)
"""The time between surveys grows with the run's age, from the first of these to the second."""
_PAUSE_PER_SURVEY = 20
"""A survey is followed by a pause of at least this many times its length, which spares a slow volume."""
_LAST_SURVEY_SECONDS = 20.0


class Watch:
    """It lasts for one run, and stops looking at the first new checkpoint."""

    def __init__(
        self,
        job: Job,
        members: Members,
        publisher: Publisher,
        pods: Collection[Member],
        before: Contents | None,
    ) -> None:
        """:param pods: those of the run, in the order of their ranks.
        :param before: what the folder held before the run, if that is known.
        """
        self._job = job
        self._members = members
        self._publisher = publisher
        self._pods = pods
        self._before = before
        self._has_noted_trainer = False
        self._surveying = background(self._keep_surveying())

    def note_trainer(self) -> None:
        """A probe has seen Hugging Face's Trainer. The folder keeps that fact for later tries."""
        if not self._has_noted_trainer and (pod := self._pod()):
            self._has_noted_trainer = True
            pod.link.send(messages.Ask(messages.NOTE_TRAINER))

    def stop(self) -> None:
        self._surveying.cancel()

    async def look_after_run(self, seconds: float) -> None:
        """Look once more, now that the ranks have ended.

        :param seconds: the most time that the lead can spare.
        """
        self.stop()
        deadline = now() + min(seconds, _LAST_SURVEY_SECONDS)
        while self._is_looking and now() < deadline and (pod := self._pod()):
            await self._survey(pod, messages.SURVEY_AFTER_RUN, deadline - now())
            if not pod.is_lost:
                return

    @property
    def _is_looking(self) -> bool:
        return self._publisher.state.saves == Saves.NONE_NEW

    def _pod(self) -> Member | None:
        """Rank 0 is the usual writer, and no cache hides its files from its own pod."""
        reachable = (member for member in self._pods if member.link.is_connected and not member.is_lost)
        return next((member for member in reachable if member.can_reach_volume(self._job)), None)

    async def _keep_surveying(self) -> None:
        shortest, longest = _SURVEY_SECONDS
        began_at = now()
        await asyncio.sleep(shortest)
        while self._is_looking:
            asked_at = now()
            if pod := self._pod():
                await self._survey(pod, messages.SURVEY)
            by_age = min(longest, (now() - began_at) / 10)
            await asyncio.sleep(max(shortest, by_age, _PAUSE_PER_SURVEY * (now() - asked_at)))

    async def _survey(self, pod: Member, task: str, seconds: float | None = None) -> None:
        answers = await self._members.ask([pod], task, seconds)
        contents = Outcome(*answers[pod]).contents if answers else None
        if contents is None or self._before is None or not contents.has_news_since(self._before):
            return
        self._publisher.note_new_checkpoint()
        # The workers' termination messages tell Airflow of it if the lead is lost.
        for member in self._pods:
            member.link.send(messages.Saved())
