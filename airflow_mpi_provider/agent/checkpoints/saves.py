"""A save that a fault has cut short."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple


class IncompleteSave(NamedTuple):
    path: Path
    finding: str
    """What shows it, as a clause."""
    replacement: Path | None = None
    """The whole checkpoint that has to be found at this path, if the program resumes from a fixed name."""
