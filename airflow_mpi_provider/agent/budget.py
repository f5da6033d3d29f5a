"""The restart budget. The lead and Airflow both decide by it. No I/O."""

from __future__ import annotations

from typing import NamedTuple

from . import events

PROGRESS_SECONDS = 3600.0
"""Where nobody watches for checkpoints, ranks that have run for this long have made progress."""
MOST_UNCOUNTED = 100
_NOT_THE_PROGRAMS_FAULT = (events.DISRUPTION, events.HARDWARE)


class Budget(NamedTuple):
    max_restarts: int = 0
    rewards_progress: bool = False
    """The user has left ``max_restarts`` unset, so some restarts are not counted."""
    restarts: int = 0
    """How often the ranks have started again, counted or not."""
    uncounted: int = 0

    @property
    def used(self) -> int:
        return self.restarts - self.uncounted

    @property
    def may_allow_a_restart(self) -> bool:
        """Whether some fault could still be followed by one."""
        return self.allows(is_counted=self.counts(events.DISRUPTION, PROGRESS_SECONDS))

    def counts(self, cause: str, running_seconds: float, saves: int = events.Saves.UNWATCHED) -> bool:
        """Whether the restart after this fault is counted.

        :param running_seconds: from the ranks' last start to the fault.
        :param saves: one of `events.Saves`.
        """
        if cause == events.GROWTH:
            return False
        has_progress = saves == events.Saves.NEW
        if saves == events.Saves.UNWATCHED:
            has_progress = running_seconds >= PROGRESS_SECONDS
        is_excused = cause in _NOT_THE_PROGRAMS_FAULT and has_progress
        return not (self.rewards_progress and is_excused and self.uncounted < MOST_UNCOUNTED)

    def allows(self, *, is_counted: bool) -> bool:
        return not is_counted or self.used < self.max_restarts

    def used_up(self) -> Budget:
        """For an agent that must leave every restart to Airflow."""
        return self._replace(max_restarts=0, rewards_progress=False)

    def next_restart(self, *, is_counted: bool, cause: str = events.DISRUPTION) -> str:
        """The clause that announces it."""
        if cause == events.GROWTH:
            return "an uncounted restart follows"
        if is_counted:
            return f"restart {self.used + 1} of {self.max_restarts} follows"
        return "the job had made progress, so an uncounted restart follows"
