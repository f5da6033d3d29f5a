"""A digest tells an unchanged task from an edited one, also when another release has stored it."""

import zlib
from pathlib import Path

import pytest

from airflow_mpi_provider.decorators.call import call_files
from airflow_mpi_provider.exceptions import TrainingJobError
from airflow_mpi_provider.job.spec import function_files
from airflow_mpi_provider.job.spec.digest import RULE
from airflow_mpi_provider.job.spec.stored_digest import is_unchanged
from airflow_mpi_provider.runner.parsing.parse import parse_job

FOLDER = {".gitignore": "*.pem\n", "dev.pem": "key\n", "train.py": "print(1)\n"}
# What f7b5c75 stored for `with_code`, on Python 3.11 and on 3.13.
RELEASED = ("0e28e121871a8f8e026d4c83f7b290ed", "52bf2926f5e954cc963497d962c7293b")


def job(base_dir=Path(), **params):
    return parse_job("mpi", {"image": "a", "command": "b"} | params, base_dir)


@pytest.fixture
def with_code(tmp_path):
    def parse(files=None, **code):
        for name, text in (FOLDER | (files or {})).items():
            (tmp_path / name).write_text(text)
        return job(tmp_path, code={"path": "."} | code)

    return parse


def train(rate):
    return rate


def function_job(*args, **changes):
    files = call_files(train, args, {}) | {path: {"text": text} for path, text in changes.items()}
    return job(command=function_files.COMMAND, files=files)


def test_our_program_and_the_function_s_place_are_no_part_of_it():
    ours = {function_files.PROGRAM: "another program", function_files.PLACE: '["moved.py", 70]'}
    assert function_job(0.1, **ours).digest() == function_job(0.1).digest() != function_job(0.2).digest()


def test_the_compressor_is_no_part_of_it(with_code, monkeypatch):
    before = with_code()
    monkeypatch.setattr(zlib, "compressobj", lambda level, wbits, real=zlib.compressobj: real(1, wbits=wbits))
    after = with_code()
    assert after.code.archive.compressed != before.code.archive.compressed
    assert after.digest() == before.digest()


def test_it_follows_the_files_that_are_sent(with_code, tmp_path):
    first = with_code().digest()
    assert with_code({"dev.pem": "another key"}).digest() == first
    assert with_code(exclude=["*.absent"]).digest() == first
    edits = [with_code({"train.py": "print(2)"}), with_code(include="dev.pem"), with_code(exclude="train.py")]
    (tmp_path / "train.py").chmod(0o755)
    edits.append(with_code())
    assert len({first, *(each.digest() for each in edits)}) == 5


@pytest.mark.parametrize("stored", RELEASED)
@pytest.mark.parametrize(
    ("change", "unchanged"),
    [
        ({}, True),
        ({"include": ["dev.pem"]}, True),  # The released job has that file.
        ({"files": {".env": "A=1"}, "include": [".env"]}, False),
        ({"exclude": ["train.py"]}, False),
        ({"files": {"train.py": "print(2)\n"}}, False),
        ({"files": {"new.py": ""}}, False),
    ],
)
def test_a_released_digest_of_code_is_compared_by_its_own_rule(with_code, stored, change, unchanged):
    spec = with_code(**change)
    assert is_unchanged(spec, stored, rule=1) is unchanged
    assert not is_unchanged(spec, stored, rule=RULE)


def test_a_key_added_to_the_task_s_own_scheduling_is_an_edit():
    stored = job(scheduling={"priority_class": "high"}).digest()
    defaults = {"scheduling": {"kueue": "gpus"}}
    assert is_unchanged(job(scheduling={"priority_class": "high"}, job_defaults=defaults), stored, rule=1)
    assert not is_unchanged(job(scheduling={"priority_class": "high", "kueue": "gpus"}), stored, rule=1)


def test_a_later_rule_is_not_guessed_at():
    assert is_unchanged(job(), job().digest(), RULE + 1)
    with pytest.raises(TrainingJobError, match="later release"):
        is_unchanged(job(), "0" * 32, RULE + 1)
