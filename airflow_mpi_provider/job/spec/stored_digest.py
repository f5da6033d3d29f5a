"""Comparing a task with a stored digest, by the rule that made that digest.

Rule 1 is that of 0.1.0 and 0.2.0. It hashed the job as those releases built it: with an old text of our
program for functions, with ``scheduling`` replaced whole, and with the compressed bytes of all of a ``code``
folder.
"""

from pathlib import Path

from airflow_mpi_provider.exceptions import TrainingJobError
from airflow_mpi_provider.job.spec import digest, function_files
from airflow_mpi_provider.job.spec.code import Code
from airflow_mpi_provider.job.spec.code_archive import CodeArchive
from airflow_mpi_provider.job.spec.files import File
from airflow_mpi_provider.job.spec.job import JobSpec

_GZIP_SYSTEMS = (b"\x03", b"\xff")
"""The tenth byte of a gzip file as Python 3.11 and 3.12 write it, and as the other versions do."""


def is_unchanged(spec: JobSpec, stored: str | None, rule: int) -> bool:
    """Whether the task still describes the job that has the stored digest.

    :raises TrainingJobError: if the rule is a later release's, since either answer could be wrong.
    """
    if rule == 1:
        return stored in _by_rule_1(spec)
    if stored == spec.digest():
        return True
    if rule == digest.RULE:
        return False
    raise TrainingJobError(
        "A later release of airflow-mpi-provider made this task's job, and this one cannot tell whether the "
        "task has changed since. Upgrade the package, or clear the task to train again."
    )


def _by_rule_1(spec: JobSpec) -> list[str]:
    files = dict(spec.files)
    if digest.is_function(spec):
        del files[function_files.PLACE]
        program = Path(__file__).with_name("digest_rule_1.txt").read_text(encoding="utf-8")
        files[function_files.PROGRAM] = File(text=program)
    released = spec.model_copy(update={"files": files, "scheduling": spec.unmerged_scheduling})
    hashes = [digest.sha256(file.content) for _, file in sorted(files.items())]
    if spec.code is None:
        return [digest.hashed(released, hashes)]
    return [digest.hashed(released, [*hashes, digest.sha256(archive)]) for archive in _archives(spec.code)]


def _archives(code: Code) -> list[bytes]:
    """What those releases may have packed the code into. They knew nothing of exclude and include."""
    if code.archive is None:
        return [b""]
    try:
        whole = Code(path=str(code.folder), include=("*",)).archive
    except ValueError:
        return []
    if code.exclude or whole is None or whole.compressed is None or _names(code.archive) - _names(whole):
        return []
    return [whole.compressed[:9] + system + whole.compressed[10:] for system in _GZIP_SYSTEMS]


def _names(archive: CodeArchive) -> set[str]:
    return {file.name for file in archive.folder.files()}
