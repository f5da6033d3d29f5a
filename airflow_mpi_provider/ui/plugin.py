"""Registers the pages. Every Airflow process imports this module, and only the API server needs more."""

from typing import Any, ClassVar

from airflow_mpi_provider._airflow.compat.plugin_api import AirflowPlugin
from airflow_mpi_provider.exceptions import TrainingJobError


class _Pages:
    """An ASGI application that imports the real one at its first request."""

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from fastapi.responses import PlainTextResponse

        try:
            from airflow_mpi_provider.ui.app import app
        except TrainingJobError as error:
            await PlainTextResponse(str(error), 501)(scope, receive, send)
        else:
            await app(scope, receive, send)


class MPIPlugin(AirflowPlugin):
    name = "mpi"
    fastapi_apps: ClassVar = [{"name": "MPI jobs", "app": _Pages(), "url_prefix": "/mpi"}]  # type: ignore[misc]
    # Relative addresses resolve against Airflow's base URL, whatever path that has.
    external_views: ClassVar = [  # type: ignore[misc]
        {
            "name": "MPI Job",
            "destination": "task_instance",
            "url_route": "mpi-job",
            "href": "mpi/job?dag_id={DAG_ID}&run_id={RUN_ID}&task_id={TASK_ID}&map_index={MAP_INDEX}",
        },
        {
            "name": "MPI Jobs",
            "destination": "nav",
            "url_route": "mpi-jobs",
            "href": "mpi/jobs",
            "nav_top_level": True,
            "icon": "mpi/static/icon.svg",
        },
    ]
