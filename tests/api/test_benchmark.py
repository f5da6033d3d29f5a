"""The triggerer's benchmark stands in for parts of Airflow, so it must keep up with what triggers call."""

import subprocess
import sys

import pytest

from sandbox.layout import CHECKOUT


@pytest.mark.matrix
@pytest.mark.timeout(1500)
def test_the_triggerers_rows_can_be_measured():
    rows = ("waiting", "talkative", "flood", "wide", "unrelated", "many")
    command = [sys.executable, "-m", "benchmarks", "--scale", "0.01", *rows]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=1400, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "10 jobs printing a line every 10 s" in done.stdout
