"""How soon a slow rank is named, and whether any rank of an even job is."""

import asyncio
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import asdict, dataclass

from airflow_mpi_provider.agent.measures import Straggler
from airflow_mpi_provider.job.stored.status import Cause, Status
from airflow_mpi_provider.runner.reporter import Reporter
from benchmarks.first_output import sandbox_namespace
from benchmarks.inspection.jobs import SHAPES, lines_of_places, run_program
from benchmarks.table import Row
from benchmarks.testbed import Settings, note

_PROGRAM = "pace_program.py"
_JOBS = 50
_FIRST_SLOW_SEED = 300
"""The rule for stragglers was not tuned to the jobs from this seed on."""
_AT_ONCE = 6
_GOAL_SECONDS = 60
_EVEN_SECONDS = 75
_PLACES = ("dataset", "forward", "backward", "optimizer", "logging", "everywhere")
_COMPUTING_EVERY = 10


@dataclass(frozen=True)
class _Pace:
    seed: int
    pods: int
    slots: int
    launcher: str
    library: str
    computes: bool
    step_seconds: float
    jitter: float
    saves_every: int
    save_seconds: float
    rank: int | None
    """The slow one."""
    slowdown: float
    place: str

    @classmethod
    def from_seed(cls, seed: int, *, is_even: bool, is_busy: bool = False) -> "_Pace":
        dice = random.Random(seed)
        computes = seed % _COMPUTING_EVERY == 0
        pods, slots = dice.choice(SHAPES[:2] if computes and not is_busy else SHAPES)
        library = dice.choice(["DDP", "DDP", "DDP", "all_reduce", "no optimizer"])
        step_seconds = dice.choice([0.03, 0.06, 0.1, 0.25, 0.5, 1.0])
        places = [place for place in _PLACES if place != "optimizer" or library != "no optimizer"]
        return cls(
            seed=seed,
            pods=pods,
            slots=slots,
            launcher=dice.choice(["python", "python", "torchrun"]),
            library=library,
            computes=computes,
            step_seconds=step_seconds,
            jitter=dice.choice([0, 0.05, 0.2]),
            saves_every=dice.choice([0, 0, 10, 20, 50]),
            save_seconds=step_seconds * dice.uniform(1, 5),
            rank=None if is_even else dice.randrange(pods * slots),
            slowdown=dice.choice([1.3, 1.3, 1.5, 2]),
            place=dice.choice(places),
        )

    def is_right_line(self, line: str) -> bool:
        lines = lines_of_places(_PROGRAM)
        places = ["dataset", "forward", "backward"] if self.place == "everywhere" else [self.place]
        return any(line.startswith(f"{_PROGRAM}:{lines[each]} ") for each in (*places, "computing"))


@dataclass(frozen=True)
class _Trial:
    pace: _Pace
    named: Sequence[Straggler]
    seconds: float
    """From the start of the ranks until Airflow's side had a straggler."""

    @property
    def is_right(self) -> bool:
        return [each.rank for each in self.named] == [self.pace.rank] and self.seconds <= _GOAL_SECONDS


