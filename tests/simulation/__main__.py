"""``python -m tests.simulation --schedules 10000`` runs many schedules, and ``--seed N`` shows one."""

import argparse
import collections
import sys
import time

from tests.simulation import invariants, schedules
from tests.simulation.simulation import Simulation


def _show(seed: int) -> bool:
    run = Simulation(schedules.from_seed(seed))
    print(invariants.explain(run))
    return not invariants.violations(run)


def _run_many(seeds: range) -> bool:
    """Prints the timeline of the first seed that fails, and a line for each of the others."""
    began_at = time.monotonic()
    outcomes: collections.Counter[str] = collections.Counter()
    simulated_seconds = 0.0
    failures = 0
    for seed in seeds:
        run = Simulation(schedules.from_seed(seed))
        outcomes[run.outcome] += 1
        simulated_seconds += run.world.now
        violations = invariants.violations(run)
        if violations and not failures:
            print(run.report())
        for name, text in violations.items():
            print(f"seed {seed}: {name}: {text}", flush=True)
        failures += bool(violations)
    for outcome, count in outcomes.most_common():
        print(f"{count:7}  {outcome}")
    print(f"{len(seeds)} schedules, of which {failures} failed")
    print(f"{simulated_seconds / 3600:.1f} simulated hours in {time.monotonic() - began_at:.0f} s")
    return not failures


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--schedules", type=int, default=1000, help="how many schedules to run")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first one")
    parser.add_argument("--seed", type=int, help="print the timeline of this schedule alone")
    options = parser.parse_args()
    if options.seed is not None:
        return 0 if _show(options.seed) else 1
    return 0 if _run_many(range(options.first, options.first + options.schedules)) else 1


if __name__ == "__main__":
    sys.exit(main())
