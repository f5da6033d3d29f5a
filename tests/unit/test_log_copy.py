"""What a triggerer keeps of a task log for the job's restart is exact and bounded, and says what it lacks."""

import asyncio
import logging
import re
import time
import tracemalloc
from unittest.mock import Mock

from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_mpi_provider._airflow.compat.task_log import task_reporter
from airflow_mpi_provider.triggers.log_copy import (
    MAX_JOB_BYTES,
    MAX_TOTAL_BYTES,
    CopyingLog,
    LogCopy,
    LogRecord,
)


def numbered(start, count):
    return [f"{number:0>999}" for number in range(start, start + count)]


def add(copy, lines, at=1_800_000_000.0):
    if lines:
        copy.add(LogRecord(logging.INFO, at, "\n".join(lines)))


async def replay(copy, reader):
    """The copy in the next trigger, and the records that it logs again."""
    copy.keep()
    records = []
    return await LogCopy.resume(reader, records.append), records


async def restart(copy, reader):
    """The copy in the next trigger, and the lines that it logs again."""
    copy, records = await replay(copy, reader)
    times = [record.at for record in records]
    assert times == sorted(times)
    return copy, [line for record in records for line in record.text.split("\n")]


def check_accounts_for(replayed, printed):
    """The first lines, a notice with the number of those that are left out, and the last lines."""
    [gap] = [at for at, line in enumerate(replayed) if "left out" in line]
    omitted = int(re.search(r"[\d,]+", replayed[gap])[0].replace(",", ""))
    assert omitted > 0
    assert replayed[:gap] == printed[:gap]
    assert replayed[gap + 1 :] == printed[gap + omitted :]


async def test_every_record_comes_again_at_each_restart_with_its_level_and_time(monkeypatch):
    times = [1_800_000_000.000001 + second for second in range(7)]
    many_lines = numbered(0, 41)
    copy = LogCopy("levels")
    reporter = task_reporter(CopyingLog(Mock(), copy))
    with monkeypatch.context() as patched:
        patched.setattr(time, "time", iter(times).__next__)
        reporter.info("Job train: Running.")
        reporter.output(["100%s done", ""])
        reporter.warn("restart 1 of 3 follows,\nin place")
        reporter.traceback(["Traceback (most recent call last):"])
        reporter.fold("Stacks")
        reporter.output(many_lines)

    for _ in range(2):
        copy, records = await replay(copy, "levels")
        assert records == [
            LogRecord(logging.INFO, times[0], "Job train: Running."),
            LogRecord(logging.INFO, times[1], "100%s done"),
            LogRecord(logging.INFO, times[2], ""),
            LogRecord(logging.WARNING, times[3], "restart 1 of 3 follows,\nin place"),
            LogRecord(logging.ERROR, times[4], "Traceback (most recent call last):"),
            LogRecord(logging.INFO, times[5], "::group::Stacks"),
            LogRecord(logging.INFO, times[6], "\n".join(many_lines)),
        ]


def test_of_50_mb_the_first_and_last_lines_come_again_at_each_restart():
    async def run():
        copy = LogCopy("large")
        for start in range(0, 50_000, 100):
            add(copy, numbered(start, 100), at=start)
            assert copy.size <= MAX_JOB_BYTES
            if start % 25_000 == 24_900:
                copy, replayed = await restart(copy, "large")
                check_accounts_for(replayed, numbered(0, start + 100))
                assert [int(replayed[0]), int(replayed[-1])] == [0, start + 99]
                assert len(replayed) * 1000 > MAX_JOB_BYTES // 2

    asyncio.run(run())


def test_thousands_of_jobs_share_one_limit_and_a_quiet_one_loses_nothing():
    async def run():
        quiet_lines = ["one", "", "é \r two"]
        quiet = LogCopy("quiet")
        add(quiet, quiet_lines)
        lines = numbered(0, 50)
        tracemalloc.start()
        copies = [LogCopy(f"job {number}") for number in range(3000)]
        for copy in copies:
            add(copy, lines)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()

        assert peak < 1.2 * MAX_TOTAL_BYTES
        assert (await restart(quiet, "quiet"))[1] == quiet_lines
        check_accounts_for((await restart(copies[0], "job 0"))[1], lines)

    asyncio.run(run())


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.lists(st.tuples(st.lists(st.integers(0, 60), max_size=8), st.integers(0, 200)), max_size=8))
def test_any_lines_are_accounted_for_under_any_changing_limit(steps):
    copy = LogCopy("any")
    printed = []
    for lengths, limit in steps:
        lines = [f"{len(printed) + at}{'é' * length}" for at, length in enumerate(lengths)]
        printed += lines
        add(copy, lines, at=len(printed))
        copy.shorten(limit)
        assert copy.size <= limit

    _, replayed = asyncio.run(restart(copy, "any"))

    if replayed != printed:
        check_accounts_for(replayed, printed)
