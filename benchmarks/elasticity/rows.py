"""The runs' outcomes as rows of the table."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from benchmarks.elasticity.outcome import Change, Outcome
from benchmarks.elasticity.ways import PEERS, Ours, Peer, Way
from benchmarks.table import Row, Seconds, figure

Outcomes = Mapping[Way, Sequence[Outcome]]


@dataclass(frozen=True)
class _Measure:
    name: str
    value: Callable[[Outcome], float]
    goal: Fraction | None = None
    """The most time that we may take, as a share of the peer's."""


_MEASURES = (
    _Measure("Time lost when a node goes and nothing replaces it", lambda each: each.loss.lost_seconds),
    _Measure("Time lost when it returns", lambda each: each.growth.lost_seconds),
    _Measure("Time lost to both", lambda each: each.lost_seconds, Fraction(1, 2)),
    _Measure("The node's return → first step at full size", lambda each: each.growth.first_step),
)


def table(outcomes: Outcomes, runs: int) -> Iterator[Row]:
    """A peer that has no outcome is left out."""
    measured_peers = [peer for peer in PEERS if outcomes.get(peer)]
    our_outcomes = outcomes.get(Ours(), ())
    for measure in _MEASURES:
        ours = _seconds(measure, our_outcomes, runs) if our_outcomes else None
        if not measured_peers:
            yield Row(measure.name, str(ours or "not measured"))
        for peer in measured_peers:
            yield _comparison(measure, ours, peer, _seconds(measure, outcomes[peer], runs))
    yield _timeline("Seconds after the node's loss", outcomes, lambda each: each.loss)
    yield _timeline("Seconds after the node's return", outcomes, lambda each: each.growth)


def _seconds(measure: _Measure, outcomes: Sequence[Outcome], runs: int) -> Seconds:
    remark = f"; only {len(outcomes)} of {runs} runs" if len(outcomes) < runs else ""
    return Seconds.of([measure.value(each) for each in outcomes], remark)


def _comparison(measure: _Measure, ours: Seconds | None, peer: Peer, theirs: Seconds) -> Row:
    compared = f"{theirs}, {peer}"
    if ours is None:
        return Row(measure.name, "not measured", compared)
    ratio = ours.median / theirs.median
    if measure.goal is None:
        return Row(measure.name, str(ours), compared, figure(ratio))
    return Row(measure.name, str(ours), compared, figure(ratio), f"≤ {measure.goal}", ratio <= measure.goal)


def _timeline(name: str, outcomes: Outcomes, change: Callable[[Outcome], Change]) -> Row:
    typical = {way: _typical([change(each) for each in found]) for way, found in outcomes.items() if found}
    compared = "; ".join(f"{typical[peer]}, {peer}" for peer in PEERS if peer in typical)
    return Row(name, typical.get(Ours(), "not measured"), compared)


def _typical(changes: Sequence[Change]) -> str:
    last_old_step = statistics.median(each.last_old_step for each in changes)
    ranks_started = statistics.median(each.ranks_started for each in changes)
    first_step = statistics.median(each.first_step for each in changes)
    return (
        f"last old step {last_old_step:.1f} → ranks started {ranks_started:.1f} → "
        f"first step {first_step:.1f} s"
    )
