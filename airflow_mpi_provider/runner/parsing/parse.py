"""From rendered parameters to a spec, or to one error that lists everything wrong with them."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.job.spec import checks
from airflow_mpi_provider.job.spec.client_models import env_mapping, plain
from airflow_mpi_provider.job.spec.job import JobSpec, Scheduling, TaskOptions
from airflow_mpi_provider.job.spec.parsed_manifest import ParsedManifest
from airflow_mpi_provider.job.spec.problems import Problem, invalid, located
from airflow_mpi_provider.job.spec.values import parse_literal
from airflow_mpi_provider.kubernetes.manifests.manifest_objects import read_manifest

Params = dict[str, Any]
_BY_KEY = ("pod", "env_vars", "mounts", "files", "labels", "annotations", "time_limits", "scheduling")


def parse_task(
    kind: str | None, params: Mapping[str, Any], base_dir: Path, settings: Mapping[str, Any] | None = None
) -> tuple[JobSpec, TaskOptions]:
    """Validate all parameters of a task or job file. ``settings`` lie underneath its ``job_defaults``.

    :raises InvalidJobError: with every problem.
    """
    job = dict(params)
    defaults = parse_literal(job.get("job_defaults")) or {}
    given = {}
    if isinstance(defaults, dict):
        job["job_defaults"] = defaults = {**(settings or {}), **defaults}
        given = {name: defaults.pop(name) for name in TaskOptions.model_fields if name in defaults}
    given |= {name: value for name in TaskOptions.model_fields if (value := job.pop(name, None)) is not None}
    try:
        options, found = TaskOptions.model_validate(given), []
    except ValidationError as error:
        options, found = TaskOptions(), [Problem(str(each["loc"][0]), each["msg"]) for each in error.errors()]
    try:
        spec = parse_job(kind, job, base_dir)
    except InvalidJobError as error:
        raise InvalidJobError("\n".join((str(error), *(f"  {p.path}: {p.text}" for p in found)))) from None
    if spec.is_local and not options.wait:
        found.append(
            Problem("wait", "a local job ends with the process that runs it, so it must be waited for")
        )
    if found:
        raise invalid(found)
    return spec, options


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
    defaults = parse_literal(own.pop("job_defaults", None)) or {}
    if not isinstance(defaults, dict):
        raise invalid([Problem("job_defaults", "must be a mapping of parameters")])
    manifest = None
    if "manifest" in own:
        kind, manifest = read_manifest(own["manifest"], base_dir)
    kind = str(kind or own.get("kind", "")).strip().lower()
    if kind not in FRAMEWORKS:
        other = f", not {kind!r:.60}" if kind else ""
        raise invalid([Problem("kind", f"must be one of {', '.join(FRAMEWORKS)}{other}")])
    model = FRAMEWORKS[kind].spec
    # One set of defaults may serve tasks of several kinds.
    foreign = {name for other in FRAMEWORKS.values() for name in other.spec.model_fields} - set(
        model.model_fields
    )
    defaults = {name: value for name, value in defaults.items() if name not in foreign}
    if manifest:
        own = model.over_manifest(
            _given(own), manifest.parameters, {each.name for each in manifest.replica_sets}
        )
        defaults = merge(_under_manifest(defaults, manifest, model), manifest.parameters, model.roles)
    params = _given(merge(defaults, own, model.roles)) | {"kind": kind, "manifest": manifest}
    spec = _validated(model, params, base_dir)
    if own.get("scheduling") is None:
        return spec
    return spec.with_own_scheduling(Scheduling.model_validate(own["scheduling"]))


def _under_manifest(defaults: Params, manifest: ParsedManifest, model: type[JobSpec]) -> Params:
    """The defaults that do not contradict the manifest's containers."""
    mains = [each.main for each in manifest.replica_sets]
    # Every manifest settles these, if only by leaving them out.
    settled = {"command", "args", "mpirun_args", "image", *model.counts}
    for name, key in (("resources_per_worker", "resources"), ("working_dir", "workingDir")):
        if any(main.get(key) for main in mains):
            settled.add(name)
    written = {variable["name"] for main in mains for variable in main.get("env", ())}
    kept = {name: value for name, value in defaults.items() if name not in settled}
    if isinstance(variables := env_mapping(parse_literal(kept.get("env_vars"))), dict):
        kept["env_vars"] = {name: value for name, value in variables.items() if name not in written}
    return kept


def _given(params: Params) -> Params:
    """None means "not set", except as the policy of that name."""
    kept = {name: value for name, value in params.items() if value is not None or name == "clean_pod_policy"}
    if isinstance(files := parse_literal(kept.get("files")), dict):
        kept["files"] = {path: file for path, file in files.items() if file is not None}
    return kept


def _validated(model: type[JobSpec], params: Params, base_dir: Path) -> JobSpec:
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
    found += [problem for problem in checks.problems(spec) if broken.isdisjoint(problem.depends_on)]
    if found:
        raise invalid(found)
    return spec


def merge(under: Mapping[str, Any], over: Mapping[str, Any], roles: Collection[str] = ()) -> dict[str, Any]:
    """A key that ``over`` sets to None stays None, since it has also to remove what later levels bring."""
    merged = dict(under)
    for key, value in over.items():
        lower, upper = (
            env_mapping(parse_literal(each)) if key in _BY_KEY or key in roles else None
            for each in (under.get(key), value)
        )
        if isinstance(lower, dict) and isinstance(upper, dict):
            merged[key] = merge(lower, upper) if key in roles else lower | upper
        else:
            merged[key] = value
    return merged
