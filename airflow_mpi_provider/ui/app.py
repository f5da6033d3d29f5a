"""The routes, and who may see what."""

import re
import time
from pathlib import Path
from typing import Annotated
from uuid import UUID

from fastapi import FastAPI, HTTPException, Query
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles

from airflow_mpi_provider._airflow.compat import database
from airflow_mpi_provider._airflow.compat.web import GetUserDep, SessionDep, may_read
from airflow_mpi_provider.job.stored.tracking import Region, TaskKey
from airflow_mpi_provider.ui import pages
from airflow_mpi_provider.ui.pages import Entry

PAGE_SIZE = 50
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self'; form-action 'self'; frame-ancestors 'self'; base-uri 'none'",
    "Cache-Control": "no-store",
}
_Text = Annotated[str, Query(max_length=250, pattern=r"^[^\x00]*$")]

# Airflow mounts a plugin's application without any check, so each route asks for the user.
app = FastAPI(openapi_url=None)
app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))


@app.get("/job")
def job(
    user: GetUserDep,
    session: SessionDep,
    dag_id: _Text,
    run_id: _Text,
    task_id: _Text,
    # For a task that is not mapped, Airflow's UI leaves the placeholder in.
    map_index: Annotated[str, Query(pattern=r"^(-1|[0-9]{1,9}|\{MAP_INDEX\})$")] = "-1",
    region_id: UUID | None = None,
    region_index: Annotated[int | None, Query(ge=-1, le=10**9)] = None,
) -> HTMLResponse:
    if not may_read(user, dag_id):
        raise HTTPException(403, "You may not read this DAG's XComs.")
    index = -1 if map_index == "{MAP_INDEX}" else int(map_index)
    # Airflow 3.1 puts the run's id into the address unencoded, so the + of its time zone arrives as a space.
    run_id = re.sub(r"(?<=\d) (?=\d\d:\d\d)", "+", run_id)
    region = None
    if region_id is not None and region_index is not None:
        region = Region(id=str(region_id), index=region_index)
    named = TaskKey(dag_id=dag_id, run_id=run_id, task_id=task_id, map_index=index)
    task = database.instance(session, named, region)
    if task is None:
        return HTMLResponse(pages.job(None, pages.Details(), time.time()), headers=_HEADERS)
    row = database.entry(session, task)
    details = pages.Details(
        manifest=database.manifest(session, task),
        tries=database.earlier_tries(session, task),
        operator=database.operator_name(session, task),
    )
    return HTMLResponse(pages.job(Entry(*row) if row else None, details, time.time()), headers=_HEADERS)


@app.get("/compare")
def compare(
    user: GetUserDep,
    session: SessionDep,
    job: Annotated[list[str], Query(max_length=PAGE_SIZE)] = [],  # noqa: B006
) -> HTMLResponse:
    try:
        tasks = [TaskKey.model_validate_json(each) for each in job[: pages.MAX_COMPARED]]
    except ValueError:
        raise HTTPException(422, "Choose the jobs in the list.") from None
    if not all(may_read(user, task.dag_id) for task in tasks):
        raise HTTPException(403, "You may not read this DAG's XComs.")
    chosen = []
    for task in tasks:
        if row := database.entry(session, task):
            entry = Entry(*row)
            chosen.append((entry, database.parameters(session, entry.task)))
    return HTMLResponse(pages.compare(chosen, len(job), time.time()), headers=_HEADERS)


@app.get("/jobs")
def jobs(
    user: GetUserDep,
    session: SessionDep,
    search: _Text = "",
    active: bool = False,
    page: Annotated[int, Query(ge=1, le=10**6)] = 1,
) -> HTMLResponse:
    readable = [dag_id for dag_id in database.dags_with_jobs(session) if may_read(user, dag_id)]
    offset = (page - 1) * PAGE_SIZE
    found = database.entries(session, readable, search, active, offset=offset, limit=PAGE_SIZE + 1)
    entries = [Entry(*row) for row in found[:PAGE_SIZE]]
    listing = pages.Listing(entries, search, active, page, more=len(found) > PAGE_SIZE)
    return HTMLResponse(pages.jobs(listing, time.time()), headers=_HEADERS)
