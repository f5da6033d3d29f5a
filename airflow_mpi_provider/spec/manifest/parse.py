"""The ``manifest`` parameter and those beside it as a spec: ``job_defaults``, then manifest, then task."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from airflow_mpi_provider.spec.checks import NO_MXNET_RETRIES, SIZES, Problem, common_problems, lost_arguments
from airflow_mpi_provider.spec.command_line import literal_ranks, places_ranks_itself
from airflow_mpi_provider.spec.manifest.objects import job_and_others
from airflow_mpi_provider.spec.manifest.origin import Origin, line_of
from airflow_mpi_provider.spec.manifest.reading import read_origin
from airflow_mpi_provider.spec.manifest.specs import MANIFEST_SPECS, ManifestSpec
from airflow_mpi_provider.spec.merge import ROLES, merge
from airflow_mpi_provider.spec.parse import fitting, given, invalid, validated
from airflow_mpi_provider.spec.plain import env_mapping
from airflow_mpi_provider.spec.values import spelled

Params = dict[str, Any]

_PROGRAM = ("command", "args", "mpirun_args")
_ALWAYS_STATED = (*_PROGRAM, "image", "workers", "servers", "slots_per_worker", "worker_sets")
"""Every manifest settles these, if only by leaving them out, so no default reaches them."""


def parse_manifest(params: Params, base_dir: Path, defaults: Params) -> ManifestSpec:
    origin = read_origin(*job_and_others(params["manifest"], base_dir))
    model = MANIFEST_SPECS[origin.kind.name]
    stated, own = _stated(origin), given(params)
    if found := list(_without_template(origin, own)):
        raise invalid(found)
    if origin.kind.name == "chainer":
        own["worker_sets"] = _worker_sets(stated["worker_sets"], own.pop("workers", None), own)
    merged = given(merge(merge(_yielding(fitting(defaults, model), origin), stated), own))
    return validated(model, merged | {"kind": origin.kind.name, "manifest": origin}, base_dir, _problems)


def _stated(origin: Origin) -> Params:
    """What the manifest says of the whole job, as parameters."""
    policy, sets = origin.run_policy, {each.name: each for each in origin.replica_sets()}
    limits = {"run": policy.get("activeDeadlineSeconds"), "keep": policy.get("ttlSecondsAfterFinished")}
    namespaces = [item["metadata"].get("namespace") for item in (origin.job, *origin.beside)]
    stated = {
        "name": origin.name or None,
        "namespace": next(filter(None, namespaces), None),
        "clean_pod_policy": policy.get("cleanPodPolicy"),
        "backoff_limit": origin.retries,
        "time_limits": _set(limits),
    }
    if origin.kind.name == "mpi":
        stated["workers"] = sets["worker"].fields.get("replicas", 0) if "worker" in sets else 0
        stated["slots_per_worker"] = origin.spec.get("slotsPerWorker", 1)
        stated["mpi_implementation"] = origin.implementation
    elif origin.kind.name == "mxnet":
        stated["workers"] = sets["worker"].fields.get("replicas", 1)
        stated["servers"] = sets["server"].fields.get("replicas", 1) if "server" in sets else 0
    else:
        stated["master"] = origin.spec["master"].get("mpiConfig")
        stated["worker_sets"] = {
            name: {"replicas": fields.get("replicas", 1)} | fields.get("mpiConfig", {})
            for name, fields in origin.spec.get("workerSets", {}).items()
        }
    return _set(stated)


def _set(params: Params) -> Params:
    return {name: value for name, value in params.items() if value is not None}


def _yielding(defaults: Params, origin: Origin) -> Params:
    """The defaults that do not contradict the manifest's containers."""
    mains = [each.main for each in origin.replica_sets()]
    settled = set(_ALWAYS_STATED)
    for name, key in (("resources_per_worker", "resources"), ("working_dir", "workingDir")):
        if any(main.get(key) for main in mains):
            settled.add(name)
    written = {variable["name"] for main in mains for variable in main.get("env", ())}
    kept = {name: value for name, value in defaults.items() if name not in settled}
    if isinstance(variables := env_mapping(spelled(kept.get("env_vars"))), dict):
        kept["env_vars"] = {name: value for name, value in variables.items() if name not in written}
    return kept


