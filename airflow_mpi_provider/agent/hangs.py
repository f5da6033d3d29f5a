"""Which rank the others wait for, from all ranks' stacks."""

from __future__ import annotations

import itertools
import re
from typing import Iterable, Mapping, NamedTuple, Sequence

_COLLECTIVE = re.compile(
    r"(?i)(?:\b|_)(?:all_?(?:reduce|gather|to_?all)|barrier|bcast|broadcast|gather|scatter|reduce_scatter"
    r"|init_process_group|monitored_barrier)\w*(?:\(|$)|\bimport MPI\b|\bimport mpi4py\.MPI|\bMPI\.(?:Init"
    r"|Fin)"
    r"|\b(?:comm\w*|world|dist|hvd|work|req\w*)\.(?:i?recv|s?send|sendrecv|reduce|wait|probe|synchronize)\w*\("
)
_WAITING_LIBRARY = re.compile(
    r"/(?:torch/distributed/(?:distributed_c10d|rendezvous)\.py|horovod/\w+/mpi_ops\.py)"
)
_MAY_WAIT = re.compile(r"/torch/(?:autograd|nn/parallel|cuda)/|/jax/")
"""Gradients are reduced, and GPUs are waited for, inside these."""
_LIBRARY = re.compile(r"-packages/|/lib/python[\d.]+/|^<frozen|^/etc/airflow-mpi")
_MAX_GROUPS = 6
_MAX_FRAMES = 8


class Frame(NamedTuple):
    path: str
    number: int
    function: str
    text: str
    """The line itself, which tells whether the rank waits in a collective."""
    is_secret: bool

    @property
    def shown_text(self) -> str:
        return "" if self.is_secret else self.text


Frames = Sequence[Frame]
"""The innermost comes first."""


class Hang(NamedTuple):
    rank: int | None
    """The suspect, if the evidence decides."""
    finding: str
    """What follows the suspect's name; without one, a whole clause."""
    stacks: list[str]


def spans(ranks: Iterable[int]) -> str:
    """
    >>> spans([0, 1, 2, 5]), spans([3])
    ('ranks 0-2, 5', 'rank 3')
    """
    ordered = sorted(ranks)
    runs = [
        [rank for _, rank in run] for _, run in itertools.groupby(enumerate(ordered), lambda x: x[1] - x[0])
    ]
    text = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:12])
    return f"rank{'s' if ordered[1:] else ''} {text}{', …' if runs[12:] else ''}"


def judge(stacks: Mapping[int, Frames], ended: Sequence[int], timed_out: Sequence[int]) -> Hang:
    """:param stacks: of the ranks that still ran. One that is not Python has an empty stack."""
    by_place: dict[tuple[object, ...], list[int]] = {}
    for rank, frames in sorted(stacks.items()):
        by_place.setdefault(tuple((frame.path, frame.number) for frame in frames), []).append(rank)
    groups = sorted(by_place.values(), key=len)
    shown = [
        f"{spans(ranks)}: {what}" for ranks, what in ((timed_out, "timed out"), (ended, "ended")) if ranks
    ]
    for ranks in groups[:_MAX_GROUPS]:
        shown += _shown(ranks, stacks[ranks[0]])
    shown += [f"and {len(groups) - _MAX_GROUPS} more stacks"] if groups[_MAX_GROUPS:] else []

    known = [ranks for ranks in groups if stacks[ranks[0]]]
    unknown = [rank for rank, frames in stacks.items() if not frames]
    waiting = [ranks for ranks in known if _waits(stacks[ranks[0]])]
    busy = [ranks for ranks in known if ranks not in waiting]
    waiters = [*timed_out, *(rank for ranks in waiting for rank in ranks)]
    if ended and not busy and (waiters or len(ended) < len(stacks)):
        return Hang(min(ended), f"ended while the others wait{_also(sorted(ended))}", shown)
    if len(unknown) == 1 and waiters and not busy:
        return Hang(unknown[0], "is the only rank that is not seen to wait; it gave no Python stack", shown)
    if len(busy) == 1 and waiters and not unknown:
        odd, others = busy[0], f"while {spans(waiters)} waited in a collective"
    elif known[1:] and len(known[0]) < len(known[1]) and len(known[0]) * 2 < len(stacks) and not unknown:
        odd, others = known[0], "unlike the other ranks"
    elif not known:
        return Hang(None, "no rank gave a Python stack, so it is not known which one hangs", shown)
    elif len(groups) == 1:
        where = _place(stacks[known[0][0]])
        return Hang(None, f"{spans(known[0])} {'are all' if known[0][1:] else 'is'} {where}", shown)
    else:
        return Hang(None, "the ranks' stacks do not show which one hangs", shown)
    return Hang(odd[0], f"hangs {_place(stacks[odd[0]])}{_also(odd)}, {others}", shown)


def _also(ranks: Sequence[int]) -> str:
    return f" (as {'do' if ranks[2:] else 'does'} {spans(ranks[1:])})" if ranks[1:] else ""


def _waits(frames: Frames) -> bool:
    innermost = frames[0]
    if _WAITING_LIBRARY.search(innermost.path) or _MAY_WAIT.search(innermost.path):
        return True
    if _LIBRARY.search(innermost.path) and _COLLECTIVE.search(innermost.function):
        return True
    # Python's import machinery has no source, so the line that imports is the one that counts.
    return bool(_COLLECTIVE.search(_without_frozen(frames)[0].text))


def _without_frozen(frames: Frames) -> Frames:
    return [frame for frame in frames if not frame.path.startswith("<frozen")] or frames


def _place(frames: Frames) -> str:
    """The innermost line of the user's own code."""
    frame = next((each for each in frames if not _LIBRARY.search(each.path)), frames[0])
    place = f"at {frame.path}, line {frame.number}, in {frame.function}"
    return f"{place} (`{frame.shown_text}`)" if frame.shown_text else place


def _shown(ranks: Sequence[int], frames: Frames) -> list[str]:
    if not frames:
        return [f"{spans(ranks)}: no Python stack"]
    frames = _without_frozen(frames)
    own = [frame for frame in frames[_MAX_FRAMES - 2 :] if not _LIBRARY.search(frame.path)]
    lines = [f"{spans(ranks)}, innermost call first:"]
    for frame in (*frames[: _MAX_FRAMES - 2], *own[:2]):
        place = f"  {frame.path}, line {frame.number}, in {frame.function}"
        lines.append((f"{place}: {frame.shown_text}" if frame.shown_text else place)[:300])
    return lines
