"""The parts of the agent that need no process: its messages, its lines, and its judgement of a hang."""

import ast
import json
import struct
import sys
from contextlib import suppress
from importlib.resources import files
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_mpi_provider.agent import hangs, messages
from airflow_mpi_provider.agent.lines import ALIVE, MAX_LINE, Lines, for_mpirun
from airflow_mpi_provider.agent.secret_files import SecretFiles
from airflow_mpi_provider.runner.logs.lines import LineJoiner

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
    parser, data = messages.Parser(), b"".join(messages.encode(*each) for each in sent)

    assert [found for piece in cut(data, places) for found in parser.feed(piece)] == sent


@seeded
@given(st.binary(max_size=60) | st.sampled_from([b"[" * 5000, b"{}", b'{"kind":1}', b"\xff"]), st.booleans())
def test_anything_else_is_a_message_error(garbage, framed):
    with suppress(messages.MessageError):
        found = messages.Parser().feed(struct.pack("!II", len(garbage), 0) * framed + garbage)
        assert all(isinstance(fields["kind"], str) for fields, _ in found)


def test_a_message_past_the_limit_is_refused_by_its_first_bytes():
    with pytest.raises(messages.MessageError, match="limit"):
        messages.Parser().feed(struct.pack("!II", 2, messages.MAX_BYTES))
    with pytest.raises(messages.MessageError, match="limit"):
        messages.encode({"kind": "data"}, bytes(messages.MAX_BYTES))


@seeded
@given(
    st.lists(
        st.sampled_from(["", "a", "ü", "[1,0]<stdout>:", "::airflow-mpi::end "]), min_size=1, max_size=9
    ),
    st.lists(st.integers(0)),
)
def test_lines_reach_the_reader_unchanged_through_mpiruns_tags(texts, places):
    lines, joiner = Lines(b"[rank 3] "), LineJoiner()
    whole = b"".join(lines.feed(piece, 0) for piece in cut("\n".join([*texts, ""]).encode(), places))
    pieces = [line for piece in cut(for_mpirun(whole), places) for line in piece.splitlines(keepends=True)]
    log = b"".join(b"[1,3]<stdout>:" + piece for piece in pieces)

    # A tag may land inside a character, and is taken out of text.
    read = [line for text in log.decode("latin-1").split("\n")[:-1] for line in joiner.feed(text)]
    assert [line.encode("latin-1").decode() for line in read] == [f"[rank 3] {text}" for text in texts]


def test_a_progress_bar_shows_its_state_and_any_other_line_waits_for_its_end():
    bar, dots = Lines(b"> "), Lines(b"> ")

    assert bar.feed(b"\r10%\r20%", 100) + bar.unfinished(100) + dots.feed(b"..", 100) == b""
    assert (bar.unfinished(104), dots.unfinished(104), bar.unfinished(110)) == (b"> 20%\n", ALIVE, b"")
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

    assert secret_files.hold("get('TOKEN')", SECRET_PROGRAM)
    assert secret_files.hold("get('TOKEN')", "import os\n" + SECRET_PROGRAM.replace("9", "10"))
    assert not secret_files.hold("import os", "import os\n" + SECRET_PROGRAM)
    assert not secret_files.hold("time.sleep(9)", "import time\ndef rest():\n    time.sleep(9)\n")


def test_the_agent_keeps_to_python_3_8_and_its_library():
    for module in files("airflow_mpi_provider.agent").iterdir():
        for node in (
            ast.walk(ast.parse(module.read_text(), feature_version=(3, 8))) if module.is_file() else ()
        ):
            names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) and not node.level else []
            assert set(names) <= sys.stdlib_module_names, module
