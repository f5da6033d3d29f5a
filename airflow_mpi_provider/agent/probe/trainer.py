"""The progress of Hugging Face's Trainer, read from the ``TrainerState`` that it keeps anyway."""

from __future__ import annotations

import sys
from time import monotonic

from . import valid_text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_KEPT_LOGS = 128
_MOST_VALUES = 32
_LONGEST_NAME = 100


class Trainer:
    def __init__(self) -> None:
        self._state: Any = None
        """It holds no model and no tensor, so keeping it keeps no memory from being freed."""
        self._read_entries = 0
        self._step = 0
        self._total = 0
        self._stepped_at = 0.0
        self._log_count = 0
        self._logs: list[tuple[float, dict[str, float]]] = []

    def look_at_frames(self, frames: list[FrameType]) -> None:
        for frame in frames if "transformers.trainer" in sys.modules else ():
            code = frame.f_code
            # Reading a frame's variables keeps their values alive, and those of this frame do not change.
            if code.co_name == "train" and code.co_filename.endswith("/transformers/trainer.py"):
                self._follow(frame.f_locals["self"].state)

    def _follow(self, state: Any) -> None:
        if state is self._state or not state.is_world_process_zero:
            return
        self.look()
        # A state that comes from a checkpoint has the entries of earlier runs.
        self._read_entries = len(state.log_history)
        self._state = state

    def look(self) -> None:
        state = self._state
        if state is None:
            return
        self._total = int(state.max_steps)
        if state.global_step != self._step:
            self._step = int(state.global_step)
            self._stepped_at = monotonic()
        entries = state.log_history[self._read_entries :]
        self._read_entries += len(entries)
        self._log_count += len(entries)
        self._logs += [(monotonic(), _numbers(entry)) for entry in entries[-_KEPT_LOGS:]]
        del self._logs[:-_KEPT_LOGS]

    def fields(self) -> tuple[object, ...] | None:
        """Those of a `system.probe_reports.Trainer`."""
        if not self._total:
            return None
        return self._step, self._total, self._stepped_at, self._log_count, self._logs


def _numbers(entry: dict[Any, Any]) -> dict[str, float]:
    numbers = [
        (valid_text(str(name))[:_LONGEST_NAME], float(value))
        for name, value in list(entry.items())
        if isinstance(value, (int, float)) and name != "step"
    ]
    return dict(numbers[:_MOST_VALUES])
