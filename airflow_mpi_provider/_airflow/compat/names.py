"""Airflow's public names that have moved between its versions, and the settings that bear on jobs."""

from pathlib import Path
from typing import TYPE_CHECKING

from airflow_mpi_provider._airflow.compat import VERSION

if TYPE_CHECKING:
    from airflow_mpi_provider.job.spec.code import CodeReader

if TYPE_CHECKING or VERSION >= (3, 1):
    from airflow.sdk import BaseHook
else:
    from airflow.hooks.base import BaseHook

if TYPE_CHECKING or VERSION >= (3, 2):
    import airflow.sdk.exceptions as airflow_errors
    from airflow.sdk import conf
else:
    import airflow.exceptions as airflow_errors
    from airflow.configuration import conf

__all__ = ["BaseHook", "airflow_errors", "conf"]


def defaults() -> dict[str, str | bool]:
    return {
        "backend": conf.get("mpi", "backend", fallback="auto"),
        "deferrable": conf.getboolean("operators", "default_deferrable", fallback=False),
    }


def code_reader() -> "CodeReader":
    # A DAG file imports this module, and has no use for the specs.
    from airflow_mpi_provider.job.spec.code import CodeReader

    return CodeReader(default_store=code_store)


def code_store() -> str | None:
    return conf.get("mpi", "code_store", fallback=None) or None


def local_volumes() -> Path | None:
    folder = conf.get("mpi", "local_volumes", fallback=None)
    return Path(folder).expanduser().absolute() if folder else None


def remote_logging() -> bool:
    return conf.getboolean("logging", "remote_logging", fallback=False)


def min_deferral() -> int:
    return conf.getint("mpi", "min_deferral", fallback=30)
