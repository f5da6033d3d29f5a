"""``min_workers``, as far as it is the same for each framework that has it."""

from collections.abc import Iterator

from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.spec.problems import Problem


def optional_workers(workers: int, min_workers: int | None) -> int:
    return max(0, workers - (min_workers or workers))


def problems(spec: JobSpec, workers: int, min_workers: int | None) -> Iterator[Problem]:
    if (min_workers or 0) > workers:
        yield Problem("min_workers", f"must not exceed workers, which is {workers}", ("workers",))
    if spec.optional_workers and spec.backoff_limit and not spec.manifest:
        text = "a launcher that backoff_limit starts again needs all its workers; drop one of the two"
        yield Problem("min_workers", text)
