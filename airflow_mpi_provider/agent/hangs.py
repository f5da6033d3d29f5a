"""Which rank the others wait for, from all ranks' stacks and counts of collectives."""

from __future__ import annotations

import itertools
import re
from typing import Iterable, Mapping, NamedTuple, Sequence

from .events import Hang
from .probe import is_library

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
_SYNCHRONIZES = re.compile(r"\.(?:item|cpu|tolist|numpy|to|cuda|synchronize)\(")
"""Under NCCL a collective returns at once, and the rank waits at the next of these calls."""
_MAX_SPANS = 12
_MAX_GROUPS = 6
_MAX_FRAMES = 8
_MAX_DESCRIPTION = 300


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

    @property
    def description(self) -> str:
        place = f"{self.path}, line {self.number}, in {self.function}"
        return (f"{place}: {self.shown_text}" if self.shown_text else place)[:_MAX_DESCRIPTION]

    @property
    def short_place(self) -> str:
        return f"{self.path.rpartition('/')[2]:.80}:{self.number} in {self.function:.80}"


Frames = Sequence[Frame]
"""The innermost comes first."""


class Counts(NamedTuple):
    """How many collectives one rank has entered, by the names of its process groups."""

    entered: Mapping[str, int]
    is_exact: bool
    """Otherwise the rank may have entered more since."""
    is_gloo: bool = False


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

    def __init__(
        self,
        stacks: Mapping[int, Frames],
        ended: Sequence[int],
        timed_out: Sequence[int],
        counts: Mapping[int, Counts],
    ) -> None:
        by_place: dict[tuple[object, ...], list[int]] = {}
        for rank, frames in sorted(stacks.items()):
            by_place.setdefault(tuple((frame.path, frame.number) for frame in frames), []).append(rank)
        self.stacks = stacks
        self.ended = sorted(ended)
        self.timed_out = timed_out
        self.counts = counts
        self.groups = sorted(by_place.values(), key=len)
        self.known_groups = [group for group in self.groups if stacks[group[0]]]
        self.without_stack = [rank for rank, frames in stacks.items() if not frames]
        self.busy_groups = [group for group in self.known_groups if not may_wait(stacks[group[0]])]
        waiting_groups = [group for group in self.known_groups if group not in self.busy_groups]
        self.waiting = [*timed_out, *(rank for group in waiting_groups for rank in group)]
        self.surely_waiting = {rank for group in waiting_groups if _waits(stacks[group[0]]) for rank in group}
        self.joining = [rank for rank, frames in stacks.items() if _is_joining(frames)]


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


def _behind(ranks: _Ranks) -> _Finding | None:
    """The rank that has not entered a collective that others have, and waits for nobody itself."""
    if not all(rank in ranks.counts and ranks.counts[rank].is_exact for rank in ranks.stacks):
        return None
    most: dict[str, int] = {}
    fewest: dict[str, int] = {}
    for rank, counts in ranks.counts.items():
        for group, count in counts.entered.items():
            most[group] = max(count, most.get(group, count))
            if rank in ranks.stacks:
                fewest[group] = min(count, fewest.get(group, count))

    def is_suspect(rank: int) -> bool:
        entered = ranks.counts[rank].entered
        is_behind = any(count < most[group] for group, count in entered.items())
        is_ahead = any(count > fewest[group] for group, count in entered.items())
        return is_behind and not is_ahead and not _shows_its_wait(ranks, rank)

    suspects = [rank for rank in sorted(ranks.stacks) if ranks.stacks[rank] and is_suspect(rank)]
    if not suspects:
        return None
    same_stack = next(each for each in ranks.groups if suspects[0] in each)
    alike = [rank for rank in same_stack if rank in suspects]
    entered = ranks.counts[alike[0]].entered
    group = next(group for group, count in entered.items() if count < most[group])
    ahead = [rank for rank, counts in ranks.counts.items() if counts.entered.get(group, 0) > entered[group]]
    return _hangs(ranks, alike, f"while {spans(ahead)} waited in a collective that it had not entered")


def _shows_its_wait(ranks: _Ranks, rank: int) -> bool:
    """Gloo counts ``send`` and ``recv`` too, so a rank that waits can seem behind. Its stack tells."""
    if rank in ranks.surely_waiting:
        return True
    return ranks.counts[rank].is_gloo and bool(ranks.busy_groups) and may_wait(ranks.stacks[rank])


