"""From rendered parameters to a spec, or to one error that lists everything wrong with them."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.job.spec import checks
from airflow_mpi_provider.job.spec.client_models import env_mapping, plain
from airflow_mpi_provider.job.spec.code import CodeReader
from airflow_mpi_provider.job.spec.job import JobSpec, Scheduling, TaskOptions
from airflow_mpi_provider.job.spec.parsed_manifest import ParsedManifest
from airflow_mpi_provider.job.spec.problems import Problem, invalid, located
from airflow_mpi_provider.job.spec.values import parse_literal
from airflow_mpi_provider.kubernetes.manifests.manifest_objects import read_manifest

Params = dict[str, Any]
_MERGED_BY_KEY = ("pod", "env_vars", "mounts", "files", "labels", "annotations", "time_limits", "scheduling")


def parse_task(
    kind: str | None,
    params: Mapping[str, Any],
    base_dir: Path,
    settings: Mapping[str, Any] | None = None,
    code_reader: CodeReader | None = None,
) -> tuple[JobSpec, TaskOptions]:
    """Validate all parameters of a task or job file. Its ``job_defaults`` override ``settings``.

    :raises InvalidJobError: with every problem.
    """
    job_params, option_params = _split_task_options(params, settings or {})
    found = []
    try:
        options = TaskOptions.model_validate(option_params)
    except ValidationError as error:
        options = TaskOptions()
        found = [Problem(str(each["loc"][0]), each["msg"]) for each in error.errors()]
    try:
        spec = parse_job(kind, job_params, base_dir, code_reader)
    except InvalidJobError as error:
        option_lines = [f"  {problem.path}: {problem.text}" for problem in found]
        raise InvalidJobError("\n".join([str(error), *option_lines])) from None
    if spec.is_local and not options.wait:
        found.append(
            Problem("wait", "a local job ends with the process that runs it, so it must be waited for")
        )
    if spec.checkpoints and spec.checkpoints.previous and not options.wait:
        text = "needs wait=True, since a task that does not wait cannot tell the next run of a success"
        found.append(Problem("checkpoints.previous", text))
    if found:
        raise invalid(found)
    return spec, options


def _split_task_options(params: Mapping[str, Any], settings: Mapping[str, Any]) -> tuple[Params, Params]:
    """The parameters of the job, and those of `TaskOptions`. ``job_defaults`` may hold some of each."""
    job_params = dict(params)
    option_params = {}
    defaults = parse_literal(job_params.get("job_defaults")) or {}
    if isinstance(defaults, dict):
        defaults = {**settings, **defaults}
        for name in TaskOptions.model_fields:
            if name in defaults:
                option_params[name] = defaults.pop(name)
        job_params["job_defaults"] = defaults
    for name in TaskOptions.model_fields:
        value = job_params.pop(name, None)
        if value is not None:
            option_params[name] = value
    return job_params, option_params


def parse_job(
    kind: str | None, params: Mapping[str, Any], base_dir: Path, code_reader: CodeReader | None = None
) -> JobSpec:
    """Validate a job. ``kind`` is None where the parameters name it, or hold a ``manifest``.

    :param base_dir: what local paths are relative to.
    :raises InvalidJobError: with every problem, its path and its remedy.
    """
    try:
        return _parsed(kind, plain(params), base_dir, code_reader or CodeReader())
    except RecursionError:
        raise InvalidJobError("The job is not valid: its parameters are nested too deeply.") from None


def _parsed(kind: str | None, own: dict[str, Any], base_dir: Path, code_reader: CodeReader) -> JobSpec:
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
    defaults = _without_other_kinds(defaults, model)
    if manifest:
        replica_sets = {each.name for each in manifest.replica_sets}
        own = model.over_manifest(_given(own), manifest.parameters, replica_sets)
        defaults = merge(_under_manifest(defaults, manifest, model), manifest.parameters, model.roles)
    params = _given(merge(defaults, own, model.roles)) | {"kind": kind, "manifest": manifest}
    spec = _validated(model, params, base_dir, code_reader)
    if own.get("scheduling") is None:
        return spec
    return spec.with_own_scheduling(Scheduling.model_validate(own["scheduling"]))


def _without_other_kinds(defaults: Params, model: type[JobSpec]) -> Params:
    """Drop the parameters that only other kinds have, since one set of defaults may serve several kinds."""
    of_any_kind: set[str] = set()
    for framework in FRAMEWORKS.values():
        of_any_kind.update(framework.spec.model_fields)
    of_other_kinds = of_any_kind - set(model.model_fields)
    return {name: value for name, value in defaults.items() if name not in of_other_kinds}


def _under_manifest(defaults: Params, manifest: ParsedManifest, model: type[JobSpec]) -> Params:
    """The defaults that do not contradict the manifest's containers."""
    # Every manifest decides these parameters, even one that leaves them out.
    decided = {"command", "args", "mpirun_args", "image", *model.counts}
    manifest_variables: set[str] = set()
    for replica_set in manifest.replica_sets:
        main = replica_set.main
        if main.get("resources"):
            decided.add("resources_per_worker")
        if main.get("workingDir"):
            decided.add("working_dir")
        manifest_variables.update(variable["name"] for variable in main.get("env", ()))
    kept = {name: value for name, value in defaults.items() if name not in decided}
    variables = env_mapping(parse_literal(kept.get("env_vars")))
    if isinstance(variables, dict):
        kept["env_vars"] = {
            name: value for name, value in variables.items() if name not in manifest_variables
        }
    return kept


def _given(params: Params) -> Params:
    """Drop the parameters and files that are None. ``clean_pod_policy`` stays, since None is a policy."""
    kept = {name: value for name, value in params.items() if value is not None or name == "clean_pod_policy"}
    files = parse_literal(kept.get("files"))
    if isinstance(files, dict):
        kept["files"] = {path: file for path, file in files.items() if file is not None}
    return kept


def _validated(model: type[JobSpec], params: Params, base_dir: Path, code_reader: CodeReader) -> JobSpec:
    is_local = str(params.get("backend")).strip().lower() == "local"
    context = {"base_dir": base_dir, "code_reader": code_reader, "is_local": is_local}
    found: list[Problem] = []
    broken: set[str | int] = set()
    try:
        spec = model.model_validate(params, context=context)
    except ValidationError as error:
        found = located(error, params)
        broken = {each["loc"][0] for each in error.errors()}
        # The valid parameters may conflict with each other. The same error should report that too.
        valid = {name: value for name, value in params.items() if name not in broken}
        spec = model.model_validate(valid, context=context)
    found += [problem for problem in checks.problems(spec) if broken.isdisjoint(problem.depends_on)]
    if found:
        raise invalid(found)
    return spec


def merge(under: Mapping[str, Any], over: Mapping[str, Any], roles: Collection[str] = ()) -> dict[str, Any]:
    """Override ``under`` with ``over``. Roles and the parameters in `_MERGED_BY_KEY` are merged key by key.

    A key that ``over`` sets to None stays None, because it must also remove what later levels bring.
    """
    merged = {**under, **over}
    for key in over:
        if key not in _MERGED_BY_KEY and key not in roles:
            continue
        lower = env_mapping(parse_literal(under.get(key)))
        upper = env_mapping(parse_literal(over[key]))
        if isinstance(lower, dict) and isinstance(upper, dict):
            merged[key] = merge(lower, upper) if key in roles else lower | upper
    return merged
