"""A short chaos run, with an Airflow of its own to kill."""

import subprocess
import sys

import pytest

from sandbox.layout import CHECKOUT


def run_chaos(*arguments):
    command = [sys.executable, "-m", "benchmarks.chaos", *arguments]
    with subprocess.Popen(command, cwd=CHECKOUT, stdout=subprocess.PIPE, text=True) as chaos:
        try:
            output, _ = chaos.communicate()
        finally:
            # Unlike SIGKILL, this lets it stop its Airflow.
            chaos.terminate()
    assert chaos.returncode == 0, output
    return output


@pytest.mark.matrix
@pytest.mark.timeout(1200)
def test_a_short_chaos_run_finds_nothing_wrong(cluster):
    output = run_chaos("--jobs", "8", "--seed", "1959", "--scarce-every", "0")

    for fault in ("worker killed", "worker pod evicted", "API cut", "token expired", "a rank hangs"):
        assert f"| Fault: {fault} | 1 |" in output
    for pair in ("API cut, then worker pod evicted", "worker pod evicted, then a rank crashes"):
        assert f"| Pair: {pair} | 1 |" in output


@pytest.mark.matrix
@pytest.mark.timeout(1200)
def test_a_short_chaos_run_moves_resizes_and_pauses_jobs(cluster):
    output = run_chaos("--jobs", "2", "--seed", "1959", "--scarce-every", "1")

    for change in ("first pool empty", "paused and resumed", "one GPU taken away", "the GPU returned"):
        assert f"| Change: {change} | 1 |" in output
