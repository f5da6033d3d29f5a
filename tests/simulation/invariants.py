"""What must hold under every schedule. Each invariant yields a sentence for each violation."""

import itertools
import math
import re
import traceback
from collections.abc import Iterator
from typing import NamedTuple

from airflow_mpi_provider.agent import events, judge
from tests.simulation import size_invariants
from tests.simulation.containers import EPOCH, Container, LeadContainer
from tests.simulation.faults import Hit
from tests.simulation.schedules import (
    FROM_THE_START,
    ApiOutage,
    Break,
    BreakGpu,
    Cut,
    Evict,
    Hang,
    Kill,
    Raise,
)
from tests.simulation.simulation import Simulation
from tests.simulation.task import DELETION_SPREAD, Stop
from tests.simulation.training import Generation, Rank, result_of
from tests.simulation.world import Node

_HARMLESS_OUTAGE = 10.0
"""Seconds without a connection that a job must survive."""
_HALF_OPEN_SECONDS = 8.0
"""How long it takes to notice that a connection is half open, and to make another."""
_SIMULTANEOUS_SECONDS = 2.0
"""The judge does not promise to tell the order of faults that are this close."""
_DELIVERY_SECONDS = 1.0
_REDIAL_SECONDS = 4.0
_ROUNDING_SECONDS = 1e-6
_IN_FLIGHT_SECONDS = 0.1
"""What happens this shortly before the lead stops the ranks may reach it only afterwards."""
_EXIT_SECONDS = 3.0
"""How long a pod may take to end once the job's ranks have."""


class _Ending(NamedTuple):
    """The lead's verdict on one generation."""

    restarts: int
    cause: str
    reason: str

    @property
    def blamed_rank(self) -> int | None:
        named = re.search(r"rank (\d+) in pod", self.reason)
        return int(named[1]) if named else None


def _endings(run: Simulation) -> list[_Ending]:
    state = run.state
    endings = [_Ending(fault.restart, fault.cause, fault.reason) for fault in state.faults]
    has_ended_between_runs = bool(state.faults) and state.faults[-1].resumed_at is None
    if state.verdict and not has_ended_between_runs:
        endings.append(_Ending(state.restarts, state.verdict.cause, state.verdict.reason))
    return endings


def _faults(run: Simulation) -> list[events.Fault]:
    """Those of the lead's restarts that were not for a growth."""
    return [fault for fault in run.state.faults if fault.cause != events.GROWTH]


def _outage(hit: Hit) -> float:
    """For how long this fault keeps messages from arriving."""
    if isinstance(hit.fault, Cut):
        return hit.fault.seconds
    if isinstance(hit.fault, Break) and hit.fault.told in ("lead", "neither"):
        return _HALF_OPEN_SECONDS
    return 0


def _outage_of(run: Simulation, *nodes: Node, before: float = math.inf) -> float:
    hits = (hit for hit in run.hits if hit.fault.at <= before and set(hit.nodes) & set(nodes))
    return sum(map(_outage, hits))


def _has_long_outage(run: Simulation) -> bool:
    return sum(map(_outage, run.hits)) > _HARMLESS_OUTAGE


def _lead_of(run: Simulation, rank: Rank) -> LeadContainer:
    """The lead that has started this rank."""
    return next(
        lead
        for lead in run.cluster.leads
        for state in lead.states
        if state.phase == events.RUNNING and state.restarts == rank.generation.restarts
    )


def _evictions(run: Simulation) -> list[Hit]:
    return [hit for hit in run.hits if isinstance(hit.fault, Evict)]


def _evicted(run: Simulation) -> list[Container]:
    return [hit.container for hit in _evictions(run) if hit.container]


def _rank_hits(run: Simulation, restarts: int, *kinds: type) -> list[Hit]:
    hits = (hit for hit in run.hits if isinstance(hit.fault, kinds))
    return [hit for hit in hits if hit.rank and hit.rank.generation.restarts == restarts]


