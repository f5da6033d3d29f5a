"""The link from a task's details to its job's page."""

from typing import Any

from airflow.sdk import BaseOperatorLink

from airflow_mpi_provider._airflow.compat import VERSION
from airflow_mpi_provider._airflow.compat.names import conf


class JobPageLink(BaseOperatorLink):
    name = "Training job"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        from airflow_mpi_provider._airflow.compat.task_state import task_key

        base = conf.get("api", "base_url", fallback="") or ""
        return f"{base.rstrip('/')}/{task_key(ti_key).page_path}"


JOB_PAGE = (JobPageLink(),) if VERSION >= (3, 1) else ()
"""Airflow 3.0 has no such page."""
