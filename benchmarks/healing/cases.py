"""What is measured: each fault, for each kind of job, in our way and the peer's."""

import argparse
from dataclasses import dataclass
from fractions import Fraction

KINDS = ("mpi", "pytorch")
OURS = "ours"
PLAIN = "plain"
WAYS = (OURS, PLAIN)

STALL_SECONDS = 15
"""Every job treats this long without a step as a hang."""


@dataclass(frozen=True)
class Fault:
    name: str
    description: str
    goal: Fraction
    """The most time that we may lose, as a share of the peer's."""
    count: int = 1
    cap: float = 150
    """The seconds that count as lost if the job has not recovered by then."""


HANG = Fault("hang", "a hang", Fraction(1))
CRASH = Fault("crash", "a crash", Fraction(1, 2))
EVICTION = Fault("eviction", "a worker's eviction", Fraction(1))
DEAD_NODE = Fault("dead-node", "a worker's dead node", Fraction(1, 2))
LOST_LEAD = Fault("lost-lead", "a lost lead", Fraction(1, 2))
SIX_EVICTIONS = Fault("six-evictions", "six evictions of one worker", Fraction(1, 2), count=6, cap=600)
FAULTS = (HANG, CRASH, EVICTION, DEAD_NODE, LOST_LEAD, SIX_EVICTIONS)
TOTAL_GOAL = Fraction(1, 6)


@dataclass(frozen=True)
class Case:
    kind: str
    way: str
    fault: Fault

    def __str__(self) -> str:
        return f"{self.kind}, {self.way}, {self.fault.name}"


@dataclass(frozen=True)
class Selection:
    """The part of the benchmark that is to run."""

    runs: int
    kinds: tuple[str, ...]
    ways: tuple[str, ...]
    faults: tuple[Fault, ...]

    def cases(self) -> list[Case]:
        return [Case(kind, way, fault) for fault in self.faults for kind in self.kinds for way in self.ways]

    @staticmethod
    def add_options(parser: argparse.ArgumentParser) -> None:
        group = parser.add_argument_group(
            "parts of the row 'healing'; all but --runs may be repeated",
            "--runs also applies to 'elasticity' and 'alternatives', and --way to 'elasticity'.",
        )
        group.add_argument("--runs", type=int, default=3, help="jobs for each figure; the goals assume 3")
        group.add_argument("--kind", action="append", choices=KINDS)
        group.add_argument("--way", action="append", choices=WAYS)
        group.add_argument("--fault", action="append", choices=[fault.name for fault in FAULTS])

    @classmethod
    def from_options(cls, options: argparse.Namespace) -> "Selection":
        return cls(
            runs=options.runs,
            kinds=tuple(kind for kind in KINDS if not options.kind or kind in options.kind),
            ways=tuple(way for way in WAYS if not options.way or way in options.way),
            faults=tuple(fault for fault in FAULTS if not options.fault or fault.name in options.fault),
        )
