"""The runs' outcomes as rows of the table."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

from benchmarks.healing import outcome, peers
from benchmarks.healing.cases import CRASH, FAULTS, HANG, OURS, PLAIN, TOTAL_GOAL, Case, Fault, Selection
from benchmarks.healing.outcome import Outcome, Recovery
from benchmarks.table import Row, Seconds, figure

Outcomes = Mapping[Case, Sequence[Outcome]]

_IN_PLACE_SECONDS = 3
"""The goal for the time from noticing a crash or a hang to the start of new ranks."""


def table(selection: Selection, outcomes: Outcomes) -> Iterator[Row]:
    for kind in selection.kinds:
        yield from _time_lost(selection, outcomes, kind)
        yield from _restart_in_place(outcomes, kind)
        for fault in selection.faults:
            yield from _timeline(outcomes, kind, fault)


def _time_lost(selection: Selection, outcomes: Outcomes, kind: str) -> Iterator[Row]:
    ours = {fault: _lost(selection, outcomes, Case(kind, OURS, fault)) for fault in selection.faults}
    plain = {fault: _lost(selection, outcomes, Case(kind, PLAIN, fault)) for fault in selection.faults}
    for fault in selection.faults:
        yield _comparison(fault.description, kind, ours[fault], plain[fault], fault.goal)
    if selection.faults == FAULTS:
        yield _comparison("all of these", kind, _total(ours), _total(plain), TOTAL_GOAL)


def _lost(selection: Selection, outcomes: Outcomes, case: Case) -> Seconds | None:
    seconds = [each.lost_seconds for each in outcomes.get(case, ())]
    if not seconds:
        return None
    remark = ""
    if capped := seconds.count(case.fault.cap):
        remark += f"; {capped} not recovered in {figure(case.fault.cap)} s"
    if len(seconds) < selection.runs:
        remark += f"; only {len(seconds)} of {selection.runs} runs"
    return Seconds.of(seconds, remark)


def _total(by_fault: Mapping[Fault, Seconds | None]) -> Seconds | None:
    parts = [lost for lost in by_fault.values() if lost is not None]
    if len(parts) < len(by_fault):
        return None
    return Seconds(
        median=sum(part.median for part in parts),
        least=sum(part.least for part in parts),
        most=sum(part.most for part in parts),
    )


def _comparison(faults: str, kind: str, ours: Seconds | None, plain: Seconds | None, goal: Fraction) -> Row:
    measure = f"Time lost to {faults}, `{kind}`"
    our_text = str(ours or "not measured")
    plain_text = f"{plain or 'not measured'}, {peers.NAMES[kind]}"
    if ours is None or plain is None:
        return Row(measure, our_text, plain_text)
    ratio = ours.median / plain.median
    if goal < 1:
        return Row(measure, our_text, plain_text, figure(ratio), f"≤ {goal}", ratio <= goal)
    # The spread is that of our own runs, since a single slow run of a peer would excuse any loss.
    is_within_spread = ours.least <= plain.median
    return Row(measure, our_text, plain_text, figure(ratio), "≤ 1, within the spread", is_within_spread)


def _restart_in_place(outcomes: Outcomes, kind: str) -> Iterator[Row]:
    medians = []
    for fault in (CRASH, HANG):
        noticed = [each for each in _recoveries(outcomes, Case(kind, OURS, fault)) if outcome.NOTICED in each]
        if not noticed:
            return
        medians.append(
            statistics.median(each[outcome.RANKS_STARTED] - each[outcome.NOTICED] for each in noticed)
        )
    yield Row(
        f"Noticing → new ranks started, in place (crash / hang), `{kind}`",
        f"{' / '.join(map(figure, medians))} s",
        goal=f"≤ {_IN_PLACE_SECONDS} s",
        met=max(medians) <= _IN_PLACE_SECONDS,
    )


def _timeline(outcomes: Outcomes, kind: str, fault: Fault) -> Iterator[Row]:
    ours = _typical(_recoveries(outcomes, Case(kind, OURS, fault)))
    plain = _typical(_recoveries(outcomes, Case(kind, PLAIN, fault)))
    subject = fault.description if fault.count == 1 else f"each of {fault.description}"
    if ours or plain:
        yield Row(f"Seconds after {subject}, `{kind}`", ours, plain)


def _recoveries(outcomes: Outcomes, case: Case) -> list[Recovery]:
    return [recovery for each in outcomes.get(case, ()) for recovery in each.recoveries]


def _typical(recoveries: Sequence[Recovery]) -> str:
    """The median time of each milestone that most of the recoveries passed."""
    medians: Recovery = {}
    for milestone in outcome.MILESTONES:
        seconds = [recovery[milestone] for recovery in recoveries if milestone in recovery]
        if len(seconds) > len(recoveries) / 2:
            medians[milestone] = statistics.median(seconds)
    return outcome.describe(medians) if medians else ""