def _without_template(origin: Origin, own: Params) -> Iterator[Problem]:
    """Parameters for pods that the manifest does not describe."""
    roles = {each.name for each in origin.replica_sets()}
    if origin.kind.name == "chainer":
        named = spelled(own.get("worker_sets"))
        for name in named if isinstance(named, dict) else ():
            if f"worker-{name}" not in roles:
                yield Problem(f"worker_sets.{name}", "the manifest has no worker set of this name")
        if "workers" in own and len(roles) != 2:
            yield Problem("workers", "needs exactly one worker set; give worker_sets={name: {replicas: …}}")
        return
    fields = MANIFEST_SPECS[origin.kind.name].model_fields
    for name in ("worker", "workers", "server", "servers", "scheduler"):
        if name in own and name in fields and (role := name.removesuffix("s")) not in roles:
            yield Problem(name, f"the manifest has no {role.title()} to take a pod template from")


def _worker_sets(stated: Params, workers: Any, own: Params) -> Any:
    """Sets merge by name here, since replacing them whole would lose their templates."""
    named = spelled(own.get("worker_sets", {}))
    if not isinstance(named, dict):
        return named
    merged = {}
    for name, fields in stated.items():
        role = spelled(named.get(name, {}))
        if role is not None:
            merged[name] = fields | _set({"replicas": workers}) | role if isinstance(role, dict) else role
    return merged


def _problems(spec: ManifestSpec) -> Iterator[Problem]:
    yield from common_problems(spec)
    yield from lost_arguments(spec.words(group)[0] or () for group in spec.groups())
    role = "worker" if spec.kind == "mxnet" else spec.manifest.kind.lead
    for name in _PROGRAM:
        if getattr(spec, name, None):
            remedy = f'to replace a role\'s, give {role}={{"command": …}} or {role}={{"args": …}}'
            yield Problem(name, f"a manifest's commands stay; {remedy}")
    if spec.backend == "local":
        yield Problem("backend", "a manifest describes containers, so it needs a cluster; use auto")
    levels = {name: getattr(spec, name, None) for name in ("pod", *ROLES)}
    levels |= {f"worker_sets.{name}": role for name, role in getattr(spec, "worker_sets", {}).items()}
    for path, level in levels.items():
        if level and level.template:
            yield Problem(f"{path}.template", "the manifest has the pod templates; put this there")
    yield from _mxnet(spec) if spec.kind == "mxnet" else _size(spec)


def _mxnet(spec: ManifestSpec) -> Iterator[Problem]:
    groups = spec.groups()
    if groups[0].role != "scheduler" and sum(group.replicas for group in groups) > 1:
        yield Problem("manifest.spec.mxReplicaSpecs.Scheduler", "is required for more than one pod", SIZES)
    if spec.backoff_limit not in (0, spec.manifest.retries):
        yield NO_MXNET_RETRIES


def _size(spec: ManifestSpec) -> Iterator[Problem]:
    origin, line, slots = spec.manifest, spec.lead_line, _slots(spec)
    lead = origin.replica_set(origin.kind.lead)
    if not slots:
        yield Problem("workers", "must be at least 1: give the manifest's Worker some replicas", SIZES)
    elif (ranks := literal_ranks(line)) and ranks != slots:
        sizes = {name: value for name, value in _stated(origin).items() if name in SIZES}
        resized = slots != _slots(type(spec).model_validate(sizes | {"kind": spec.kind, "manifest": origin}))
        stale = resized and line == line_of(lead.main) and not spec.elastic
        if stale or (ranks > slots and not places_ranks_itself(line)):
            yield Problem(
                "workers" if resized else f"{lead.path}.template",
                f"the {lead.name}'s command asks for {ranks} ranks, but the job has {slots} slot(s). Make "
                "them agree, or remove -np so that every slot gets a rank",
                SIZES,
            )


def _slots(spec: ManifestSpec) -> int:
    return sum(group.replicas * group.slots for group in spec.groups())