def nothing_raises(run: Simulation) -> Iterator[str]:
    for error in run.world.loop.errors:
        yield "".join(traceback.format_exception(error))


def every_run_ends(run: Simulation) -> Iterator[str]:
    if not run.is_over():
        yield "the attempt has not ended"
    verdict = run.state.verdict
    if (
        verdict
        and verdict.cause == events.TIME_LIMIT
        and run.schedule.replaces_workers
        and not run.task.lost_node
        and not _has_lacked_room(run)
    ):
        yield f"the lead has waited in vain for a worker: {verdict.termination_message}"


def _has_lacked_room(run: Simulation) -> bool:
    return run.cluster.scheduler.short_until > 0


def generations_never_overlap(run: Simulation) -> Iterator[str]:
    """If a spare worker is at hand, the next generation starts as soon as the lead reports the restart."""
    generations = run.cluster.training.generations
    for state in run.cluster.states:
        if state.phase == events.RESTARTING and state.restarts in generations:
            yield from _running_after(generations[state.restarts], state.at - EPOCH, "the lead's restart")
    for old, new in itertools.combinations(generations.values(), 2):
        yield from _running_after(old, new.began_at, f"the start of generation {new.restarts}")


def _running_after(generation: Generation, moment: float, event: str) -> Iterator[str]:
    for rank in generation.ranks:
        if rank.stopped_at > moment + _ROUNDING_SECONDS:
            yield f"{rank} ran until {rank.stopped_at:.2f}, after {event} at {moment:.2f}"


def attempts_never_overlap(run: Simulation) -> Iterator[str]:
    """A lead that has never reached both servers cannot tell a cut from a network policy."""
    lead = run.cluster.lead
    can_notice_cut = lead.has_reached_dns and lead.has_reached_api_server
    next_attempt_at = run.task.next_attempt_at or math.inf
    has_witness = any(each.node is not lead.node for each in run.cluster.workers)
    for rank in run.cluster.training.ranks:
        if rank.stopped_at > next_attempt_at and (can_notice_cut or has_witness):
            yield f"{rank} ran until {rank.stopped_at:.2f}, and a new attempt from {next_attempt_at:.2f}"


def budget_holds(run: Simulation) -> Iterator[str]:
    # The last lead lacks the history if all workers of the one before it have gone.
    state = max(reversed(run.cluster.states), key=lambda each: each.restarts)
    if state.restarts - state.uncounted > run.schedule.max_restarts:
        yield f"{state.restarts} restarts were used"
    for restarts, generation in run.cluster.training.generations.items():
        numbers = [rank.number for rank in generation.ranks]
        if restarts > state.restarts or len(set(numbers)) < len(numbers):
            yield f"generation {restarts} had a start that was not counted"


def saves_are_set_aside_between_runs(run: Simulation) -> Iterator[str]:
    if not run.schedule.has_checkpoints:
        return
    training = run.cluster.training
    for rank in training.ranks:
        if any(rank.started_at < moment < rank.stopped_at for moment in training.set_aside_at):
            yield f"saves were set aside while {rank} ran"
    starts = [0.0, *(generation.began_at for generation in training.generations.values())]
    for earlier, start in itertools.pairwise(starts):
        if not any(earlier < moment <= start for moment in training.set_aside_at):
            yield f"ranks started at {start:.2f} although no saves had been set aside"


def only_progress_spares_the_budget(run: Simulation) -> Iterator[str]:
    generations = run.cluster.training.generations
    for fault in _faults(run) if run.schedule.has_checkpoints else ():
        has_saved = fault.restart in generations and generations[fault.restart].steps > 0
        if not fault.is_counted and not has_saved:
            yield f"generation {fault.restart} saved nothing, and its restart was not counted"
        if fault.is_counted and has_saved and _is_excusable(run, fault):
            yield f"generation {fault.restart} saved a checkpoint, and its restart was counted"


