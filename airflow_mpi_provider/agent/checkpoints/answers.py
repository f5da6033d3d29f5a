"""What a pod tells the lead about the volume. No I/O."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence


class Contents(NamedTuple):
    """A summary of the files that count as checkpoints. Any pod that shares the volume gets the same one."""

    files: int = 0
    newest: int = 0
    """The latest time of modification, in nanoseconds."""
    digest: int = 0
    """It covers each file's path, size and time of modification."""

    def has_news_since(self, earlier: Contents) -> bool:
        """Whether a file has been added or changed."""
        has_only_lost_files = self.files < earlier.files and self.newest <= earlier.newest
        return self.digest != earlier.digest and not has_only_lost_files


class Outcome(NamedTuple):
    """How one task on the volume has ended."""

    has_timed_out: bool = False
    error: str = ""
    lacks_mark: bool = False
    notices: Sequence[str] = ()
    """Lines for the log."""
    contents_fields: Sequence[Any] | None = None

    @property
    def contents(self) -> Contents | None:
        """None unless the task has read the whole folder."""
        return None if self.contents_fields is None else Contents(*self.contents_fields)
