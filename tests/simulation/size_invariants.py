"""What must hold of a job's size. Each invariant yields a sentence for each violation."""

import itertools
import math
from collections.abc import Iterator

from airflow_mpi_provider.agent import events
from tests.simulation.containers import EPOCH
from tests.simulation.schedules import ApiOutage, Cut, Flap, LateStart
from tests.simulation.simulation import Simulation
from tests.simulation.training import Generation

_FIRST_HOLD_SECONDS = 10.0
_HOLD_FACTOR = 4
_SETTLE_SECONDS = 25.0
"""How long it takes to notice that a worker has gone, and to start its successor."""
_DEAD_NODE_SECONDS = 55.0
"""How long it takes the cluster to mark a node."""
_ROUNDING_SECONDS = 0.01


def _generations(run: Simulation) -> list[Generation]:
    return list(run.cluster.training.generations.values())


def _growths(run: Simulation) -> list[events.Fault]:
    return [fault for fault in run.state.faults if fault.cause == events.GROWTH]


def _starts(run: Simulation) -> dict[int, events.AgentState]:
    """The first state of each run, by the number of restarts before it."""
    running = [state for state in run.cluster.states if state.phase == events.RUNNING]
    return {state.restarts: state for state in reversed(running)}


def no_run_is_below_min_workers(run: Simulation) -> Iterator[str]:
    schedule = run.schedule
    fewest_ranks = schedule.ranks - schedule.optional_workers * schedule.ranks_per_pod
    for generation in _generations(run):
        if generation.size < fewest_ranks:
            yield f"generation {generation.restarts} had only {generation.size} ranks"


def ranks_know_the_size(run: Simulation) -> Iterator[str]:
    """A fault can keep some ranks from starting. The lead's state gives the size that they would have had."""
    schedule = run.schedule
    starts = _starts(run)
    for generation in _generations(run):
        size = schedule.ranks - starts[generation.restarts].vacant_in_run * schedule.ranks_per_pod
        for rank in generation.ranks:
            if rank.size != size or rank.number >= size:
                yield f"{rank} was told of {rank.size} ranks, and Airflow of {size}"
        numbers = sorted(rank.number for rank in generation.ranks)
        if generation.steps and numbers != list(range(size)):
            yield f"generation {generation.restarts} trained with the ranks {numbers}"


def growth_is_free(run: Simulation) -> Iterator[str]:
    """It uses none of the budget, and only a process that outlives SIGKILL makes it end the attempt."""
    state = run.state
    for growth in _growths(run):
        if growth.is_counted:
            yield f"the growth after generation {growth.restart} was counted"
    resumed = [fault for fault in state.faults if fault.resumed_at is not None]
    if len(resumed) == state.restarts and state.uncounted != sum(not fault.is_counted for fault in resumed):
        yield f"{state.uncounted} restarts went uncounted, which the faults do not explain"
    if state.verdict and state.verdict.cause == events.GROWTH and not state.stuck:
        yield "a growth has ended the attempt"


def growth_is_for_a_sound_worker(run: Simulation) -> Iterator[str]:
    """That worker has stayed for a while, and its GPUs were not faulty when it came."""
    generations = run.cluster.training.generations
    for growth in _growths(run):
        if growth.restart not in generations:
            continue
        at = growth.at - EPOCH
        running = {rank.pod for rank in generations[growth.restart].ranks}
        present = (each for each in run.cluster.workers if each.pod not in running and each.exited_at > at)
        staying = (each for each in present if each.started_at <= at - _FIRST_HOLD_SECONDS)
        if not any(each.node.faulty_since > each.started_at for each in staying):
            yield f"generation {growth.restart} was stopped for a growth without a worker to grow by"


def _vain_growths(run: Simulation) -> list[events.Fault]:
    """Those after which the next run, or the one that followed a disruption, was no larger."""
    starts = _starts(run)
    disrupted = {fault.restart for fault in run.state.faults if fault.cause == events.DISRUPTION}

    def is_vain(growth: events.Fault) -> bool:
        following = growth.restart + 1
        later = [following, following + 1] if following in disrupted else [following]
        return any(starts[each].vacant_in_run >= growth.vacant_in_run for each in later if each in starts)

    return list(filter(is_vain, _growths(run)))