def _is_excusable(run: Simulation, fault: events.Fault) -> bool:
    """After a cut or a short grace period, there may be no pod or no time to look for a checkpoint."""
    is_looked_for = not _has_long_outage(run) and run.schedule.save_seconds < run.schedule.grace - 4
    is_looked_for &= not any(isinstance(hit.fault, Evict) and hit.fault.grace for hit in run.hits)
    is_excused = fault.cause in (events.DISRUPTION, events.HARDWARE)
    return run.schedule.rewards_progress and is_excused and is_looked_for


def only_listed_causes_restart(run: Simulation) -> Iterator[str]:
    restart_on = run.schedule.restart_on
    names = {events.HARDWARE: "hardware", events.STALLED: "stall", events.COLLECTIVE_TIMEOUT: "stall"}
    for fault in _faults(run):
        hits = _rank_hits(run, fault.restart, Raise, Kill)
        codes = {hit.fault.code if isinstance(hit.fault, Raise) else 137 for hit in hits}
        is_listed = names.get(fault.cause) in restart_on or not codes.isdisjoint(restart_on)
        if fault.cause != events.DISRUPTION and not is_listed:
            yield f"the job restarted after {fault.reason!r}"


def culprit_was_hit_first(run: Simulation) -> Iterator[str]:
    for ending in _endings(run):
        if "has a faulty GPU" in ending.reason:
            is_right = _names_faulty_node(run, ending)
        elif ending.cause in (events.EXIT, events.HARDWARE):
            is_right = _is_right_failure(run, ending)
        elif ending.cause in (events.STALLED, events.COLLECTIVE_TIMEOUT):
            is_right = _is_right_hang(run, ending)
        else:
            is_right = ending.cause != events.DISRUPTION or _is_right_disruption(run, ending)
        if not is_right:
            yield f"generation {ending.restarts} has the wrong verdict {ending.cause}: {ending.reason}"


def _names_faulty_node(run: Simulation, ending: _Ending) -> bool:
    faulty = [each for each in run.cluster.containers if each.node.has_faulty_gpu]
    return any(f"pod {each.pod} on node {each.node.name} " in ending.reason for each in faulty)


def no_rank_starts_on_a_faulty_gpu(run: Simulation) -> Iterator[str]:
    """This is checked for the GPUs that were faulty from the start."""
    for hit in run.hits:
        if isinstance(hit.fault, BreakGpu) and hit.fault.at == FROM_THE_START and hit.container:
            node = hit.container.node.name
            yield from (
                f"{rank} ran on {node}" for rank in run.cluster.training.ranks if rank.node.name == node
            )


def _known_by(run: Simulation, hit: Hit) -> float:
    """By when the lead has heard of this fault. It has no other clock by which to order faults."""
    assert hit.rank
    known_by = hit.fault.at + _SIMULTANEOUS_SECONDS
    for other in run.hits:
        is_on_the_way = hit.rank.node in other.nodes or _lead_of(run, hit.rank).node in other.nodes
        if is_on_the_way and other.fault.at <= known_by:
            known_by = max(known_by, other.fault.at + _outage(other) + _REDIAL_SECONDS)
    return known_by


def _is_right_failure(run: Simulation, ending: _Ending) -> bool:
    hits = _rank_hits(run, ending.restarts, Raise, Kill)
    blamed = next((hit for hit in hits if hit.rank and hit.rank.number == ending.blamed_rank), None)
    if blamed is None:
        return False
    is_hardware = isinstance(blamed.fault, Raise) and blamed.fault.is_hardware
    is_first = all(blamed.fault.at <= _known_by(run, hit) for hit in hits)
    return is_first and is_hardware == (ending.cause == events.HARDWARE)


def _is_right_hang(run: Simulation, ending: _Ending) -> bool:
    hung = [hit.rank.number for hit in _rank_hits(run, ending.restarts, Hang) if hit.rank]
    return bool(hung) and ending.blamed_rank in (None, *hung)


