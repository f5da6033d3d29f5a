"""The scratch folder and the log files, with no process running."""

from pathlib import Path

import pytest

from airflow_mpi_provider.backends.base import LogGoneError
from airflow_mpi_provider.backends.local.log_file import read_log
from airflow_mpi_provider.backends.local.scratch import Scratch
from airflow_mpi_provider.spec.parse import parse_job


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/shipped/a.py", "ROOT/shipped/a.py"),
        ("--config=/etc/own.ini", "--config=ROOT/etc/own.ini"),
        ("cd /shipped && cat '/shipped/a.py'", "cd ROOT/shipped && cat 'ROOT/shipped/a.py'"),
        ("/usr/lib:/shipped:/shipped/lib", "/usr/lib:ROOT/shipped:ROOT/shipped/lib"),
        ("/etc /etc/hosts /etc/own.ini.bak /shipped-too /x/shipped ./shipped s3://shipped/a.py", None),
    ],
)
def test_only_the_paths_of_shipped_files_move(text, expected):
    files = {"/shipped/a.py": {"text": "a"}, "/etc/own.ini": {"text": "b"}}
    scratch = Scratch(parse_job("mpi", {"backend": "local", "command": "true", "files": files}, Path()))

    assert scratch.relocated(text).replace(str(scratch.root), "ROOT") == (expected or text)


@pytest.mark.parametrize(
    ("since", "tail", "expected"),
    [(None, None, "1 a|2 b|2 c|3 d"), ("2", None, "2 b|2 c|3 d"), (None, 2, "2 c|3 d"), ("9", 9, "3 d")],
)
async def test_a_log_is_read_from_where_it_is_wanted(tmp_path, since, tail, expected):
    (log := tmp_path / "log").write_text("1 a\n2 b\n2 c\n3 d")
    chunks = [chunk async for chunk in read_log(log, since, tail, lambda: False)]

    assert chunks == [b"", expected.replace("|", "\n").encode()]


async def test_a_process_that_never_started_has_no_log(tmp_path):
    with pytest.raises(LogGoneError):
        await anext(read_log(tmp_path / "log", None, None, lambda: False))
