"""Samples of where the main thread is. They are cheap enough to be taken ten times a second."""

from __future__ import annotations

import os

from . import is_library

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

_MEAN_SECONDS = 0.1
_GOLDEN_RATIO = 0.6180339887
_KEPT = 30
"""The pod's agent reads them every second."""
_OWN_FRAMES = 5
_AUTOGRAD = "/torch/autograd/"


class Samples:
    def __init__(self, thread_id: int) -> None:
        """:param thread_id: the kernel's id of the main thread."""
        self.count = 0
        self.latest: list[tuple[tuple[tuple[str, int, str], ...], bool, int, bool]] = []
        """The fields of `system.probe_reports.Sample`."""
        self._state_file = f"/proc/self/task/{thread_id}/stat"

    @property
    def pause(self) -> float:
        """The seconds until the next. They vary, so that samples cannot keep time with a program's loop."""
        return _MEAN_SECONDS * (0.5 + self.count * _GOLDEN_RATIO % 1)

    def take(self, stack: tuple[tuple[str, int, str], ...], step: int, *, is_overdue: bool) -> None:
        # The stack does not show whether a backward pass computes or waits for other ranks' gradients.
        is_computing = _AUTOGRAD in stack[0][0] and self._is_running()
        self.latest.append((stack, is_computing, step, is_overdue))
        del self.latest[:-_KEPT]
        self.count += 1

    def _is_running(self) -> bool:
        descriptor = os.open(self._state_file, os.O_RDONLY)
        try:
            return os.read(descriptor, 256).rpartition(b") ")[2].startswith(b"R")
        finally:
            os.close(descriptor)


def short_stack(innermost: FrameType) -> tuple[tuple[str, int, str], ...]:
    """The path, line and function of this frame, and of the next frames that are in the user's own code."""
    kept = [innermost]
    frame = innermost.f_back
    while frame and len(kept) <= _OWN_FRAMES:
        if not is_library(frame.f_code.co_filename):
            kept.append(frame)
        frame = frame.f_back
    return tuple([(each.f_code.co_filename, each.f_lineno or 0, each.f_code.co_name) for each in kept])
