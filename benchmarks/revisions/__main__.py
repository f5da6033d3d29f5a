"""``python -m benchmarks.revisions REVISION [ROW ...]``: time that revision and the checkout in turn."""

import argparse
import asyncio
import os
import statistics
import sys
import tempfile
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import sandbox
from benchmarks.revisions import real_pods
from benchmarks.revisions.revision import Meter, Revision, exists, export
from benchmarks.revisions.staged import probed
from benchmarks.table import figure, mean_and_error
from benchmarks.testbed import Settings, note
from sandbox.layout import CHECKOUT


@dataclass(frozen=True)
class _Row:
    description: str
    open_meter: Callable[[Revision, Settings], AbstractAsyncContextManager[Meter]]
    needs_sandbox: bool = False


_ROWS = {
    "first-output": _Row(
        "the first output of MPI, PyTorch and MPI by SSH", real_pods.first_output, needs_sandbox=True
    ),
    "output": _Row("lines a second, from a real pod to the reader", real_pods.output, needs_sandbox=True),
    "reader": _Row("lines a second in the reader alone", partial(probed, "reader")),
    "idle": _Row("what the idle agents of a lead and a worker use", real_pods.idle, needs_sandbox=True),
    "many-workers": _Row("one lead starting 256 simulated workers", partial(probed, "many-workers")),
    "talkative": _Row("1,000 talkative jobs in a triggerer", partial(probed, "talkative")),
}


@dataclass
class _Values:
    """One measure's value in each round."""

    before: list[float] = field(default_factory=list)
    after: list[float] = field(default_factory=list)

    def __str__(self) -> str:
        before = statistics.mean(self.before)
        ratio = figure(statistics.mean(self.after) / before) if before else ""
        return f"{_with_spread(self.before)} | {_with_spread(self.after)} | {ratio}"


def _with_spread(values: Sequence[float]) -> str:
    if len(values) == 1:
        return figure(values[0])
    return f"{mean_and_error(values)} ({figure(min(values))} to {figure(max(values))})"


async def _compare(
    row: _Row, old: Revision, new: Revision, settings: Settings, rounds: int
) -> dict[str, _Values]:
    values: dict[str, _Values] = defaultdict(_Values)
    async with AsyncExitStack() as stack:
        # Preparing a row is not timed, so both revisions do that at once.
        async with asyncio.TaskGroup() as group:
            old_meter = group.create_task(stack.enter_async_context(row.open_meter(old, settings)))
            new_meter = group.create_task(stack.enter_async_context(row.open_meter(new, settings)))

        async def measure_old() -> None:
            for reading in await old_meter.result()():
                values[reading.measure].before.append(reading.value)

        async def measure_new() -> None:
            for reading in await new_meter.result()():
                values[reading.measure].after.append(reading.value)

        turns = [measure_old, measure_new]
        for _ in range(rounds):
            for measure in turns:
                await measure()
            turns.reverse()
    return values


async def _compare_rows(names: Sequence[str], old: Revision, settings: Settings, rounds: int) -> bool:
    """Print the table, and return whether every row was measured."""
    new = Revision("the checkout", CHECKOUT)
    old.compile()
    new.compile()
    lines = [
        f"| Measure | Before ({old.name}) | After (the checkout) | After / before |",
        "|---|---|---|---|",
    ]
    is_complete = True
    for name in names:
        row = _ROWS[name]
        note(f"Measuring {row.description}.")
        try:
            measured = await _compare(row, old, new, settings, rounds)
        except Exception:
            traceback.print_exc()
            lines.append(f"| Not measured: {row.description} | | | |")
            is_complete = False
        else:
            lines.extend(f"| {measure} | {values} |" for measure, values in measured.items())
    note("Done.")
    print(f"Cores: {os.cpu_count()}. Rounds: {rounds}.")
    print("A cell has the mean ± its standard error, and the range.\n")
    print("\n".join(lines))
    return is_complete


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.revisions",
        epilog="rows:\n" + "\n".join(f"  {name:14}{row.description}" for name, row in _ROWS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("revision", help="the commit to compare the checkout with")
    parser.add_argument("rows", nargs="*", metavar="ROW", help="what to measure; by default every row")
    parser.add_argument("--rounds", type=int, default=4, help="how often each revision is measured")
    parser.add_argument("--scale", type=float, default=1, help="multiply the sizes of reader and talkative")
    options = parser.parse_intermixed_args()
    names = options.rows or list(_ROWS)
    if unknown := set(names) - set(_ROWS):
        parser.error(f"there is no row {unknown.pop()!r}; choose from {', '.join(_ROWS)}")
    if options.rounds < 1 or options.scale <= 0:
        parser.error("--rounds and --scale must be above 0")
    if not exists(options.revision):
        parser.error(f"there is no commit {options.revision!r}")
    if any(_ROWS[name].needs_sandbox for name in names) and not sandbox.is_running():
        parser.error("the sandbox is not running; start it with `make sandbox`")
    with tempfile.TemporaryDirectory(prefix="airflow-mpi-bench-") as folder:
        settings = Settings(Path(folder), options.scale)
        old = export(options.revision, settings.new_folder("revision"))
        is_complete = asyncio.run(_compare_rows(names, old, settings, options.rounds))
    return int(not is_complete)


if __name__ == "__main__":
    sys.exit(main())
