"""The routes, and who may see what."""

import re
import time
from dataclasses import replace
from functools import partial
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
from airflow_mpi_provider.ui.entries import Entry
from airflow_mpi_provider.ui.tables import JobRow, Order

PAGE_SIZE = 50
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self'; form-action 'self'; frame-ancestors 'self'; base-uri 'none'",
    "Cache-Control": "no-store",
}
_Text = Annotated[str, Query(max_length=250, pattern=r"^[^\x00]*$")]
_Column = Annotated[str, Query(max_length=1000)]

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
    instance = database.instance(session, named, region)
    if instance is None:
        return HTMLResponse(pages.job(None, pages.Details(), time.time()), headers=_HEADERS)
    task = instance.task
    submitted = database.submitted(session, task)
    details = pages.Details(
        manifest=submitted.yaml,
        tries=[Entry.of_earlier(task, each) for each in database.earlier_tries(session, task)],
        operator=instance.operator,
        has_task_failed=instance.state in ("failed", "up_for_retry"),
    )
    row_of_error, error = database.error(session, task) or (None, None)
    row = database.entry(session, task) or row_of_error
    entry = replace(_entry(row), error=error, arguments=submitted.arguments) if row else None
    return HTMLResponse(pages.job(entry, details, time.time()), headers=_HEADERS)


@app.get("/compare")
def compare(
    user: GetUserDep,
    session: SessionDep,
    job: Annotated[list[str], Query(max_length=PAGE_SIZE)] = [],  # noqa: B006
    sort: _Column = "",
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
            submitted = database.submitted(session, row.task)
            chosen.append((replace(_entry(row), arguments=submitted.arguments), submitted.parameters))
    comparison = pages.Comparison(chosen, len(job), Order(sort))
    return HTMLResponse(pages.compare(comparison, time.time()), headers=_HEADERS)


@app.get("/jobs")
def jobs(
    user: GetUserDep,
    session: SessionDep,
    search: _Text = "",
    active: bool = False,
    page: Annotated[int, Query(ge=1, le=10**6)] = 1,
    sort: _Column = "",
) -> HTMLResponse:
    now = time.time()
    readable = [dag_id for dag_id in database.dags_with_jobs(session) if may_read(user, dag_id)]
    find = partial(database.entries, session, readable, search, active)
    offset = (page - 1) * PAGE_SIZE
    order = Order(sort)
    is_sorted_in_part = False
    if order.column:
        found = find(offset=0, limit=pages.MAX_SORTED + 1)
        is_sorted_in_part = len(found) > pages.MAX_SORTED
        found = _sorted(found[: pages.MAX_SORTED], order, now)[offset:]
    else:
        found = find(offset=offset, limit=PAGE_SIZE + 1)
    entries = [_with_arguments(session, row) for row in found[:PAGE_SIZE]]
    listing = pages.Listing(entries, search, active, page, len(found) > PAGE_SIZE, order, is_sorted_in_part)
    return HTMLResponse(pages.jobs(listing, now), headers=_HEADERS)


def _entry(row: database.Row) -> Entry:
    return Entry(row.task, row.is_under_way, row.status, row.ended_at, row.number, row.is_next_try_due)


def _with_arguments(session: SessionDep, row: database.Row) -> Entry:
    """The arguments take a query for each row, so only the rows of functions get them."""
    if "Function" not in (row.operator or ""):
        return _entry(row)
    return replace(_entry(row), arguments=database.submitted(session, row.task).arguments)


def _sorted(found: list[database.Row], order: Order, now: float) -> list[database.Row]:
    entries = map(_entry, found)
    rows = [JobRow(entry, entry.at(now), position=index) for index, entry in enumerate(entries)]
    return [found[row.position] for row in order.sorted(rows)]
