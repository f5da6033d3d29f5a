"""The temp_folder folder and the log files, with no process running."""

from pathlib import Path

import pytest

from airflow_mpi_provider.job.backend_values import LogGoneError
from airflow_mpi_provider.local.job_folder import JobFolder
from airflow_mpi_provider.local.log_file import read_log
from airflow_mpi_provider.runner.parsing.parse import parse_job


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/project/a.py", "ROOT/project/a.py"),
        ("--config=/etc/own.ini", "--config=ROOT/etc/own.ini"),
        ("cd /project && cat '/project/a.py'", "cd ROOT/project && cat 'ROOT/project/a.py'"),
        ("/usr/lib:/project:/project/lib", "/usr/lib:ROOT/project:ROOT/project/lib"),
        ("/etc /etc/hosts /etc/own.ini.bak /project-too /x/project ./project s3://project/a.py", None),
    ],
)
def test_only_the_paths_of_the_jobs_files_move(text, expected):
    files = {"/project/a.py": {"text": "a"}, "/etc/own.ini": {"text": "b"}}
    temp_folder = JobFolder(
        parse_job("mpi", {"backend": "local", "command": "true", "files": files}, Path()), {}
    )

    assert temp_folder.relocated(text).replace(str(temp_folder.root), "ROOT") == (expected or text)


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
