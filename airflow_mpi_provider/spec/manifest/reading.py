"""A manifest's job, checked and brought to the form of a current version."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from pydantic import ValidationError

from airflow_mpi_provider.spec.checks import Problem
from airflow_mpi_provider.spec.command_line import launch_part
from airflow_mpi_provider.spec.kinds import KINDS, KUBEFLOW_GROUP
from airflow_mpi_provider.spec.manifest.fields import SPEC_FIELDS, Envelope, RunPolicy
from airflow_mpi_provider.spec.manifest.objects import KIND_NAMES, Object, title
from airflow_mpi_provider.spec.manifest.origin import Origin
from airflow_mpi_provider.spec.manifest.references import fixed_host_names
from airflow_mpi_provider.spec.parse import invalid, located
from airflow_mpi_provider.spec.values import Value

# Versions that no controller serves any more, and whose jobs mean the same in a later one.
_SUCCESSORS = {"v1alpha2": "v1", "v1beta1": "v1"}


def read_origin(job: Object, beside: list[Object]) -> Origin:
    """:raises InvalidJobError: with all that is wrong with the manifest itself."""
    versions = SPEC_FIELDS[job["kind"]]
    group, _, version = job["apiVersion"].partition("/")
    if group != KUBEFLOW_GROUP or version not in versions:
        known = ", ".join(f"{KUBEFLOW_GROUP}/{each}" for each in versions)
        raise invalid(
            [Problem("manifest.apiVersion", f"{job['apiVersion']:.60} cannot be read; use {known}")]
        )
    job, found = _checked(Envelope, deepcopy(job), "manifest")
    if not isinstance(job.get("spec"), dict):
        raise invalid(found)
    if job["spec"].get("jobMode") == "MXTune":
        raise invalid([Problem("manifest.spec.jobMode", "only MXTrain can be run, not auto-tuning (MXTune)")])
    found += _respell(job["kind"], job["spec"])
    job["spec"], mistakes = _checked(versions[version], job["spec"], "manifest.spec")
    found += mistakes
    found += _launching_workers(job["spec"])
    if found:
        raise invalid(found)
    distribution = job["spec"].pop("mpiDistribution", None)
    job["apiVersion"] = f"{KUBEFLOW_GROUP}/{_SUCCESSORS.get(version, version)}"
    implementation = distribution.replace("IntelMPI", "Intel") if distribution else None
    origin = Origin(job=job, beside=tuple(beside), distribution=implementation)
    if found := [*_unrunnable(origin), *fixed_host_names(origin)]:
        raise invalid(found)
    return origin


def _checked(model: type[Value], data: Object, path: str) -> tuple[Object, list[Problem]]:
    """The data with each value in its field's type, such as a number where a template left text."""
    try:
        return model.model_validate(data).model_dump(exclude_unset=True), []
    except ValidationError as error:
        return data, [each._replace(path=f"{path}.{each.path}") for each in located(error, data)]


def _respell(kind: str, spec: Object) -> Iterator[Problem]:
    """Rewrite, in place, the other spellings that the kind's controllers have accepted."""
    if kind == "ChainerJob":
        sets = spec.get("workerSets")
        for role in (spec.get("master"), *(sets.values() if isinstance(sets, dict) else ())):
            match role:
                case {"template": {"spec": {"containers": [dict() as only]}}}:
                    only.setdefault("name", KINDS["chainer"].container)
        return
    key = "mpiReplicaSpecs" if kind == "MPIJob" else "mxReplicaSpecs"
    if isinstance(roles := spec.get(key), dict):
        spec[key] = {str(name).title(): role for name, role in roles.items()}
        if len(spec[key]) < len(roles):
            yield Problem(f"manifest.spec.{key}", "names one role twice, in different letter cases")
    flat = {name: spec.pop(name) for name in RunPolicy.model_fields if name in spec}
    if flat and isinstance(policy := spec.get("runPolicy", {}), dict):
        spec["runPolicy"] = flat | policy


def _launching_workers(spec: Object) -> Iterator[Problem]:
    """Looks at unchecked data, since this mistake and a string for a command come from the same example."""
    match spec:
        case {"mpiReplicaSpecs": {"Worker": {"template": {"spec": {"containers": [dict() as main, *_]}}}}}:
            parts: list[Any] = [main.get("command", []), main.get("args", [])]
            line = [str(word) for part in parts for word in (part if isinstance(part, list) else [part])]
            if (started := launch_part(line) or launch_part(" ".join(line))) and "sshd" not in str(line):
                yield Problem(
                    "manifest.spec.mpiReplicaSpecs.Worker.template.spec.containers[0].command",
                    f"workers must not run {started[0]}: the launcher starts the ranks in them. Remove the "
                    "worker's command and args, and keep that line on the launcher",
                )


def _unrunnable(origin: Origin) -> Iterator[Problem]:
    kind = KINDS[KIND_NAMES[origin.job["kind"]]]
    for replicas in origin.replica_sets():
        names = [container["name"] for container in replicas.template["spec"]["containers"]]
        if kind.name != "mpi" and kind.container not in names:
            yield Problem(f"{replicas.path}.template.spec.containers", f"one must be named {kind.container}")
        if kind.name == "mpi" and origin.version == "v2beta1" and replicas.restart in ("Always", "ExitCode"):
            yield Problem(f"{replicas.path}.restartPolicy", "must be Never or OnFailure")
    seen = set()
    namespace = origin.job["metadata"].get("namespace")
    for item in origin.beside:
        if title(item) in seen:
            yield Problem(title(item), "is given twice")
        seen.add(title(item))
        namespace = namespace or item["metadata"].get("namespace")
        if item["metadata"].get("namespace", namespace) != namespace:
            yield Problem(f"{title(item)}.metadata.namespace", f"must be the job's namespace, {namespace}")
