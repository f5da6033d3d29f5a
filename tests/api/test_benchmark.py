"""The benchmark stands in for parts of Airflow and of the agent, so it must keep up with both."""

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


@pytest.mark.timeout(300)
def test_a_lead_starts_simulated_workers():
    command = [sys.executable, "-m", "benchmarks", "--scale", "0.01", "many-workers"]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=280, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| One lead starts 256 simulated workers |" in done.stdout


@pytest.mark.matrix
@pytest.mark.timeout(900)
def test_two_revisions_can_be_compared():
    options = ("HEAD", "many-workers", "reader", "talkative", "--rounds", "2", "--scale", "0.01")
    command = [sys.executable, "-m", "benchmarks.revisions", *options]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=850, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    for measure in ("256 simulated workers", "the reader alone", "triggerer CPU a minute"):
        assert measure in done.stdout
