"""Lines that mpirun forwarded in pieces, as the reader and the launcher's script put them together."""

import json
import random
import subprocess
from importlib.resources import files

import pytest

from airflow_mpi_provider.job.spec.command_line import with_hydra_tags
from airflow_mpi_provider.runner.logs.lines import LineJoiner
from airflow_mpi_provider.runner.logs.results import ResultsAndMetrics

TAGS = pytest.mark.parametrize("tag", ["[1,{}]<stdout>:", "[{}]<output>:"])
RESULT = "::result::" + json.dumps({"text": "see [0] and [1] " * 20, "lists": [[0], [1]]})


def forwarded(tag, seed, first=RESULT):
    """Rank 0's result and two other ranks' lines, cut anywhere and interleaved."""
    dice = random.Random(seed)
    unsent = {0: [first + "\n"], 1: ["step: 1\n"] * 9, 2: ["no colon\n"] * 9}
    log = ""
    while ranks := [rank for rank, lines in unsent.items() if lines]:
        rank = dice.choice(ranks)
        line, size = unsent[rank].pop(), dice.randint(1, 60 if rank == 0 else 12)
        log += tag.format(rank) + line[:size]
        unsent[rank] += [line[size:]] if line[size:] else []
    return log


@TAGS
def test_the_reader_gets_every_line_whole(tag):
    expected = [f"[rank 0] {RESULT}", *["[rank 1] step: 1"] * 9, *["[rank 2] no colon"] * 9]
    for seed in range(200):
        joiner = LineJoiner()
        lines = [line for text in forwarded(tag, seed).splitlines() for line in joiner.feed(text)]
        assert (sorted(lines), joiner.close()) == (expected, []), seed


@TAGS
def test_the_launcher_repeats_the_result_whole(tag):
    awk = ["awk", "-f", files("airflow_mpi_provider.agent") / "scripts/result.awk"]
    for seed in range(20):
        found = subprocess.run(awk, input=forwarded(tag, seed), capture_output=True, text=True, check=True)
        assert found.stdout.strip() == f"::airflow-mpi{RESULT}", seed


@pytest.mark.parametrize(
    ("line", "result"),
    [
        ("  3: core::result::unwrap_failed", "7"),
        ("use std::result::{self, Result};", "7"),
        ("Foo<T>::result::type", "7"),
        ('::metric::{"note": " ::result::1"}', "7"),
        ("core::result::Err, so ::result::8", "8"),
        ("done::result::null", "null"),
        ('done::result::{"a": 1}', '{"a": 1}'),
    ],
)
def test_the_launcher_and_the_reader_agree_on_what_is_a_result(line, result):
    awk = ["awk", "-f", files("airflow_mpi_provider.agent") / "scripts/result.awk"]
    found = subprocess.run(awk, input=f"::result::7\n{line}\n", capture_output=True, text=True, check=True)
    reports = ResultsAndMetrics()
    for each in ("::result::7", line):
        reports.read(each, 0)
    assert found.stdout.strip() == f"::airflow-mpi::result::{result}"
    assert reports.result == json.loads(result)


@pytest.mark.parametrize(("lines", "pauses"), [(10, False), (2000, True)])
def test_only_a_talkative_launcher_gives_the_runtime_time_to_read_its_log(tmp_path, lines, pauses):
    awk = ["awk", "-v", f"talkative={tmp_path}/talkative"]
    awk += ["-f", files("airflow_mpi_provider.agent") / "scripts/result.awk"]
    subprocess.run(awk, input=b"[rank 0] step\n" * lines, check=True)
    assert (tmp_path / "talkative").exists() == pauses


def test_hydra_gets_one_kind_of_tag():
    assert with_hydra_tags(["-prepend-rank", "-v"]) == ("-prepend-pattern", "[%r]<output>:", "-v")
    assert with_hydra_tags(["-prepend-pattern", "%r "]) == ("-prepend-pattern", "%r ")
