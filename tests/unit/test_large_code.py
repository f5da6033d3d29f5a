"""Code that no Secret holds: its limits, its name in the store, and what is rendered for it."""

import gzip
import hashlib
import io
import json
import os
import tarfile
import tracemalloc
from random import Random

import pytest
from airflow.sdk import ObjectStoragePath

from airflow_mpi_provider.exceptions import InvalidJobError, TrainingJobError
from airflow_mpi_provider.job.spec.code import CodeReader
from airflow_mpi_provider.job.stored.tracking import Attempt
from airflow_mpi_provider.kubernetes.renderer import Target, render
from airflow_mpi_provider.runner.parsing.parse import parse_job

STORE = "s3://minio@bucket/code"
MIB = 2**20


def repository(folder, size=5 * MIB):
    (folder / "assets").mkdir(parents=True)
    (folder / "assets/tokenizer.json").write_bytes(Random(0).randbytes(size))
    (folder / "assets/vocabulary.txt").write_text("a b")
    (folder / "train.sh").write_text("echo hello")
    return folder


def job(folder, setting=None, params=(), **code):
    params = {"image": "a", "command": "b", "code": {"path": "."} | code, **dict(params)}
    return parse_job("mpi", params, folder, CodeReader(lambda: setting))


def sparse(path, size):
    path.touch()
    os.truncate(path, size)


@pytest.mark.parametrize("size", [MIB, 25 * MIB])
def test_without_a_store_the_refusal_names_the_largest_files_and_the_remedy(tmp_path, size):
    with pytest.raises(InvalidJobError) as refusal:
        job(repository(tmp_path, size))

    assert f"assets/tokenizer.json ({size:,} bytes)" in str(refusal.value)
    assert all(word in str(refusal.value) for word in ("code.store", "[mpi] code_store", "code.exclude"))


@pytest.mark.parametrize(("store", "limit"), [(None, "20 MiB"), (STORE, "2,048 MiB")])
def test_past_the_limit_no_file_is_opened(tmp_path, store, limit):
    sparse(tmp_path / "weights.bin", 2**42)  # Reading it would take hours.

    with pytest.raises(InvalidJobError, match=rf"more than {limit}.*weights.bin"):
        job(tmp_path, store=store)


def test_small_code_stays_in_the_secret_and_does_not_ask_for_the_setting(tmp_path):
    params = {"image": "a", "command": "b", "code": {"path": "."}}

    spec = parse_job("mpi", params, repository(tmp_path, 1000), CodeReader(pytest.fail))

    assert spec.stored_code is None
    assert job(tmp_path, store=STORE).stored_code is None


def test_code_goes_to_the_store_if_files_leave_no_room_for_it(tmp_path):
    files = {"/a": {"text": "a" * 600_000}}

    assert job(repository(tmp_path, 600_000), STORE, {"files": files}).stored_code


def test_the_local_back_end_needs_no_store(tmp_path):
    assert job(repository(tmp_path, 25 * MIB), params={"backend": " Local"}).stored_code is None


def test_an_archive_is_named_by_its_content_alone(tmp_path):
    first, second = repository(tmp_path / "a"), repository(tmp_path / "b")
    os.utime(second / "train.sh", (0, 0))
    spec = job(first, store=f"{STORE}/")
    content = b"".join(spec.code.archive.chunks())

    assert spec.stored_code == f"{STORE}/{hashlib.sha256(content).hexdigest()}.tar.gz"
    assert job(second, setting=STORE).stored_code == spec.stored_code
    assert job(first, setting=STORE, store="gs://b").stored_code.startswith("gs://b/")
    assert job(first, store="gs://b").digest() == spec.digest()
    (second / "train.sh").chmod(0o755)
    assert job(second, store=STORE).stored_code != spec.stored_code


def test_the_store_may_be_airflows_own_path(tmp_path):
    code = job(tmp_path, store=ObjectStoragePath("memory://bucket/code", conn_id="minio")).code

    assert code.store == "memory://minio@bucket/code"


def test_the_archive_is_what_tarfile_writes(tmp_path):
    files = {
        "a/" + "long" * 40: b"1" * 512,
        "b" * 100: b"",
        "c" * 101: b"",
        "d\n e": b"",
        "sch\xf6n.txt": b"2" * 513,
        "z": b"3" * (2 * MIB + 1),
    }
    expected = io.BytesIO()
    with tarfile.open(fileobj=expected, mode="w") as archive:
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content)
            member = tarfile.TarInfo(name)
            member.size = len(content)
            member.mode = 0o755 if name == "z" else 0o644
            (tmp_path / name).chmod(member.mode)
            archive.addfile(member, io.BytesIO(content))

    assert gzip.decompress(job(tmp_path).code.archive.compressed) == expected.getvalue()


@pytest.mark.parametrize("change", ["edit", "delete", "add"])
def test_files_that_change_before_the_upload_are_not_sent_under_the_old_name(tmp_path, change):
    archive = job(repository(tmp_path), store=STORE).code.archive
    if change == "delete":
        (tmp_path / "train.sh").unlink()
    else:
        (tmp_path / ("train.sh" if change == "edit" else "new.sh")).write_text("echo HELLO")

    with pytest.raises(TrainingJobError, match="have changed since"):
        list(archive.chunks())


def test_a_large_file_is_never_in_memory(tmp_path):
    job(tmp_path)
    sparse(tmp_path / "weights.bin", 64 * MIB)
    tracemalloc.start()
    try:
        size = sum(map(len, job(tmp_path, store=STORE).code.archive.chunks()))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert size > 64 * MIB
    assert peak < 8 * MIB


@pytest.mark.parametrize(
    ("store", "cause"),
    [
        ("s3://AKIA:hunter2@bucket/code", "holds a login"),
        ("s3://AKIA:hunter2/x@bucket/code", "holds a login"),
        ("s3://bucket/code?token=hunter2", "holds a login"),
        ("bucket/code", "must be a bucket"),
        ("/mnt/code", "must be a bucket"),
        ("file:///mnt/code", "must be a bucket"),
        ("https://bucket.s3.example/code", "must be a bucket"),
    ],
)
def test_a_store_that_cannot_serve_is_refused_without_its_password(tmp_path, store, cause):
    repository(tmp_path, MIB)
    for where in ({"store": store}, {"setting": store}):
        with pytest.raises(InvalidJobError, match=cause) as refusal:
            job(tmp_path, **where)
        assert "hunter2" not in str(refusal.value)


def test_the_link_is_only_in_a_secret(tmp_path):
    spec = job(repository(tmp_path), store=STORE)
    attempt = Attempt(job_id="a" * 32, code_link="https://store/x?Signature=hunter2")

    plan = render(spec, attempt, Target("native", "default"))

    (secret,) = (each for each in plan.children if each["metadata"]["name"].endswith("-code"))
    assert list(secret["data"]) == ["link"]
    assert "hunter2" not in json.dumps(plan.manifests) + attempt.model_dump_json() + repr(attempt)
    assert secret["data"]["link"] not in json.dumps(plan.shown())
    assert plan.record.stored_code == spec.stored_code


def test_whether_a_path_is_sent(tmp_path):
    (repository(tmp_path, 10) / ".gitignore").write_text("*.txt")
    code = job(tmp_path).code
    sent = ("train.sh", "./train.sh", "assets", "assets/", "assets/../train.sh", ".")
    not_sent = ("assets/vocabulary.txt", "train.sh/x", "train", "../x", "/etc/passwd")

    assert [name for name in (*sent, *not_sent) if code.sends(name)] == list(sent)
