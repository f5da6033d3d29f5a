"""The steps of PyTorch's optimizers: how many there were, and how long one usually takes."""

from __future__ import annotations

from time import monotonic

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

_KEPT_TIMES = 32
_FEWEST_TIMES = 3
_USUAL_SHARE = 0.7
"""This share of all steps counts as usual. It covers both kinds of step where two optimizers take turns."""
_MARGIN = 1.15


class Steps:
    def __init__(self, on_first: Callable[[], None]) -> None:
        self.is_compiling: Callable[[], bool] = bool
        self._on_first = on_first
        self.reset()

    def reset(self) -> None:
        self.count = 0
        self.is_exact = True
        self._times = [0.0] * _KEPT_TIMES
        self._has_compiled_step = False
        self._usual_seconds = 0.0

    @property
    def last_at(self) -> float:
        return self._times[self.count % _KEPT_TIMES]

    def hook(self, optimizer: object, args: object, kwargs: object) -> None:
        """PyTorch calls this in the program's thread, after each step of any optimizer."""
        if self.is_compiling():
            # A count would make torch.compile compile again at each step, so the thread counts instead.
            self._has_compiled_step = True
            return
        self._add()
        if self.count == 1:
            self._on_first()

    def _add(self) -> None:
        self._times[(self.count + 1) % _KEPT_TIMES] = monotonic()
        self.count += 1

    def look(self) -> None:
        if self._has_compiled_step:
            self._has_compiled_step = False
            self.is_exact = False
            self._add()
        times = sorted(filter(None, self._times))
        if len(times) >= _FEWEST_TIMES:
            lengths = sorted(end - start for start, end in zip(times, times[1:]))
            self._usual_seconds = _MARGIN * lengths[int(_USUAL_SHARE * (len(lengths) - 1))]

    @property
    def current(self) -> int:
        """Tells the current step from others. It is 0 where that is not possible."""
        return self.count if self.is_exact else 0

    def is_overdue(self) -> bool:
        """Whether the current step has taken longer than usual, as when a rank saves or evaluates."""
        return self.current > 0 and monotonic() > self.last_at + self._usual_seconds
