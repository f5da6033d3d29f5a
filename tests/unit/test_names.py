"""Names of attempts, which become host names."""

import re

import pytest

from airflow_mpi_provider.job.stored.tracking import Attempt, new_job_id


@pytest.mark.parametrize("prefix", [None, "20261225120000", "run1234567890", "1" * 40])
def test_no_name_holds_a_number_too_large_for_open_mpi(prefix):
    names = [Attempt(job_id=new_job_id()).name(prefix) for _ in range(1000)]
    assert [name for name in names if re.search(r"\d{10}", name)] == []


def test_a_date_in_a_prefix_stays_whole():
    assert Attempt(job_id="a123456789" * 3, number=2).name("Day 20261225") == "day-20261225-a123456789-2"
