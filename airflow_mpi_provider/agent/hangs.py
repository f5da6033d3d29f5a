"""Which rank the others wait for, from all ranks' stacks."""

from __future__ import annotations

import itertools
import re
from typing import Iterable, Mapping, NamedTuple, Sequence

from .events import Hang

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
_MAX_SPANS = 12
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


def spans(ranks: Iterable[int]) -> str:
    """
    >>> spans([0, 1, 2, 5]), spans([3])
    ('ranks 0-2, 5', 'rank 3')
    """
    ordered = sorted(ranks)
    runs = []
    # Consecutive numbers have the same distance from their place in the list.
    for _, numbered in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in numbered)
        runs.append(f"{first}-{rest[-1]}" if rest else str(first))
    if len(runs) > _MAX_SPANS:
        runs = [*runs[:_MAX_SPANS], "…"]
    return f"{'ranks' if len(ordered) > 1 else 'rank'} {', '.join(runs)}"


class _Ranks:
    """The ranks of a job that hangs, sorted by what their stacks show. Groups come smallest first."""

    def __init__(self, stacks: Mapping[int, Frames], ended: Sequence[int], timed_out: Sequence[int]) -> None:
        by_place: dict[tuple[object, ...], list[int]] = {}
        for rank, frames in sorted(stacks.items()):
            by_place.setdefault(tuple((frame.path, frame.number) for frame in frames), []).append(rank)
        self.stacks = stacks
        self.ended = sorted(ended)
        self.groups = sorted(by_place.values(), key=len)
        self.known_groups = [group for group in self.groups if stacks[group[0]]]
        self.without_stack = [rank for rank, frames in stacks.items() if not frames]
        self.busy_groups = [group for group in self.known_groups if not _waits(stacks[group[0]])]
        waiting_groups = [group for group in self.known_groups if group not in self.busy_groups]
        self.waiting = [*timed_out, *(rank for group in waiting_groups for rank in group)]


class _Finding(NamedTuple):
    rank: int | None
    text: str


def _ended_early(ranks: _Ranks) -> _Finding | None:
    others_wait = ranks.waiting or len(ranks.ended) < len(ranks.stacks)
    if ranks.ended and others_wait and not ranks.busy_groups:
        return _Finding(ranks.ended[0], f"ended while the others wait{_also(ranks.ended)}")
    return None


def _only_one_without_stack(ranks: _Ranks) -> _Finding | None:
    if len(ranks.without_stack) == 1 and ranks.waiting and not ranks.busy_groups:
        text = "is the only rank that is not seen to wait; it gave no Python stack"
        return _Finding(ranks.without_stack[0], text)
    return None


def _only_one_not_waiting(ranks: _Ranks) -> _Finding | None:
    if len(ranks.busy_groups) == 1 and ranks.waiting and not ranks.without_stack:
        return _hangs(ranks, ranks.busy_groups[0], f"while {spans(ranks.waiting)} waited in a collective")
    return None


def _minority(ranks: _Ranks) -> _Finding | None:
    if len(ranks.known_groups) < 2 or ranks.without_stack:
        return None
    smallest, next_smallest = ranks.known_groups[:2]
    if len(smallest) < len(next_smallest) and 2 * len(smallest) < len(ranks.stacks):
        return _hangs(ranks, smallest, "unlike the other ranks")
    return None


def _undecided(ranks: _Ranks) -> _Finding:
    if not ranks.known_groups:
        return _Finding(None, "no rank gave a Python stack, so it is not known which one hangs")
    if len(ranks.groups) > 1:
        return _Finding(None, "the ranks' stacks do not show which one hangs")
    group = ranks.groups[0]
    verb = "are all" if len(group) > 1 else "is"
    return _Finding(None, f"{spans(group)} {verb} {_place(ranks.stacks[group[0]])}")


_RULES = (_ended_early, _only_one_without_stack, _only_one_not_waiting, _minority, _undecided)


def judge(stacks: Mapping[int, Frames], ended: Sequence[int], timed_out: Sequence[int]) -> Hang:
    """:param stacks: those of the ranks that still ran. A rank that is not Python has an empty stack."""
    ranks = _Ranks(stacks, ended, timed_out)
    finding = next(filter(None, (rule(ranks) for rule in _RULES)))
    lines = []
    if timed_out:
        lines.append(f"{spans(timed_out)}: timed out")
    if ended:
        lines.append(f"{spans(ended)}: ended")
    for group in ranks.groups[:_MAX_GROUPS]:
        lines += _shown(group, stacks[group[0]])
    if len(ranks.groups) > _MAX_GROUPS:
        lines.append(f"and {len(ranks.groups) - _MAX_GROUPS} more stacks")
    return Hang(finding.rank, finding.text, tuple(lines))


def _hangs(ranks: _Ranks, group: Sequence[int], contrast: str) -> _Finding:
    return _Finding(group[0], f"hangs {_place(ranks.stacks[group[0]])}{_also(group)}, {contrast}")


def _also(group: Sequence[int]) -> str:
    others = group[1:]
    if not others:
        return ""
    return f" (as {'do' if len(others) > 1 else 'does'} {spans(others)})"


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
