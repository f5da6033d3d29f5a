"""The parts of the agent that need no process: its messages, its lines, and its judgement of a hang."""

import ast
import json
import shutil
import struct
import subprocess
import sys
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_mpi_provider.agent import channel, events, frames, hangs
from airflow_mpi_provider.agent.output.lines import MAX_LINE, Lines, escaped
from airflow_mpi_provider.agent.output.mpirun_tags import LineJoiner
from airflow_mpi_provider.agent.system.secret_files import SecretFiles
from airflow_mpi_provider.job.agent_files import agent_archive
from airflow_mpi_provider.runner.logs.agent_events import EventLines

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)
FIELDS = st.dictionaries(st.text(max_size=5), st.integers() | st.text(max_size=9)).map(
    lambda d: d | {"kind": "k"}
)


def cut(data, places):
    ends = sorted({0, len(data), *(place % (len(data) + 1) for place in places)})
    return [data[start:end] for start, end in pairwise(ends)]


@seeded
@given(st.lists(st.tuples(FIELDS, st.binary(max_size=50)), max_size=5), st.lists(st.integers(0)))
def test_messages_arrive_as_sent_however_they_are_cut(sent, places):
    parser, data = frames.Parser(), b"".join(frames.encode(*each) for each in sent)

    assert [found for piece in cut(data, places) for found in parser.feed(piece)] == sent


@seeded
@given(st.binary(max_size=60) | st.sampled_from([b"[" * 5000, b"{}", b'{"kind":1}', b"\xff"]), st.booleans())
def test_anything_else_is_a_message_error(garbage, framed):
    with suppress(frames.MessageError):
        found = frames.Parser().feed(struct.pack("!II", len(garbage), 0) * framed + garbage)
        assert all(isinstance(fields["kind"], str) for fields, _ in found)


def test_a_message_past_the_limit_is_refused_by_its_first_bytes():
    with pytest.raises(frames.MessageError, match="limit"):
        frames.Parser().feed(struct.pack("!II", 2, frames.MAX_BYTES))
    with pytest.raises(frames.MessageError, match="limit"):
        frames.encode({"kind": "data"}, bytes(frames.MAX_BYTES))


def events_in(text, pod="lead"):
    reader = EventLines(pod)
    lines = (line for line in text.decode().split("\n") if line.startswith(reader.line_start))
    return [event for event in map(reader.feed, lines) if event]


@seeded
@given(st.text(max_size=50), st.integers(1, 900))
def test_an_event_arrives_as_sent_in_lines_that_no_runtime_splits(text, times):
    raised = events.PrintedException(1, 0, text, (text,))
    verdict = events.Verdict(events.EXIT, text, 1, culprit=events.Culprit(0, "pod", 1, raised=raised))
    state = events.AgentState(events.ENDED, result={"text": text * times}, verdict=verdict)

    encoded = channel.encode(state, "lead")

    assert events_in(encoded) == [state]
    assert max(map(len, encoded.split(b"\n"))) < 16 * 1024


def test_only_whole_events_of_this_pod_and_version_count():
    large = channel.encode(events.AgentState(events.RUNNING, result="x" * 40_000), "lead")
    small = channel.encode(events.AgentState(events.ENDED), "lead")
    first, _, rest = large.partition(b"\n")
    without_middle = first + b"\n" + rest.partition(b"\n")[2]
    later_field = small.replace(b'{"phase"', b'{"added_later":1,"phase"')

    for damaged in (rest, first + b"\n", without_middle, small.replace(b" 1 Agent", b" 2 Agent")):
        assert events_in(damaged + later_field) == [events.AgentState(events.ENDED)]
    assert events_in(small, "another-lead") == []
    assert events_in(small.replace(b"AgentState", b"AddedLater")) == []


def test_no_line_of_a_program_passes_for_an_event():
    forged = channel.encode(events.AgentState(events.ENDED), "lead")

    printed = escaped(forged + b"x\n" + forged)

    assert events_in(printed) == []
    shown = [line for text in printed.decode().split("\n") for line in LineJoiner().feed(text)]
    assert "\n".join(shown).encode() == forged + b"x\n" + forged


