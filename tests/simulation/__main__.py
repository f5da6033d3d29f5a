"""``python -m tests.simulation --schedules 10000`` runs many schedules, and ``--seed N`` shows one."""

import argparse
import collections
import sys
import time
from collections.abc import Callable

from airflow_mpi_provider.agent import events
from tests.simulation import invariants, scarcity, schedules
from tests.simulation.schedules import Flap, Schedule
from tests.simulation.simulation import Simulation
from tests.simulation.task import Stop


def _show(schedule: Schedule) -> bool:
    run = Simulation(schedule)
    print(invariants.explain(run))
    return not invariants.violations(run)


def _features(run: Simulation) -> list[str]:
    """What has in fact happened in this run."""
    states = run.cluster.states
    has_happened = {
        "min_workers": run.schedule.optional_workers > 0,
        "a pod that waited for a node": run.cluster.scheduler.short_until > 0,
        "a run below the full size": any(state.vacant_in_run for state in states),
        "a growth": any(fault.cause == events.GROWTH for fault in run.state.faults),
        "capacity that flaps": any(isinstance(fault, Flap) for fault in run.schedule.faults),
        "room made for a lead": bool(run.task.made_room_at),
        "a pause": run.task.stop is Stop.PAUSE,
        "a move": run.task.stop is Stop.MOVE,
    }
    return [feature for feature, is_so in has_happened.items() if is_so]


def _run_many(from_seed: Callable[[int], Schedule], seeds: range) -> bool:
    """Prints the timeline of the first seed that fails, and a line for each of the others."""
    began_at = time.monotonic()
    outcomes: collections.Counter[str] = collections.Counter()
    features: collections.Counter[str] = collections.Counter()
    simulated_seconds = 0.0
    failures = 0
    for seed in seeds:
        run = Simulation(from_seed(seed))
        outcomes[run.outcome] += 1
        features.update(_features(run))
        simulated_seconds += run.world.now
        violations = invariants.violations(run)
        if violations and not failures:
            print(run.report())
        for name, text in violations.items():
            print(f"seed {seed}: {name}: {text}", flush=True)
        failures += bool(violations)
    for outcome, count in outcomes.most_common():
        print(f"{count:7}  {outcome}")
    for feature, count in features.most_common():
        print(f"{count / len(seeds):7.0%}  with {feature}")
    print(f"{len(seeds)} schedules, of which {failures} failed")
    print(f"{simulated_seconds / 3600:.1f} simulated hours in {time.monotonic() - began_at:.0f} s")
    return not failures


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--schedules", type=int, default=1000, help="how many schedules to run")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first one")
    parser.add_argument("--seed", type=int, help="print the timeline of this schedule alone")
    parser.add_argument(
        "--scarce", action="store_true", help="take the schedules with min_workers, pauses and alternatives"
    )
    options = parser.parse_args()
    from_seed = scarcity.from_seed if options.scarce else schedules.from_seed
    if options.seed is not None:
        return 0 if _show(from_seed(options.seed)) else 1
    return 0 if _run_many(from_seed, range(options.first, options.first + options.schedules)) else 1


if __name__ == "__main__":
    sys.exit(main())
