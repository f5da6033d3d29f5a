"""The benchmark's result: one row for each goal, printed as Markdown."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

HEADER = "| Measure | Ours | Compared with | Ratio | Goal | Met |\n|---|---|---|---|---|---|"


@dataclass(frozen=True)
class Row:
    measure: str
    ours: str
    other: str = ""
    ratio: str = ""
    goal: str = ""
    met: bool | None = None
    """None where there is no goal, or nothing was measured."""

    def __str__(self) -> str:
        verdict = {True: "yes", False: "**no**", None: ""}[self.met]
        return f"| {' | '.join((self.measure, self.ours, self.other, self.ratio, self.goal, verdict))} |"


@dataclass(frozen=True)
class Seconds:
    """One duration, over several runs."""

    median: float
    least: float
    most: float
    remark: str = ""

    @classmethod
    def of(cls, seconds: Sequence[float], remark: str = "") -> "Seconds":
        return cls(statistics.median(seconds), min(seconds), max(seconds), remark)

    def __str__(self) -> str:
        return f"{figure(self.median)} s ({figure(self.least)} to {figure(self.most)}{self.remark})"


def quotient(dividend: float, divisor: float) -> float:
    return dividend / divisor if divisor > 0 else math.inf


def figure(value: float) -> str:
    """Three significant digits, without an exponent."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}" if abs(value) >= 0.001 else "0"


def mean_and_error(values: Sequence[float]) -> str:
    """The mean and its standard error."""
    return f"{figure(statistics.mean(values))} ± {statistics.stdev(values) / math.sqrt(len(values)):.2g}"


def p95(values: Sequence[float]) -> float:
    return sorted(values)[math.ceil(0.95 * len(values)) - 1]