def test_a_progress_bar_shows_its_state_and_any_other_line_waits_for_its_end():
    bar, dots = Lines(b"> "), Lines(b"> ")

    assert bar.feed(b"\r10%\r20%", 100) + dots.feed(b"..", 100) == b""
    assert (bar.is_due(100), bar.is_due(104), dots.is_due(104)) == (False, True, True)
    assert (bar.unfinished(104), dots.unfinished(104), bar.is_due(110)) == (b"> 20%\n", b"", False)
    assert bar.feed(b"\r100%\r\n", 111) + dots.feed(b".", 111) + dots.close() == b"> 100%\n> ...\n"


def test_a_huge_line_is_continued_and_loses_no_character():
    lines, text = Lines(b""), "€" * MAX_LINE

    pieces = (lines.feed(text.encode(), 0) + lines.close()).decode().splitlines()

    assert "".join(pieces) == text
    assert max(len(piece.encode()) for piece in pieces) <= MAX_LINE


def at(line, text, is_secret=False):
    return [hangs.Frame("/app/train.py", line, "main", text, is_secret)]


WAITS, SLEEPS, READS = at(9, "comm.Allreduce(a, b)"), at(5, "time.sleep(1e6)"), at(7, "file.read()")
IN_TORCH = [
    hangs.Frame(
        "/lib/site-packages/torch/distributed/distributed_c10d.py", 1, "all_reduce", "work.wait()", False
    ),
    *at(9, "step()"),
]


@pytest.mark.parametrize(
    ("stacks", "ended", "timed_out", "rank", "words"),
    [
        (
            [WAITS, SLEEPS],
            [],
            [],
            1,
            "/app/train.py, line 5, in main (`time.sleep(1e6)`), while rank 0 waited",
        ),
        ([SLEEPS, IN_TORCH, IN_TORCH], [], [], 0, "while ranks 1-2 waited"),
        ([WAITS, SLEEPS, SLEEPS], [], [], 1, "as does rank 2"),
        ([SLEEPS], [], [1], 0, "line 5"),
        ([READS, SLEEPS, READS], [], [], 1, "unlike the other ranks"),
        ([at(1, "from mpi4py import MPI")], [1], [], 1, "ended while the others wait"),
        ([WAITS, []], [], [], 1, "no Python stack"),
        ([SLEEPS, READS], [], [], None, "do not show which"),
        ([WAITS, at(11, "comm.barrier()")], [], [], None, "do not show which"),
        ([WAITS, WAITS], [], [], None, "ranks 0-1 are all at /app/train.py, line 9"),
        ([SLEEPS], [1], [], None, "rank 0 is at"),
        ([[], []], [], [], None, "no rank gave a Python stack"),
    ],
)
def test_a_suspect_is_named_only_where_the_stacks_decide(stacks, ended, timed_out, rank, words):
    hang = hangs.judge(dict(enumerate(stacks)), ended, timed_out)

    assert hang.rank == rank
    assert words in hang.finding


def inside(path, function):
    return [hangs.Frame(f"/lib/site-packages/torch/{path}", 1, function, "run()", False), *at(3, "step()")]


BACKWARD = inside("autograd/graph.py", "_engine_run_backward")
JOINS = inside("distributed/distributed_c10d.py", "init_process_group")
ITEM, PRINTS = at(12, "loss.item()"), at(13, "print(loss)")