def _is_right_disruption(run: Simulation, ending: _Ending) -> bool:
    """A disruption excuses no failure that came before it, unless it ends the lead."""
    began = [hit.fault.at for hit in _evictions(run)] + run.task.made_room_at
    if run.task.stop:
        began.append(run.task.stopped_at)
    if _has_long_outage(run):
        began += [hit.fault.at for hit in run.hits if _outage(hit)]
    if not began:
        return False
    if ending.reason.startswith(("this pod", "pod lead", "the last lead")):
        return True
    failures = _rank_hits(run, ending.restarts, Raise, Kill)
    return all(min(began) <= _known_by(run, hit) + _SIMULTANEOUS_SECONDS for hit in failures)


def success_has_its_result(run: Simulation) -> Iterator[str]:
    state = run.state
    has_succeeded = state.verdict is not None and state.verdict.cause == events.SUCCESS
    if run.cluster.lead.exit_code == 0 and not has_succeeded:
        yield "the lead exited with 0 and reported no success"
    if not has_succeeded:
        return
    if state.result != result_of(state.restarts):
        yield f"the job succeeded with the result {state.result}"
    generation = run.cluster.training.generations[state.restarts]
    if sum(rank.has_finished for rank in generation.ranks) != generation.size:
        yield "the job succeeded although a rank had not finished"


def small_faults_cost_nothing(run: Simulation) -> Iterator[str]:
    if _has_long_outage(run) or any(hit.rank or isinstance(hit.fault, BreakGpu) for hit in run.hits):
        return
    room = run.schedule.room
    if run.task.stop is Stop.PAUSE or (room is not None and room < run.schedule.needed_pods):
        return
    if not all(_had_finished(run, hit) for hit in _evictions(run)):
        return
    if not run.outcome.startswith(events.SUCCESS) or _faults(run):
        yield f"no fault mattered, and the outcome is {run.outcome!r}"


def _had_finished(run: Simulation, eviction: Hit) -> bool:
    """Whether this is a worker whose ranks had all done their work, and the lead knew that."""
    container = eviction.container
    if container is None or container in run.cluster.leads:
        return False
    known_before = eviction.fault.at - _DELIVERY_SECONDS - sum(map(_outage, run.hits))
    ranks = [rank for rank in run.cluster.training.ranks if rank.pod == container.pod]
    return bool(ranks) and all(rank.has_finished and rank.stopped_at < known_before for rank in ranks)


def healthy_nodes_are_kept(run: Simulation) -> Iterator[str]:
    replaced = {pod for state in run.cluster.states for pod in state.replace}
    for worker in run.cluster.workers:
        # Airflow does not act on the lead's request for a pod that has said that it was told to stop.
        is_given_up = worker.pod in replaced and worker.termination_message != events.TERMINATED
        if is_given_up and not _is_faulty(run, worker.node):
            yield f"{worker.pod} was given up, although {worker.node.name} is healthy"


def _is_faulty(run: Simulation, node: Node) -> bool:
    if node.has_faulty_gpu:
        return True
    for hit in run.hits:
        is_hardware = isinstance(hit.fault, Raise) and hit.fault.is_hardware
        if hit.rank and hit.rank.node is node and (is_hardware or hit.rank.is_stuck):
            return True
        if isinstance(hit.fault, Cut) and node in hit.nodes:
            return True
    return False


def ranks_get_their_grace(run: Simulation) -> Iterator[str]:
    if not run.schedule.save_seconds:
        return
    for rank in run.cluster.training.ranks:
        if rank.killed_by in ("", "the kernel", "the kubelet") or not rank.generation.steps:
            continue
        had_seconds = 0 if rank.warned_at is None else rank.stopped_at - rank.warned_at
        if had_seconds < _grace_owed(run, rank):
            yield f"{rank} was killed by {rank.killed_by} after {had_seconds:.2f} s of its grace period"


