"""The base class of plugins, apart from `names` because DAG files do not need it."""

from typing import TYPE_CHECKING

from airflow_mpi_provider._airflow.compat import VERSION

if TYPE_CHECKING or VERSION >= (3, 2):
    from airflow.sdk.plugins_manager import AirflowPlugin
else:
    from airflow.plugins_manager import AirflowPlugin

__all__ = ["AirflowPlugin"]
