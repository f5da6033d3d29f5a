"""Airflow's settings, as far as they bear on jobs."""

from airflow_mpi_provider._airflow.names import conf


def defaults() -> dict[str, str | bool]:
    return {
        "backend": conf.get("mpi", "backend", fallback="auto"),
        "deferrable": conf.getboolean("operators", "default_deferrable", fallback=False),
    }


def remote_logging() -> bool:
    return conf.getboolean("logging", "remote_logging", fallback=False)


def min_deferral() -> int:
    return conf.getint("mpi", "min_deferral", fallback=30)
