"""Doing something whenever a value has changed, but not too often."""

import time

_SLOWEST = 30.0


class Pace:
    """The pause grows with the job's age, so a short job looks live and a long one costs little."""

    __slots__ = ("_began", "_done", "_done_at", "_quickest", "due_in")

    def __init__(self, quickest: float) -> None:
        self._quickest = quickest
        self._began = self._done_at = time.monotonic()
        self._done: object = None
        self.due_in: float | None = None
        """Seconds until a change that is being held back is due."""

    def is_due(self, value: object) -> bool:
        pause = min(_SLOWEST, max(self._quickest, (self._done_at - self._began) / 4))
        self.due_in = max(0, self._done_at + pause - time.monotonic()) if self.differs(value) else None
        return self.due_in == 0

    def differs(self, value: object) -> bool:
        return value != self._done

    def done(self, value: object) -> None:
        self._done, self._done_at, self.due_in = value, time.monotonic(), None
