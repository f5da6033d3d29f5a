"""Lines that mpirun forwarded in pieces, as the reader and the lead put them together."""

import json
import random

import pytest

from airflow_mpi_provider.agent.job import Job
from airflow_mpi_provider.agent.output.mpirun_tags import LineJoiner
from airflow_mpi_provider.agent.output.progress import Progress
from airflow_mpi_provider.agent.output.transcript import Transcript
from airflow_mpi_provider.job.spec.command_line import with_hydra_tags
from airflow_mpi_provider.runner.logs.results import ResultsAndMetrics

JOB = Job("job", roles=[])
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
def test_the_lead_finds_the_result_whole(tag):
    for seed in range(20):
        progress = Progress(JOB, print)
        text = forwarded(tag, seed).encode()
        progress.read(Transcript().from_launcher(text, trusts_reports=False), 1)
        assert progress.reports.result == json.loads(RESULT.removeprefix("::result::")), seed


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
def test_the_lead_and_the_reader_agree_on_what_is_a_result(line, result):
    progress = Progress(JOB, print)
    reports = ResultsAndMetrics()
    for each in ("::result::7", line):
        progress.read(f"{each}\n".encode(), 1)
        reports.read(each, 0)
    assert progress.reports.result == reports.result == json.loads(result)


def test_hydra_gets_one_kind_of_tag():
    assert with_hydra_tags(["-prepend-rank", "-v"]) == ("-prepend-pattern", "[%r]<output>:", "-v")
    assert with_hydra_tags(["-prepend-pattern", "%r "]) == ("-prepend-pattern", "%r ")
