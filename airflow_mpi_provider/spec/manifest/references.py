"""Places where a manifest refers to its own job by name. Each run has another name, so they would dangle."""

import re
from collections.abc import Iterator
from typing import Any

from airflow_mpi_provider.spec.checks import Problem
from airflow_mpi_provider.spec.manifest.objects import Object, title
from airflow_mpi_provider.spec.manifest.origin import Origin

MANIFEST = "airflow-mpi/manifest"
"""A label with the manifest's name, on the pods of all its runs, if a shared object selects by it."""

_NAME_LABELS = (
    *("training.kubeflow.org/job-name", "chainerjob.kubeflow.org/name"),
    *("mpi-job-name", "mpi_job_name", "mxnet-job-name", "job-name"),
)


def fixed_host_names(origin: Origin) -> Iterator[Problem]:
    if not origin.name:
        return
    host = re.compile(
        rf"(?<![\w/-]){re.escape(origin.name)}-(worker|server|scheduler|workerset-[\w-]+)-\d+\b"
    )
    places = [("manifest.spec", origin.spec)]
    places += [
        (f"{title(item)}.data", item.get("data", {})) for item in origin.beside if item["kind"] != "Secret"
    ]
    remedy = (
        "DMLC_PS_ROOT_URI or MX_CONFIG" if origin.kind.name == "mxnet" else "the hostfile that mpirun gets"
    )
    for start, value in places:
        for path, text in texts(value, start):
            if found := host.search(text):
                yield Problem(path, f"names the pod {found[0]}, but each run has its own names; use {remedy}")


def texts(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            if key not in ("name", "claimName", "secretName", "labels"):
                yield from texts(item, f"{path}.{key}")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from texts(item, f"{path}[{index}]")
    elif isinstance(value, str):
        yield path, value


def reselected(value: Any, old: str, label: str, name: str) -> Any:
    """A copy in which selectors for the pods of the job called ``old`` ask for ``label=name`` instead."""
    if isinstance(value, list):
        return [reselected(item, old, label, name) for item in value]
    if not isinstance(value, dict):
        return value
    copy: Object = {key: reselected(item, old, label, name) for key, item in value.items()}
    if copy.get("key") in _NAME_LABELS and copy.get("values") == [old]:
        return copy | {"key": label, "values": [name]}
    for key in ("selector", "matchLabels"):
        wanted = copy.get(key)
        for stale in _NAME_LABELS:
            if isinstance(wanted, dict) and wanted.get(stale) == old:
                del wanted[stale]
                wanted[label] = name
    return copy