@pytest.mark.parametrize(
    ("stacks", "entered", "is_gloo", "rank"),
    [
        ([*[ITEM] * 7, BACKWARD], None, False, 7),
        ([*[PRINTS] * 7, BACKWARD], None, False, 7),
        ([PRINTS, BACKWARD], [{"": 9}, {"": 8}], False, 1),
        ([PRINTS, READS, ITEM], [{"": 12}, {"": 10}, {"": 13}], False, 1),
        ([BACKWARD, BACKWARD], [{"": 8}, {"": 9}], True, 0),
        ([PRINTS, ITEM, READS], [{"": 9}, {"": 8, "a": 5}, {"": 8, "a": 4}], False, 2),
        ([IN_TORCH, SLEEPS, IN_TORCH], [{"": 5}, {"": 9}, {"": 5}], True, 1),
        ([SLEEPS, BACKWARD], [{"": 12}, {"": 9}], True, 0),
        ([ITEM, PRINTS, SLEEPS], [{"": 12}, {"": 13}, None], False, None),
        ([JOINS, SLEEPS], None, True, 1),
    ],
    ids=[
        "seven wait for their GPUs",
        "at a line that does not show it",
        "of two ranks",
        "NCCL lets ranks run ahead",
        "both are in backward",
        "one waits in a subgroup",
        "send and recv are counted",
        "so is a monitored barrier",
        "a count is not known",
        "one has not joined",
    ],
)
def test_the_rank_that_is_behind_is_named(stacks, entered, is_gloo, rank):
    counts = {number: hangs.Counts(each, True, is_gloo) for number, each in enumerate(entered or ()) if each}

    assert hangs.judge(dict(enumerate(stacks)), [], [], counts).rank == rank


def test_a_secret_line_tells_who_waits_and_is_not_shown():
    waits = at(9, "comm.barrier()  # TOKEN", is_secret=True)

    hang = hangs.judge({0: waits, 1: at(5, "get('TOKEN')", is_secret=True)}, [], [])

    assert hang.finding == "hangs at /app/train.py, line 5, in main, while rank 0 waited in a collective"
    assert "  /app/train.py, line 9, in main" in hang.stacks
    assert "TOKEN" not in str(hang)


SECRET_PROGRAM = "import time\ndef main():\n    time.sleep(9)\n    get('TOKEN')\nmain()\n"


@pytest.mark.parametrize(
    "content",
    [
        SECRET_PROGRAM,
        SECRET_PROGRAM.replace("\n", "\r\n"),
        json.dumps({"source": SECRET_PROGRAM, "args": []}),
    ],
    ids=["as it is", "from Windows", "a task's function"],
)
@pytest.mark.parametrize("mount", ["folder", "folder/deep/file"])
def test_a_line_is_secret_in_any_copy_of_its_file_and_in_no_other_file(tmp_path, content, mount):
    (tmp_path / "folder/deep").mkdir(parents=True)
    (tmp_path / "folder/deep/file").write_bytes(content.encode())
    secret_files = SecretFiles([str(tmp_path / "absent"), str(tmp_path / mount)])

    assert secret_files.hold("get('TOKEN')", (SECRET_PROGRAM).splitlines())
    assert secret_files.hold("get('TOKEN')", ("import os\n" + SECRET_PROGRAM.replace("9", "10")).splitlines())
    assert not secret_files.hold("import os", ("import os\n" + SECRET_PROGRAM).splitlines())
    assert not secret_files.hold(
        "time.sleep(9)", ("import time\ndef rest():\n    time.sleep(9)\n").splitlines()
    )


def test_the_agent_keeps_to_python_3_8_and_its_library():
    for module in Path(events.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(module.read_text(), feature_version=(3, 8))):
            names = (
                [each.name.partition(".")[0] for each in node.names] if isinstance(node, ast.Import) else []
            )
            if isinstance(node, ast.ImportFrom) and not node.level:
                names.append(node.module.partition(".")[0])
            assert set(names) <= sys.stdlib_module_names, module
            assert getattr(node, "attr", "") not in ("removeprefix", "removesuffix"), module


def test_every_module_of_the_agent_loads_on_python_3_8(tmp_path):
    python = next(Path.home().glob(".pyenv/versions/3.8*/bin/python"), shutil.which("python3.8"))
    if python is None or subprocess.run([python, "-V"], capture_output=True).returncode:
        pytest.skip("Python 3.8 is not installed.")
    (tmp_path / "agent.zip").write_bytes(agent_archive())
    program = (
        "import importlib, pkgutil, sys; sys.path.insert(0, 'agent.zip'); import agent\n"
        "for module in pkgutil.walk_packages(agent.__path__, 'agent.'): importlib.import_module(module.name)"
    )

    assert subprocess.run([python, "-I", "-S", "-c", program], cwd=tmp_path).returncode == 0
