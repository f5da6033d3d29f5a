"""What the tests of schedules share."""

import pytest

from tests.simulation import invariants
from tests.simulation.schedules import Schedule
from tests.simulation.simulation import Simulation


def check(schedule: Schedule) -> Simulation:
    """Run the schedule, and fail the test with its timeline if an invariant does not hold."""
    run = Simulation(schedule)
    if invariants.violations(run):
        pytest.fail(invariants.explain(run), pytrace=False)
    return run
