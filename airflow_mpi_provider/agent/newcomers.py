"""The workers that arrive while the ranks of a job with ``min_workers`` run without them."""

from __future__ import annotations

import asyncio
from typing import Collection

from .dismissals import Dismissals
from .gpu_checks import GpuChecks
from .members import Member, Members
from .waiting import Changes, background


class Newcomers:
    """Their GPUs are checked while they wait, so that the ranks are not stopped for a faulty one."""

    def __init__(
        self, members: Members, gpu_checks: GpuChecks, dismissals: Dismissals, changes: Changes
    ) -> None:
        self.sound: set[Member] = set()
        """Those that have passed the check."""
        self._members = members
        self._gpu_checks = gpu_checks
        self._dismissals = dismissals
        self._changes = changes
        self._checking: asyncio.Future[None] | None = None

    def start(self, running: Collection[Member]) -> None:
        """:param running: the pods of the run that has started."""
        self._checking = background(self._check_arrivals(running))

    def stop(self) -> None:
        self.sound.clear()
        if self._checking:
            self._checking.cancel()

    async def _check_arrivals(self, running: Collection[Member]) -> None:
        def unchecked() -> list[Member]:
            waiting = (member for member in self._members.workers.values() if member not in running)
            return [member for member in waiting if member not in self.sound]

        while True:
            await self._changes.until(unchecked)
            await self._check(unchecked())

    async def _check(self, arrivals: list[Member]) -> None:
        faults = await self._gpu_checks.of_newcomers(arrivals)
        self.sound.update(member for member in arrivals if member not in faults)
        # One that has left during the check has been dismissed already.
        if faulty := [member for member in faults if not member.is_lost]:
            self._dismissals.refuse(faulty)
        self._changes.notify()