def _not_at_rendezvous(ranks: _Ranks) -> _Finding | None:
    absent = [group for group in ranks.groups if group[0] not in ranks.joining]
    late = [group for group in absent if group[0] not in ranks.counts]
    if not ranks.joining or not late:
        return None
    frames = ranks.stacks[late[0][0]]
    where = f"is {_place(frames)}" if frames else "runs no Python"
    waiting = f"{spans(ranks.joining)} waited in init_process_group"
    return _Finding(
        late[0][0], f"has not reached the rendezvous, and {where}{_also(late[0])}, while {waiting}"
    )


def _only_one_not_waiting(ranks: _Ranks) -> _Finding | None:
    if len(ranks.busy_groups) != 1 or not ranks.waiting or ranks.without_stack:
        return None
    [busy] = ranks.busy_groups
    # Any line can wait for a GPU, so many ranks at one line are not blamed for a few that only may wait.
    if len(busy) > len(ranks.waiting) and not (ranks.timed_out or ranks.surely_waiting):
        return None
    return _hangs(ranks, busy, f"while {spans(ranks.waiting)} waited in a collective")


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


_RULES = (
    _ended_early,
    _behind,
    _not_at_rendezvous,
    _only_one_without_stack,
    _only_one_not_waiting,
    _minority,
    _undecided,
)


def is_decided_by_counts(
    stacks: Mapping[int, Frames], timed_out: Sequence[int], counts: Mapping[int, Counts]
) -> bool:
    return _behind(_Ranks(stacks, (), timed_out, counts)) is not None


def judge(
    stacks: Mapping[int, Frames],
    ended: Sequence[int],
    timed_out: Sequence[int],
    counts: Mapping[int, Counts] = {},
) -> Hang:
    """:param stacks: those of the ranks that still ran. A rank that is not Python has an empty stack."""
    ranks = _Ranks(stacks, ended, timed_out, counts)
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
    return Hang(finding.rank, finding.text, tuple(lines), is_at_rendezvous=bool(ranks.joining))


def _hangs(ranks: _Ranks, group: Sequence[int], contrast: str) -> _Finding:
    return _Finding(group[0], f"hangs {_place(ranks.stacks[group[0]])}{_also(group)}, {contrast}")


def _also(group: Sequence[int]) -> str:
    others = group[1:]
    if not others:
        return ""
    return f" (as {'do' if len(others) > 1 else 'does'} {spans(others)})"


def may_wait(frames: Frames) -> bool:
    """Whether a rank with this stack can be waiting for another."""
    innermost = frames[0]
    return _waits(frames) or bool(_MAY_WAIT.search(innermost.path) or _SYNCHRONIZES.search(innermost.text))


def _waits(frames: Frames) -> bool:
    innermost = frames[0]
    if _WAITING_LIBRARY.search(innermost.path):
        return True
    if is_library(innermost.path) and _COLLECTIVE.search(innermost.function):
        return True
    # Python's import machinery has no source, so the line that imports is the one that counts.
    return bool(_COLLECTIVE.search(_without_frozen(frames)[0].text))


def _is_joining(frames: Frames) -> bool:
    return any(frame.function == "init_process_group" for frame in frames)


def _without_frozen(frames: Frames) -> Frames:
    return [frame for frame in frames if not frame.path.startswith("<frozen")] or frames


def own_frame(frames: Frames) -> Frame:
    """The innermost line of the user's own code."""
    return next((each for each in frames if not is_library(each.path)), frames[0])


def _place(frames: Frames) -> str:
    frame = own_frame(frames)
    place = f"at {frame.path}, line {frame.number}, in {frame.function}"
    return f"{place} (`{frame.shown_text}`)" if frame.shown_text else place


def _shown(ranks: Sequence[int], frames: Frames) -> list[str]:
    if not frames:
        return [f"{spans(ranks)}: no Python stack"]
    frames = _without_frozen(frames)
    own = [frame for frame in frames[_MAX_FRAMES - 2 :] if not is_library(frame.path)]
    lines = [f"{spans(ranks)}, innermost call first:"]
    lines += [f"  {frame.description}" for frame in (*frames[: _MAX_FRAMES - 2], *own[:2])]
    return lines
