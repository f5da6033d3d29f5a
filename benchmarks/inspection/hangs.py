"""How well the report of a hang names its rank and line."""

import asyncio
import json
import random
from collections.abc import AsyncIterator
from dataclasses import asdict, dataclass

from benchmarks.first_output import sandbox_namespace
from benchmarks.inspection.jobs import SHAPES, lines_of_places, run_program
from benchmarks.table import Row
from benchmarks.testbed import Settings, note

_HANGS = 50
_HANGS_AT_ONCE = 2


@dataclass(frozen=True)
class _Hang:
    pods: int
    slots: int
    rank: int
    step: int
    place: str
    launcher: str
    noticed_by: str
    has_subgroups: bool

    @classmethod
    def from_seed(cls, seed: int, places: list[str]) -> "_Hang":
        dice = random.Random(seed)
        pods, slots = dice.choice(SHAPES)
        return cls(
            pods=pods,
            slots=slots,
            rank=dice.randrange(pods * slots),
            step=dice.randrange(2, 6),
            place=places[seed % len(places)],
            launcher=dice.choice(["python", "python", "torchrun"]),
            noticed_by=dice.choice(["time-out", "stall"]),
            has_subgroups=dice.random() < 0.4,
        )


async def hangs(settings: Settings) -> AsyncIterator[Row]:
    lines = lines_of_places("hang_program.py")
    limit = asyncio.Semaphore(_HANGS_AT_ONCE)

    async def trial(namespace: str, seed: int) -> str:
        hang = _Hang.from_seed(seed, list(lines))
        async with limit:
            outcome = await run_program(
                settings,
                namespace,
                "hang_program.py",
                command=[hang.launcher, "/hang_program.py", json.dumps(asdict(hang))],
                workers=hang.pods,
                slots_per_worker=hang.slots,
                time_limits={"run": 300, "stall": 10 if hang.noticed_by == "stall" else None},
                progress_pattern="^(starting|step)",
            )
        report = outcome.report
        grade = "no rank"
        if report and report.rank is not None:
            has_line = f"/hang_program.py, line {lines[hang.place]}," in report.headline
            grade = "right" if report.rank == hang.rank and has_line else "wrong"
        note(f"Seed {seed}: {grade}." + ("" if grade == "right" else f" {hang} {report and report.text()}"))
        return grade

    count = settings.size(_HANGS)
    async with sandbox_namespace(settings) as (_, namespace):
        grades = await asyncio.gather(*(trial(namespace, seed) for seed in range(count)))
    right = grades.count("right")
    wrong = grades.count("wrong")
    yield Row(
        f"{count} hangs of 2 to 8 ranks: the right rank and line; a wrong one",
        f"{right}; {wrong}",
        goal="≥ 49 of 50; 0",
        met=right >= 0.98 * count and not wrong,
    )