def _grace_owed(run: Simulation, rank: Rank) -> float:
    lead = _lead_of(run, rank)
    outage = _outage_of(run, rank.node, lead.node, before=rank.stopped_at)
    if outage > _HARMLESS_OUTAGE:
        # Other ranks may be about to start in its place.
        return 0
    if _may_be_reported_lost(run, lead, rank.stopped_at):
        return 0
    if rank.killed_by == "mpirun" and _has_daemon_gone_unannounced(run, rank.stopped_at):
        return 0
    # The grace period is the job's, so a warning that arrives late leaves less of it.
    delay = outage + _REDIAL_SECONDS if outage else _DELIVERY_SECONDS
    return run.schedule.grace - delay


def _may_be_reported_lost(run: Simulation, lead: LeadContainer, moment: float) -> bool:
    """Whether no other node hears the lead, and it cannot rule out that Airflow has replaced it."""
    is_deleted = lead.deleted_at is not None and lead.deleted_at <= moment
    elsewhere = [
        each for each in run.cluster.workers if each.node is not lead.node and each.started_at <= moment
    ]
    silent = [each for each in elsewhere if _has_fallen_silent(run, each, moment)]
    is_unheard = bool(silent) and all(each in silent or each.exited_at <= moment for each in elsewhere)
    may_be_cut_off = _outage_of(run, lead.node, before=moment) > 0 or not lead.has_reached_api_server
    return is_unheard and (is_deleted or may_be_cut_off)


def _has_fallen_silent(run: Simulation, worker: Container, moment: float) -> bool:
    """A worker that is evicted during a cut can end without the lead ever learning why."""
    if _outage_of(run, worker.node, before=moment) > _HARMLESS_OUTAGE:
        return True
    evictions = (hit for hit in _evictions(run) if hit.container is worker and hit.fault.at <= moment)
    return any(_is_cut_off_from_lead(run, hit) for hit in evictions)


def _has_daemon_gone_unannounced(run: Simulation, moment: float) -> bool:
    """Whether mpirun may have learnt of a daemon's end before the lead could pause it."""
    for hit in run.hits:
        if not isinstance(hit.fault, Evict) or hit.fault.at > moment:
            continue
        if hit.fault.grace is not None or _is_cut_off_from_lead(run, hit):
            return True
    return False


def _is_cut_off_from_lead(run: Simulation, hit: Hit) -> bool:
    """Whether this fault came during a cut between its pod and the lead."""
    nodes = {*hit.nodes, *(lead.node for lead in run.cluster.leads)}
    cuts = (each for each in run.hits if isinstance(each.fault, Cut) and nodes & set(each.nodes))
    return any(0 <= hit.fault.at - cut.fault.at <= _outage(cut) for cut in cuts)


def growth_hides_no_end(run: Simulation) -> Iterator[str]:
    """A program that has begun to finish or to fail is left to do so."""
    generations = run.cluster.training.generations
    for fault in run.state.faults:
        if fault.cause != events.GROWTH or fault.restart not in generations:
            continue
        known_before = fault.at - EPOCH - _IN_FLIGHT_SECONDS
        for rank in generations[fault.restart].ranks:
            if rank.has_finished and rank.stopped_at < known_before:
                yield f"{rank} had finished, and was started again for a growth"
            if rank.shown_failure_at < known_before:
                yield f"the failure of {rank} was taken for a growth"


def a_stop_hides_no_failure(run: Simulation) -> Iterator[str]:
    """A failure before a pause or a move stands, unless the job would have restarted after it anyway."""
    if run.task.stop is None or run.task.has_standing_failure or _has_long_outage(run):
        return
    state = run.task.state
    if state is None or state.phase == events.RESTARTING or not _is_lead_readable(run):
        return
    told = run.state.verdict
    if told and told.cause == events.DISRUPTION:
        # `culprit_was_hit_first` checks that the failure has not come before the disruption.
        return
    failures = _rank_hits(run, state.restarts, Raise, Kill)
    if not failures or max(_known_by(run, hit) for hit in failures) + _EXIT_SECONDS > run.task.stopped_at:
        return
    restarts = [fault for fault in run.state.faults if fault.restart == state.restarts]
    if told and not restarts and not _could_restart(run, told):
        yield f"the failure {told.reason!r} was taken for the job being {run.task.stop.value}"