def flapping_causes_few_restarts(run: Simulation) -> Iterator[str]:
    """The number of growths that are undone rises only with the logarithm of the time."""
    for earlier, (last, growth) in enumerate(itertools.pairwise(_vain_growths(run)), start=1):
        seconds = growth.at - last.at
        if seconds < _FIRST_HOLD_SECONDS * _HOLD_FACTOR**earlier - _ROUNDING_SECONDS:
            yield f"{earlier} growths had been in vain, and another came after only {seconds:.0f} s"


def flapping_ends_no_job(run: Simulation) -> Iterator[str]:
    """A job that has its ``min_workers`` at all times succeeds with three restarts in its budget."""
    schedule = run.schedule
    only_flaps = [type(fault) for fault in schedule.faults] == [Flap]
    has_enough_room = schedule.room is not None and schedule.room >= schedule.needed_pods
    is_promised = only_flaps and has_enough_room and schedule.max_restarts >= 3
    if is_promised and not run.outcome.startswith(events.SUCCESS):
        yield f"capacity has come and gone, and the outcome is {run.outcome!r}"


def lasting_room_is_used(run: Simulation) -> Iterator[str]:
    """A job without restarts left stays as it is once it has lost the workers that it took in."""
    settled_at = _settled_at(run)
    for generation in _generations(run):
        # The first change of a job's pods raises no hold, and each further one may.
        changes = (fault for fault in run.state.faults if fault.cause in (events.GROWTH, events.DISRUPTION))
        causes = [fault.cause for fault in changes if fault.restart < generation.restarts]
        earlier = len(causes) - (causes[:1] == [events.DISRUPTION])
        state = _starts(run)[generation.restarts]
        has_restart = state.restarts - state.uncounted < run.schedule.max_restarts
        if generation.size == run.schedule.ranks or (earlier and not has_restart):
            continue
        due = max(settled_at, generation.began_at) + _FIRST_HOLD_SECONDS * _HOLD_FACTOR**earlier
        if generation.stepped_at > due + _SETTLE_SECONDS:
            yield f"generation {generation.restarts} went on with {generation.size} ranks after {due:.2f}"


def _settled_at(run: Simulation) -> float:
    """From when the pool has had room for all pods, and no fault has kept one away."""
    moments = [run.cluster.scheduler.short_until]
    for hit in run.hits:
        fault = hit.fault
        moments.append(fault.at)
        if isinstance(fault, ApiOutage):
            moments.append(fault.at + fault.seconds)
        elif isinstance(fault, Cut):
            moments.append(fault.at + min(fault.seconds, _DEAD_NODE_SECONDS))
    late_starts = [hit.fault.seconds for hit in run.hits if isinstance(hit.fault, LateStart)]
    return max(moments) + sum(late_starts)


def vacancies_agree_with_the_sizes(run: Simulation) -> Iterator[str]:
    """Each run adds its vacant positions for as long as it lasts. Between runs, any may be vacant."""
    workers = len(run.schedule.nodes) - 1 if run.schedule.optional_workers else 0
    for earlier, state in itertools.pairwise(_states_with_history(run)):
        added = state.vacancies.seconds(state.at) - earlier.vacancies.seconds(earlier.at)
        seconds = state.at - earlier.at
        if earlier.phase == events.RUNNING:
            is_right = math.isclose(added, earlier.vacant_in_run * seconds, abs_tol=_ROUNDING_SECONDS)
        else:
            is_right = -_ROUNDING_SECONDS <= added <= workers * seconds + _ROUNDING_SECONDS
        if not is_right:
            yield f"{added:.2f} vacant seconds came in the {seconds:.2f} s before {state.at - EPOCH:.2f}"
    starts = _starts(run)
    for fault in run.state.faults:
        if fault.vacant_in_run != starts[fault.restart].vacant_in_run:
            yield f"the fault after generation {fault.restart} gives another size than that run had"


def _states_with_history(run: Simulation) -> list[events.AgentState]:
    """A lead that follows another knows nothing of the job until a worker has called."""
    return [state for state in run.cluster.states if state.started_at is not None]


INVARIANTS = (
    no_run_is_below_min_workers,
    ranks_know_the_size,
    growth_is_free,
    growth_is_for_a_sound_worker,
    flapping_causes_few_restarts,
    flapping_ends_no_job,
    lasting_room_is_used,
    vacancies_agree_with_the_sizes,
)
