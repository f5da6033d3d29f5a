"""The files that the probes write, one for each Python process."""

from __future__ import annotations

import contextlib
import marshal
import os
from typing import Any, Mapping, NamedTuple, Sequence

_MAX_BYTES = 1024 * 1024
_READ_TRIES = 3


class Sample(NamedTuple):
    stack: tuple[tuple[str, int, str], ...]
    """The innermost frame, and then those of the user's own code."""
    is_computing: bool
    """It is in a backward pass, and keeps a processor busy."""
    step: int
    """It is 0 unless the process counts its steps."""
    is_overdue: bool
    """That step has taken longer than usual."""


class Trainer(NamedTuple):
    """The state of Hugging Face's Trainer."""

    step: int
    total: int
    stepped_at: float
    log_count: int
    logs: Sequence[tuple[float, dict[str, float]]]
    """The last entries of its log, with their times."""


class Report(NamedTuple):
    """Times are those of ``time.monotonic``. `facts.Process` describes the fields that it has too."""

    wrapper: int
    ancestor: int
    """The nearest process above it that has a probe, or 0 if the wrapper comes first."""
    program: str
    is_launcher: bool
    launched_as: tuple[int, int] | None
    """The rank and the local size in a launcher's variables, which it may only have inherited."""
    folder: str
    output: str
    """What its standard output is, such as ``pipe:[1234]``."""
    started_at: float
    at: float
    moved_at: float
    """When its stack or a count last changed."""
    stack: Sequence[tuple[str, int, str]]
    """The path, line and function of the main thread's frames, the innermost first."""
    sample_count: int
    samples: Sequence[Any]
    """The fields of the last few of them, each a `Sample`."""
    exception: Sequence[str]
    has_joined: bool
    is_in_group: bool
    group_rank: int | None
    group_size: int | None
    largest_group: int
    backend: str
    collectives: Mapping[str, int]
    steps: int
    stepped_at: float
    has_exact_steps: bool
    """Of an optimizer that ``torch.compile`` has compiled, at most one step is counted for each report."""
    trainer: Sequence[Any] | None
    """The fields of a `Trainer`."""
    alone: str
    has_other_collectives: bool
    rendezvous: tuple[int | None, int, str] | None


def pids_in(folder: str) -> list[int]:
    with contextlib.suppress(OSError):
        return [int(name) for name in os.listdir(folder) if name.isdigit()]
    return []


def read_report(folder: str, pid: int) -> Report | None:
    """A probe writes over its file, so only two equal reads show a whole report."""
    with contextlib.suppress(OSError, ValueError, EOFError, TypeError), open(f"{folder}/{pid}", "rb") as file:
        earlier = os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0)
        for _ in range(_READ_TRIES):
            data = os.pread(file.fileno(), min(len(earlier) + 4096, _MAX_BYTES), 0)
            if data == earlier:
                return Report(**marshal.loads(data))
            earlier = data
    return None


def remove_report(folder: str, pid: int) -> None:
    with contextlib.suppress(OSError):
        os.unlink(f"{folder}/{pid}")
