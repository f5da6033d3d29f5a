"""From rendered parameters to a spec, or to one error that lists everything wrong with them."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.job.spec import checks, digest
from airflow_mpi_provider.job.spec.alternatives import DEFAULT_CONNECTION, Alternative, ParsedTask
from airflow_mpi_provider.job.spec.client_models import env_mapping, plain
from airflow_mpi_provider.job.spec.code import CodeReader
from airflow_mpi_provider.job.spec.job import JobSpec, Scheduling, TaskOptions
from airflow_mpi_provider.job.spec.parsed_manifest import ParsedManifest
from airflow_mpi_provider.job.spec.problems import Problem, below, invalid, located
from airflow_mpi_provider.job.spec.values import parse_literal
from airflow_mpi_provider.kubernetes.manifests.manifest_objects import read_manifest

Params = dict[str, Any]
_MERGED_BY_KEY = ("pod", "env_vars", "mounts", "files", "labels", "annotations", "time_limits", "scheduling")
_CONNECTION = "kubernetes_conn_id"
_OF_THE_WHOLE_TASK = {*TaskOptions.model_fields, "kind", "job_defaults"} - {_CONNECTION}


def parse_task(
    kind: str | None,
    params: Mapping[str, Any],
    base_dir: Path,
    settings: Mapping[str, Any] | None = None,
    code_reader: CodeReader | None = None,
) -> ParsedTask:
    """Validate all parameters of a task or job file. Its ``job_defaults`` override ``settings``.

    :raises InvalidJobError: with every problem.
    """
    code_reader = code_reader or CodeReader()
    job_params, option_params = _split_task_options(params, settings or {})
    found = []
    try:
        options = TaskOptions.model_validate(option_params)
    except ValidationError as error:
        options = TaskOptions()
        found = located(error, option_params)
    try:
        spec = parse_job(kind, job_params, base_dir, code_reader)
    except InvalidJobError as error:
        option_lines = [f"  {problem.path}: {problem.text}" for problem in found]
        raise InvalidJobError("\n".join([str(error), *option_lines])) from None
    if not options.wait:
        found += _reasons_to_wait(spec, options)
    own = Alternative(0, spec, options.kubernetes_conn_id)
    alternatives = [own]
    for index, given in enumerate(options.alternatives):
        try:
            alternatives.append(_alternative(index + 1, given, own, job_params, base_dir, code_reader))
        except InvalidJobError as error:
            found += below(f"alternatives[{index}]", error)
    if found:
        raise invalid(found)
    # A local job never waits for capacity, so no alternative after it is ever tried.
    last = next((each for each in alternatives if each.spec.is_local), alternatives[-1])
    return ParsedTask(tuple(alternatives[: last.number + 1]), options)


def _reasons_to_wait(spec: JobSpec, options: TaskOptions) -> Iterator[Problem]:
    if spec.is_local:
        yield Problem("wait", "a local job ends with the process that runs it, so it must be waited for")
    if spec.checkpoints and spec.checkpoints.previous:
        text = "needs wait=True, since a task that does not wait cannot tell the next run of a success"
        yield Problem("checkpoints.previous", text)
    if options.alternatives:
        yield Problem("alternatives", "needs wait=True, since only a task that waits can move its job")


def _alternative(
    number: int, given: Params, own: Alternative, job_params: Params, base_dir: Path, code_reader: CodeReader
) -> Alternative:
    """:param job_params: the task's own, from which ``own`` was made."""
    is_function = digest.is_function(own.spec)
    fixed = _OF_THE_WHOLE_TASK | ({"command", "args"} if is_function else set())
    found = [Problem(name, "is the same for all alternatives of a task") for name in given if name in fixed]
    changes = {name: value for name, value in given.items() if name not in fixed}
    connection = {_CONNECTION: changes.pop(_CONNECTION, own.kubernetes_conn_id)}
    try:
        conn_id = TaskOptions.model_validate(connection).kubernetes_conn_id
    except ValidationError as error:
        raise invalid([*found, *located(error, connection)]) from None
    spec = parse_job(own.spec.kind, merge(job_params, changes, own.spec.roles), base_dir, code_reader)
    if spec.kind != own.spec.kind:
        found.append(Problem("manifest", f"is of kind {spec.kind}, and the task's job of {own.spec.kind}"))
    if is_function and not digest.is_function(spec):
        found.append(Problem("files", "must be a mapping, since the task's function travels in it"))
    is_same_cluster = (conn_id or DEFAULT_CONNECTION) == (own.kubernetes_conn_id or DEFAULT_CONNECTION)
    is_elsewhere = not is_same_cluster or spec.namespace != own.spec.namespace
    if spec.checkpoints and is_elsewhere and "checkpoints" not in given:
        text = (
            "is required, since an alternative in another cluster or namespace may not reach the same volume"
        )
        found.append(Problem("checkpoints", text))
    if found:
        raise invalid(found)
    return Alternative(number, spec, conn_id)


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
    decided = {"command", "args", "mpirun_args", "image", "min_workers", *model.counts}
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
