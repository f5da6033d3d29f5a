"""The lead's questions about the GPUs of the pods that host ranks."""

from __future__ import annotations

from typing import Callable, Iterable

from . import messages
from .console import Console
from .events import GpuFault
from .gpus import Health
from .job import Job
from .members import Member, Members

_AFTER_RUN_SECONDS = 12.0
_BEFORE_RUN_SECONDS = 75.0
"""These outlast a pod's own limits. A pod that has not answered by then has passed."""


class GpuChecks:
    def __init__(self, job: Job, members: Members, console: Console) -> None:
        self._job = job
        self._members = members
        self._console = console
        self._passed: set[Member] = set()
        """Those that are ready for the next run."""

    async def before_run(self, *, is_restart: bool, give_up: Callable[[], bool]) -> dict[Member, GpuFault]:
        """Check the pods that have not passed since the last run."""
        task = messages.CHECK_BEFORE_RESTART if is_restart else messages.CHECK_BEFORE_START
        unchecked = self.unchecked
        faults = await self._check(unchecked, task, _BEFORE_RUN_SECONDS, give_up)
        if not give_up():
            self._passed.update(member for member in unchecked if member not in faults)
        return faults

    async def of_newcomers(self, newcomers: Iterable[Member]) -> dict[Member, GpuFault]:
        """Check workers that wait beside a run. They are checked again before their ranks start."""
        pods = self._with_ranks(newcomers)
        return await self._check(pods, messages.CHECK_BEFORE_START, _BEFORE_RUN_SECONDS, bool)

    async def after_run(self, pods: Iterable[Member]) -> dict[Member, GpuFault]:
        return await self._check(self._with_ranks(pods), messages.CHECK_AFTER_RUN, _AFTER_RUN_SECONDS, bool)

    @property
    def unchecked(self) -> list[Member]:
        pods = self._with_ranks((self._members.own, *self._members.workers.values()))
        return [member for member in pods if member not in self._passed]

    def note_start(self) -> None:
        self._passed.clear()

    def _with_ranks(self, pods: Iterable[Member]) -> list[Member]:
        """A launcher's pod may see all GPUs of its node, and uses none."""
        if not self._job.checks_gpus:
            return []
        return [member for member in pods if self._job.roles[member.own.role].ranks]

    async def _check(
        self, pods: list[Member], task: str, seconds: float, give_up: Callable[[], bool]
    ) -> dict[Member, GpuFault]:
        faults = {}
        for member, answer in (await self._members.ask(pods, task, seconds, give_up)).items():
            health = Health(*answer)
            if health.warning:
                self._console.say(f"in pod {member.pod}, {health.warning}")
            if health.fault:
                faults[member] = GpuFault(member.pod, member.node, health.fault)
                self._console.say(faults[member].description)
        return faults
