"""The task log as a job's reporter."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from airflow_mpi_provider._airflow.compat.masking import redact
from airflow_mpi_provider.job.stored.status import Status
from airflow_mpi_provider.runner.reporter import Reporter

_FLOOD = 40
"""Lines at once, beyond which they share one record: a record costs as much as some hundred lines."""


def task_reporter(
    log: Any,
    *,
    get_logs: bool = True,
    reader: str | None = None,
    publish: Callable[[Status], Awaitable[None]] | None = None,
) -> Reporter:
    def write(level: Callable[..., None], lines: list[str]) -> None:
        for record in ["\n".join(lines)] if len(lines) > _FLOOD else lines:
            level("%s", record)

    return Reporter(
        info=lambda text: log.info("%s", text),
        warn=lambda text: log.warning("%s", text),
        output=partial(write, log.info) if get_logs else None,
        traceback=partial(write, log.error),
        fold=lambda title: log.info("%s", f"::group::{title}" if title else "::endgroup::"),
        publish=publish,
        redact=redact,
        reader=reader,
    )
