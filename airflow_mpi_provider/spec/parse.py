"""From rendered parameters to a spec, or to one error that lists everything wrong with them."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.spec.checks import Problem, problems
from airflow_mpi_provider.spec.jobs import SPECS, JobSpec
from airflow_mpi_provider.spec.merge import merge
from airflow_mpi_provider.spec.plain import plain
from airflow_mpi_provider.spec.values import spelled

_MOST_PROBLEMS = 50

S = TypeVar("S", bound=JobSpec)


def parse_job(kind: str | None, params: Mapping[str, Any], base_dir: Path) -> JobSpec:
    """Validate a job. ``kind`` is None where the parameters name it, or hold a ``manifest``.

    :param base_dir: what local paths are relative to.
    :raises InvalidJobError: with every problem, its path and its remedy.
    """
    try:
        return _parsed(kind, plain(params), base_dir)
    except RecursionError:
        raise InvalidJobError("The job is not valid: its parameters are nested too deeply.") from None


def _parsed(kind: str | None, own: dict[str, Any], base_dir: Path) -> JobSpec:
    defaults = spelled(own.pop("job_defaults", None)) or {}
    if not isinstance(defaults, dict):
        raise invalid([Problem("job_defaults", "must be a mapping of parameters")])
    if "manifest" in own:
        from airflow_mpi_provider.spec.manifest.parse import parse_manifest  # It builds on this module.

        return parse_manifest(own, base_dir, defaults)
    kind = str(kind or own.get("kind", "")).strip().lower()
    if kind not in SPECS:
        other = f", not {kind!r:.60}" if kind else ""
        raise invalid([Problem("kind", f"must be one of {', '.join(SPECS)}{other}")])
    model = SPECS[kind]
    return validated(model, given(merge(fitting(defaults, model), own)) | {"kind": kind}, base_dir)


def fitting(defaults: dict[str, Any], model: type[JobSpec]) -> dict[str, Any]:
    """Without the parameters of other kinds: one set of defaults may serve tasks of several."""
    foreign = {name for other in SPECS.values() for name in other.model_fields} - set(model.model_fields)
    return {name: value for name, value in defaults.items() if name not in foreign}


def given(params: dict[str, Any]) -> dict[str, Any]:
    """None means "not set", except as the policy of that name."""
    kept = {name: value for name, value in params.items() if value is not None or name == "clean_pod_policy"}
    if isinstance(files := spelled(kept.get("files")), dict):
        kept["files"] = {path: file for path, file in files.items() if file is not None}
    return kept


def validated(
    model: type[S],
    params: dict[str, Any],
    base_dir: Path,
    check: Callable[[S], Iterable[Problem]] = problems,
) -> S:
    context = {"base_dir": base_dir}
    found: list[Problem] = []
    broken: set[str | int] = set()
    try:
        spec = model.model_validate(params, context=context)
    except ValidationError as error:
        found = located(error, params)
        broken = {each["loc"][0] for each in error.errors()}
        # The sound parameters may have problems among themselves, which should not wait for the next try.
        spec = model.model_validate({k: v for k, v in params.items() if k not in broken}, context=context)
    found += [problem for problem in check(spec) if broken.isdisjoint(problem.depends_on)]
    if found:
        raise invalid(found)
    return spec


def located(error: ValidationError, data: Any) -> list[Problem]:
    return [Problem(_path(each["loc"], data), each["msg"]) for each in error.errors()]


def _path(location: tuple[str | int, ...], params: Any) -> str:
    """The path as the user wrote it, without the steps that a short form leaves out."""
    path = ""
    for step in location:
        params = spelled(params)
        if isinstance(params, list) and isinstance(step, int):
            path, params = f"{path}[{step}]", params[step]
        elif isinstance(params, dict) and step in params:
            path, params = f"{path}.{step}", params[step]
        elif isinstance(params, dict | list) and step not in ("[key]", "requests", "limits"):
            path, params = f"{path}.{step}", None
    return path.removeprefix(".")


def invalid(found: Iterable[Problem]) -> InvalidJobError:
    lines = list(dict.fromkeys(f"  {problem.path:.200}: {problem.text}" for problem in found))
    heading = "The job is not valid, so nothing was created:"
    return InvalidJobError("\n".join((heading, *lines[:_MOST_PROBLEMS])))
