"""Airflow's public names that have moved between its versions."""

from typing import TYPE_CHECKING

from airflow_mpi_provider._airflow import VERSION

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