def _is_lead_readable(run: Simulation) -> bool:
    cuts = (hit for hit in run.hits if isinstance(hit.fault, Cut) and run.cluster.lead.node in hit.nodes)
    return not any(0 <= run.task.stopped_at - hit.fault.at <= _outage(hit) for hit in cuts)


def _could_restart(run: Simulation, verdict: events.Verdict) -> bool:
    state = run.state
    is_excused = run.schedule.rewards_progress and verdict.cause == events.HARDWARE
    has_restart = is_excused or state.restarts - state.uncounted < run.schedule.max_restarts
    return has_restart and judge.is_restartable(verdict, run.schedule.restart_on)


def stopped_ranks_are_warned(run: Simulation) -> Iterator[str]:
    """After a pause or a move, also the kubelet kills no rank that has not had its grace period."""
    stopped_at = run.task.stopped_at
    has_earlier_deletion = any(hit.fault.at <= stopped_at + run.schedule.grace for hit in _evictions(run))
    if not run.schedule.save_seconds or has_earlier_deletion or any(map(_outage, run.hits)):
        return
    for rank in run.cluster.training.ranks:
        if rank.killed_by in ("", "the kernel") or rank.stopped_at < stopped_at or not rank.generation.steps:
            continue
        had_seconds = 0 if rank.warned_at is None else rank.stopped_at - rank.warned_at
        if had_seconds < run.schedule.grace - _DELIVERY_SECONDS:
            yield f"{rank} was killed by {rank.killed_by} {had_seconds:.2f} s after its warning"


def a_stop_leaves_nothing_behind(run: Simulation) -> Iterator[str]:
    """The pods end as soon as the ranks have, and no container on a sound node meets the next attempt."""
    task = run.task
    if task.stop is None or task.next_attempt_at is None:
        return
    is_disturbed = any(_outage(hit) or isinstance(hit.fault, (ApiOutage, Hang)) for hit in run.hits)
    # The other pods may wait for one that was killed before it could say goodbye.
    is_disturbed |= any(each.exit_code == 137 for each in _evicted(run) if each.has_started)
    if is_disturbed:
        return
    rank_ends = [rank.stopped_at for rank in run.cluster.training.ranks]
    due = max([task.stopped_at + DELETION_SPREAD, *rank_ends]) + _EXIT_SECONDS
    for container in run.cluster.containers:
        if container.has_started and container.exited_at > min(due, task.next_attempt_at):
            yield f"{container.pod} ran until {container.exited_at:.2f}, and its ranks only until {due:.2f}"


INVARIANTS = (
    nothing_raises,
    every_run_ends,
    generations_never_overlap,
    attempts_never_overlap,
    budget_holds,
    saves_are_set_aside_between_runs,
    only_progress_spares_the_budget,
    only_listed_causes_restart,
    culprit_was_hit_first,
    success_has_its_result,
    small_faults_cost_nothing,
    healthy_nodes_are_kept,
    no_rank_starts_on_a_faulty_gpu,
    ranks_get_their_grace,
    growth_hides_no_end,
    a_stop_hides_no_failure,
    stopped_ranks_are_warned,
    a_stop_leaves_nothing_behind,
    *size_invariants.INVARIANTS,
)


def violations(run: Simulation) -> dict[str, str]:
    """The first violation of each invariant that does not hold, by that invariant's name."""
    found = {invariant.__name__: next(invariant(run), "") for invariant in INVARIANTS}
    return {name: text for name, text in found.items() if text}


def explain(run: Simulation) -> str:
    return "\n".join((run.report(), *(f"{name}: {text}" for name, text in violations(run).items())))