async def _trial(settings: Settings, namespace: str, pace: _Pace, turn: asyncio.Lock) -> _Trial:
    """:param turn: jobs start one after another, since importing PyTorch takes a rank a second of a core."""
    has_joined = asyncio.Event()
    found: asyncio.Future[Status] = asyncio.get_running_loop().create_future()
    named_at = []

    async def publish(status: Status) -> None:
        if status.stragglers and not found.done():
            found.set_result(status)

    def warn(text: str) -> None:
        if "straggler" in text:
            named_at.append(time.time())

    def read(lines: list[str]) -> None:
        if any("have joined one process group" in line for line in lines):
            has_joined.set()

    await turn.acquire()
    job = asyncio.create_task(
        run_program(
            settings,
            namespace,
            _PROGRAM,
            Reporter(warn=warn, output=read, publish=publish),
            command=[pace.launcher, f"/{_PROGRAM}", json.dumps(asdict(pace))],
            workers=pace.pods,
            slots_per_worker=pace.slots,
            time_limits={"run": _EVEN_SECONDS if pace.rank is None else _GOAL_SECONDS},
        )
    )
    job.add_done_callback(lambda _: has_joined.set())
    await has_joined.wait()
    turn.release()
    await asyncio.wait([job, found], return_when=asyncio.FIRST_COMPLETED)
    status = job.result() if job.done() else found.result()
    job.cancel()
    await asyncio.wait([job])
    if not status.stragglers and status.cause is not Cause.RUN_TIMEOUT:
        raise RuntimeError(f"{pace} did not run to its time limit: {status.report}")
    seconds = named_at[0] - (status.started_at or 0) if named_at else 0
    named = "; ".join(f"rank {each.rank} at {each.line}, {each.lost_share:.0%}" for each in status.stragglers)
    note(f"{pace}: {f'{named} after {seconds:.0f} s' if named else 'none named'}.")
    return _Trial(pace, status.stragglers, seconds)


async def _trials(settings: Settings, paces: Sequence[_Pace], *, is_busy: bool = False) -> list[_Trial]:
    """Jobs that compute have the machine to themselves, unless it is to be busy."""
    limit = asyncio.Semaphore(_AT_ONCE)
    turn = asyncio.Lock()
    async with sandbox_namespace(settings) as (_, namespace):

        async def among_others(pace: _Pace) -> _Trial:
            async with limit:
                return await _trial(settings, namespace, pace, turn)

        alone = [pace for pace in paces if pace.computes and not is_busy]
        trials = await asyncio.gather(*(among_others(pace) for pace in paces if pace not in alone))
        return [*trials, *[await _trial(settings, namespace, pace, turn) for pace in alone]]


async def stragglers(settings: Settings) -> AsyncIterator[Row]:
    count = settings.size(_JOBS)
    seeds = range(_FIRST_SLOW_SEED, _FIRST_SLOW_SEED + count)
    trials = await _trials(settings, [_Pace.from_seed(seed, is_even=False) for seed in seeds])
    right = [trial for trial in trials if trial.is_right]
    with_line = [trial for trial in right if trial.pace.is_right_line(trial.named[0].line)]
    wrong = [trial for trial in trials if any(each.rank != trial.pace.rank for each in trial.named)]
    seconds = [trial.seconds for trial in right] or [0]
    yield Row(
        f"{count} jobs with a slow rank: named within 60 s; with its line; another rank named",
        f"{len(right)}; {len(with_line)}; {len(wrong)}",
        goal="≥ 48 of 50",
        met=len(right) >= 0.96 * count and not wrong,
    )
    yield Row(
        "The same: seconds until it is named, median and most",
        f"{statistics.median(seconds):.0f}, {max(seconds):.0f}",
    )


async def even_jobs(settings: Settings) -> AsyncIterator[Row]:
    yield await _even_row(settings, is_busy=False)


async def busy_even_jobs(settings: Settings) -> AsyncIterator[Row]:
    with _spinning_processes():
        yield await _even_row(settings, is_busy=True)


async def _even_row(settings: Settings, *, is_busy: bool) -> Row:
    count = settings.size(_JOBS)
    first = 200 if is_busy else 100
    paces = [_Pace.from_seed(seed, is_even=True, is_busy=is_busy) for seed in range(first, first + count)]
    named = sum(bool(trial.named) for trial in await _trials(settings, paces, is_busy=is_busy))
    machine = ", on a busy machine" if is_busy else ""
    return Row(
        f"{count} even jobs{machine}: those that name a straggler", str(named), goal="0", met=not named
    )


@contextlib.contextmanager
def _spinning_processes() -> Iterator[None]:
    """One for each core."""
    processes = [
        subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)
    ]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()
