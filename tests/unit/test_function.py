"""What ``@task.mpi`` sends to the ranks, and what it refuses to."""

import ast
import functools
import json
import os
import runpy
import subprocess
import sys
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from math import pow
from pathlib import Path
from uuid import UUID

import numpy as np
import pytest

from airflow_mpi_provider.agent.output.reports import PART
from airflow_mpi_provider.decorators import on_rank
from airflow_mpi_provider.decorators.call import MAX_ARGUMENT_BYTES, call_files, from_context
from airflow_mpi_provider.decorators.return_value import unpack
from airflow_mpi_provider.exceptions import InvalidJobError, TrainingJobError
from airflow_mpi_provider.job.spec.function_files import COMMAND
from airflow_mpi_provider.runner.logs.results import ResultsAndMetrics

RATE = 0.1


@pytest.fixture
def on_one_rank(tmp_path):
    """Run a call as a rank would, in a Python that has no packages. Gives the process and its result."""

    def run(function, *args, rank=0, **kwargs):
        for path, file in call_files(function, args, kwargs).items():
            (tmp_path / Path(path).name).write_text(file["text"])
        command = [sys.executable, "-S", tmp_path / Path(COMMAND[-1]).name]
        env = os.environ | {"OMPI_COMM_WORLD_RANK": str(rank)}
        process = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)
        reports = ResultsAndMetrics()
        for line in process.stdout.split("\n"):
            reports.read(line, 0)
        return process, reports.result

    return run


def echo(value):
    return value


@pytest.mark.parametrize(
    "value",
    [
        None,
        {"text": "{{ ds }} $HOME é \u2028 ::metric::{} :::result::1\n", "list": [1, 2.5, True, 2**63]},
        "x" * (on_rank.MAX_RESULT_BYTES - 2),
        json.loads("[" * on_rank.MAX_DEPTH + "1" + "]" * on_rank.MAX_DEPTH),
    ],
    ids=["none", "syntax", "largest", "deepest"],
)
def test_a_value_comes_back_as_it_was_sent(on_one_rank, value):
    assert on_one_rank(echo, value)[1] == {"returned": value}


def test_arrays_and_tuples_become_lists(on_one_rank):
    assert on_one_rank(echo, value=(np.arange(2), np.float32(0.5)))[1] == {"returned": [[0, 1], 0.5]}


def test_an_indented_function_keeps_its_text_and_needs_no_annotation(on_one_rank):
    def train(day: date, depth=2) -> Path:
        import io
        import sys

        class Local:
            text = """a
# not a comment
            b"""

        sys.stdout = io.StringIO()
        return train(day, depth - 1) if depth else Local.text

    assert on_one_rank(train, "today")[1] == {"returned": "a\n# not a comment\n            b"}


def test_only_rank_0_has_to_return_json(on_one_rank):
    def train():
        return object()

    process, result = on_one_rank(train, rank=1)

    assert (process.returncode, result) == (0, None)


def evaluate(expression):
    import dataclasses  # noqa: F401
    import datetime as dt  # noqa: F401
    import decimal  # noqa: F401
    import uuid  # noqa: F401

    return eval(expression)


def received(process, result):
    assert process.returncode == 0, process.stderr
    parts = [line.split()[-1] for line in process.stdout.splitlines() if line.startswith(PART)]
    return unpack({"packed": "".join(parts)} if parts else result)[0]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (
            "{'loss': float('nan'), 1: -1e999, None: 2**64}",
            {"loss": "NaN", "1": "-Infinity", "None": str(2**64)},
        ),
        ("[{(1, 2)}, frozenset('a'), 'a\\0']", [{(1, 2)}, frozenset("a"), "a?"]),
        ("dt.date.max, dt.datetime.min, dt.timedelta(1.5)", [date.max, datetime.min, timedelta(1.5)]),
        ("dt.datetime.fromisoformat('2026-01-02T03:00+03:00')", datetime(2026, 1, 2, tzinfo=UTC)),
        ("decimal.Decimal('1.10'), uuid.UUID(int=1)", [Decimal("1.10"), UUID(int=1)]),
        ("dataclasses.make_dataclass('Score', ['loss'])(0.5)", {"loss": 0.5}),
        ("[n / 7 for n in range(2000)]", [n / 7 for n in range(2000)]),
        (f"'é' * {on_rank.MAX_VALUE_BYTES // 2 - 1}", "é" * (on_rank.MAX_VALUE_BYTES // 2 - 1)),
    ],
    ids=["numbers", "sets", "dates", "zone", "others", "dataclass", "floats", "largest"],
)
def test_what_an_xcom_can_hold_arrives(on_one_rank, expression, expected):
    assert repr(received(*on_one_rank(evaluate, expression))) == repr(expected)


