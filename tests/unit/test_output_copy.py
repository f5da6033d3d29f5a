"""What a triggerer keeps of a job's output for its restart is bounded, and says what it lacks."""

import asyncio
import re
import tracemalloc

from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_mpi_provider.triggers.output_copy import MAX_JOB_BYTES, MAX_TOTAL_BYTES, OutputCopy


def numbered(start, count):
    return [f"{number:0>999}" for number in range(start, start + count)]


async def restart(copy, reader):
    """The copy in the next trigger, and what that logs again."""
    copy.keep()
    replayed = []
    return await OutputCopy.resume(reader, replayed.extend), replayed


def check_accounts_for(replayed, printed):
    """The first lines, a notice with the number of those that are left out, and the last lines."""
    [gap] = [at for at, line in enumerate(replayed) if "left out" in line]
    omitted = int(re.search(r"[\d,]+", replayed[gap])[0].replace(",", ""))
    assert omitted > 0
    assert replayed[:gap] == printed[:gap]
    assert replayed[gap + 1 :] == printed[gap + omitted :]


def test_of_50_mb_the_first_and_last_lines_come_again_at_each_restart():
    async def run():
        copy = OutputCopy("large")
        for start in range(0, 50_000, 100):
            copy.add(numbered(start, 100))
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
        quiet = OutputCopy("quiet")
        quiet.add(quiet_lines)
        lines = numbered(0, 50)
        tracemalloc.start()
        copies = [OutputCopy(f"job {number}") for number in range(3000)]
        for copy in copies:
            copy.add(lines)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()

        assert peak < 1.2 * MAX_TOTAL_BYTES
        assert (await restart(quiet, "quiet"))[1] == quiet_lines
        check_accounts_for((await restart(copies[0], "job 0"))[1], lines)

    asyncio.run(run())


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.lists(st.tuples(st.lists(st.integers(0, 60), max_size=8), st.integers(0, 200)), max_size=8))
def test_any_lines_are_accounted_for_under_any_changing_limit(steps):
    copy = OutputCopy("any")
    printed = []
    for lengths, limit in steps:
        lines = [f"{len(printed) + at}{'é' * length}" for at, length in enumerate(lengths)]
        printed += lines
        copy.add(lines)
        copy.shorten(limit)
        assert copy.size <= limit

    _, replayed = asyncio.run(restart(copy, "any"))

    if replayed != printed:
        check_accounts_for(replayed, printed)
