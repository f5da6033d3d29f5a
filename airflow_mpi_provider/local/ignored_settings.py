"""The settings of a job that mean nothing without a cluster."""

from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.spec.pod_options import PodOptions, Role
from airflow_mpi_provider.job.spec.values import Value
from airflow_mpi_provider.local.volumes import is_honoured

_OF_THE_JOB = (
    "image",
    "namespace",
    "resources_per_worker",
    "labels",
    "annotations",
    "clean_pod_policy",
    "backoff_limit",
    "min_workers",
    "scheduling",
    "tensorboard",
    "network_policy",
    "ssh",
    "transport",
    "mpi_implementation",
)
_OF_A_ROLE = (*PodOptions.model_fields, "image", "resources", "labels", "annotations")


def ignored_settings(spec: JobSpec) -> list[str]:
    """Their paths, as the user wrote them."""
    paths = _changed(spec, _OF_THE_JOB) + [f"pod.{name}" for name in _changed(spec.pod, _OF_A_ROLE)]
    paths += [f"time_limits.{name}" for name in _changed(spec.time_limits, ("queued", "capacity", "keep"))]
    paths += [f"code.{name}" for name in _changed(spec.code, ("image",))]
    for name, value in spec:
        paths += _of_roles(name, value)
    mounts = (item for group in spec.groups() for item in group.mounts.items())
    paths += dict.fromkeys(f"mounts.{path}" for path, mount in mounts if not is_honoured(mount))
    variables = (item for group in spec.groups() for item in group.env_vars.items())
    return paths + list(dict.fromkeys(f"env_vars.{name}" for name, variable in variables if variable.source))


def _of_roles(path: str, value: object) -> list[str]:
    if isinstance(value, Role):
        own = [f"{path}.{name}" for name in _changed(value, _OF_A_ROLE)]
        return own + _of_roles(f"{path}.overrides", getattr(value, "overrides", None))
    if isinstance(value, dict):
        return [found for key, item in value.items() for found in _of_roles(f"{path}.{key}", item)]
    return []


def _changed(value: Value | None, names: tuple[str, ...]) -> list[str]:
    fields = type(value).model_fields if value else {}
    return [name for name in names if name in fields and getattr(value, name) != fields[name].default]