@pytest.mark.parametrize(
    ("expression", "complaint"),
    [
        ("{'a': [b'']}", r"the return value\['a'\]\[0\] is of type bytes"),
        ("{'__classname__': 'os.system', 1: 2}", "reserves the key __classname__"),
        ("{'airflow-mpi:set': [], 1: 2}", "is reserved"),
        ("(lambda loop: loop.append(loop) or loop)([])", "nested more than 30 deep"),
        ("'x' * 2**21", "takes 2,097,154 bytes as JSON, and the limit is 2,097,152"),
    ],
)
def test_a_value_that_cannot_travel_is_named_and_does_not_fail_the_rank(on_one_rank, expression, complaint):
    with pytest.raises(ValueError, match=complaint):
        received(*on_one_rank(evaluate, expression))


def test_a_damaged_value_is_not_taken_for_the_function_s(on_one_rank):
    packed = on_one_rank(evaluate, "{1, 2, 3}")[1]["packed"]

    with pytest.raises(ValueError, match="damaged"):
        unpack({"packed": packed[:8] + packed[12:]})


def test_an_exception_shows_the_function_s_line_number_and_skips_exit_handlers(on_one_rank):
    def train():
        import atexit

        atexit.register(print, "waiting for the others")
        return {}["shard"]

    process, _ = on_one_rank(train)

    assert (process.returncode, process.stdout) == (1, "")
    assert f'"{__file__}", line {train.__code__.co_firstlineno + 4}, in train\nKeyError' in process.stderr
    assert "on_rank.py" not in process.stderr


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ({"days": [date.min]}, r"argument value\['days'\]\[0\] is of type date"),
        (b"bytes", "argument value is of type bytes"),
        ("x" * MAX_ARGUMENT_BYTES, "the limit is 524,288"),
    ],
    ids=["date", "bytes", "large"],
)
def test_an_argument_that_cannot_travel_is_named(value, complaint):
    with pytest.raises(InvalidJobError, match=complaint):
        call_files(echo, [value], {})


def uses_globals():
    return [np.zeros(1) for _ in range(2)], RATE


def uses_a_shadowed_builtin():
    return pow(2, 2)


def with_a_global_default(rate=RATE):
    return rate


def closure(outer):
    def train():
        return outer

    return train


async def coroutine():
    pass


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (uses_globals, "uses RATE, np from outside its body"),
        (uses_a_shadowed_builtin, "uses pow from outside"),
        (with_a_global_default, "uses RATE from outside"),
        (closure(1), "uses outer from outside"),
        (functools.cache(echo), "has a decorator beneath"),
        (lambda: 1, "plain `def` function"),
        (coroutine, "plain `def` function"),
    ],
)
def test_a_function_that_cannot_stand_alone_is_refused(function, complaint):
    with pytest.raises(InvalidJobError, match=complaint):
        call_files(function, [], {})


def test_a_file_that_changed_after_loading_does_not_send_another_function(tmp_path):
    (file := tmp_path / "dag.py").write_text("def train():\n    return 1\n")
    train = runpy.run_path(str(file))["train"]
    file.write_text(f"def other():\n    return 2\n{file.read_text()}")

    with pytest.raises(TrainingJobError, match="changed after loading") as caught:
        call_files(train, [], {})
    assert not isinstance(caught.value, InvalidJobError)


def test_the_context_fills_only_parameters_that_name_it():
    def train(run_id, ds, *, params, **others):
        pass

    context = {"run_id": "theirs", "ds": "2026-01-02", "params": {}, "ti": object(), "others": 1}

    assert from_context(train, ["mine"], {}, context) == {"ds": "2026-01-02", "params": {}}


def test_the_rank_s_program_keeps_to_python_3_7_syntax():
    assert ast.parse(Path(on_rank.__file__).read_text(), feature_version=(3, 7)).body
