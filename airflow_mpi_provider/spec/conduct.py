"""The parameters that say how a job is attended, and not what it is."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.spec.checks import Problem
from airflow_mpi_provider.spec.jobs import JobSpec
from airflow_mpi_provider.spec.parse import invalid, parse_job
from airflow_mpi_provider.spec.values import Filled, Value, spelled


class Conduct(Value):
    kubernetes_conn_id: Filled | None = None
    deferrable: bool = False
    wait: bool = True
    get_logs: bool = True
    delete_on_kill: bool = True


def parse_task(
    kind: str | None, params: Mapping[str, Any], base_dir: Path, settings: Mapping[str, Any] | None = None
) -> tuple[JobSpec, Conduct]:
    """Validate all parameters of a task or job file. ``settings`` lie underneath its ``job_defaults``.

    :raises InvalidJobError: with every problem.
    """
    job = dict(params)
    defaults = spelled(job.get("job_defaults")) or {}
    given = {}
    if isinstance(defaults, dict):
        job["job_defaults"] = defaults = {**(settings or {}), **defaults}
        given = {name: defaults.pop(name) for name in Conduct.model_fields if name in defaults}
    given |= {name: value for name in Conduct.model_fields if (value := job.pop(name, None)) is not None}
    try:
        conduct, found = Conduct.model_validate(given), []
    except ValidationError as error:
        conduct, found = Conduct(), [Problem(str(each["loc"][0]), each["msg"]) for each in error.errors()]
    try:
        spec = parse_job(kind, job, base_dir)
    except InvalidJobError as error:
        raise InvalidJobError("\n".join((str(error), *(f"  {p.path}: {p.text}" for p in found)))) from None
    if spec.backend == "local" and not conduct.wait:
        found.append(
            Problem("wait", "a local job ends with the process that runs it, so it must be waited for")
        )
    if found:
        raise invalid(found)
    return spec, conduct
