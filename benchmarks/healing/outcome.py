"""What one job lost to its fault, and where those seconds went."""

from dataclasses import dataclass

NOTICED = "noticed"
OLD_POD_ENDED = "old pod ended"
NEW_POD_MADE = "new pod made"
CONTAINER_STARTED = "container started"
RANKS_STARTED = "ranks started"
FIRST_STEP = "first step"
MILESTONES = (NOTICED, OLD_POD_ENDED, NEW_POD_MADE, CONTAINER_STARTED, RANKS_STARTED, FIRST_STEP)

Recovery = dict[str, float]
"""The seconds from one fault to each milestone that was seen on the way to the first step."""


@dataclass(frozen=True)
class Outcome:
    lost_seconds: float
    """The sum over the job's faults, and at most the cap."""
    recoveries: tuple[Recovery, ...]


def describe(recovery: Recovery) -> str:
    in_order = sorted(recovery, key=recovery.__getitem__)
    return " → ".join(f"{milestone} {recovery[milestone]:.1f}" for milestone in in_order) + " s"
