"""The task log as a job's reporter, and records that keep an earlier time."""

import logging
from collections.abc import Awaitable, Callable
from datetime import datetime, timezone
from functools import partial
from typing import Any, Protocol

import structlog

from airflow_mpi_provider._airflow.compat.masking import redact
from airflow_mpi_provider._airflow.compat.object_storage import ObjectStorage
from airflow_mpi_provider.job.stored.status import Status
from airflow_mpi_provider.runner.reporter import Reporter

_MAX_SEPARATE_LINES = 40
"""More lines than this that arrive together share one record. A record costs as much as 100 lines or more."""


class TaskLog(Protocol):
    """What we use of the logger of a task or a trigger, whose class depends on Airflow's version."""

    def info(self, template: str, /, *values: object) -> Any: ...

    def warning(self, template: str, /, *values: object) -> Any: ...

    def error(self, template: str, /, *values: object) -> Any: ...


def task_reporter(
    log: TaskLog,
    *,
    get_logs: bool = True,
    reader: str | None = None,
    publish: Callable[[Status], Awaitable[None]] | None = None,
) -> Reporter:
    def fold(title: str | None) -> None:
        log.info("%s", f"::group::{title}" if title else "::endgroup::")

    return Reporter(
        info=lambda text: log.info("%s", text),
        warn=lambda text: log.warning("%s", text),
        output=partial(_write_lines, log.info) if get_logs else None,
        traceback=partial(_write_lines, log.error),
        fold=fold,
        publish=publish,
        code_store=ObjectStorage(),
        redact=redact,
        reader=reader,
    )


def _write_lines(write: Callable[[str, str], None], lines: list[str]) -> None:
    if len(lines) > _MAX_SEPARATE_LINES:
        write("%s", "\n".join(lines))
        return
    for line in lines:
        write("%s", line)


def log_with_time(log: Any, level: int, at: float, text: str) -> None:
    """Write a record that shows the Unix time ``at``. Airflow stamps only a record that has no timestamp."""
    if isinstance(log, logging.Logger):
        # Airflow 3.0 gives a trigger a standard logger, which takes no timestamp and does its own masking.
        log = structlog.get_logger(logger_name=log.name)
        text = redact(text)
    timestamp = datetime.fromtimestamp(at, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    log.log(level, "%s", text, timestamp=timestamp)
