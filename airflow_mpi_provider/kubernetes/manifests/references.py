"""Places where a manifest refers to its own job by name.

Each run has another name, so these references must be changed to find that run's pods.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.parsed_manifest import ParsedManifest
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.kubernetes.controllers import custom_controllers
from airflow_mpi_provider.kubernetes.render.plan import Manifest, only_configures
from airflow_mpi_provider.kubernetes.render.pods import Pods


def texts(value: Any, path: str) -> Iterator[tuple[str, str]]:
    """Each text in the value with its path, except labels and the names of objects."""
    if isinstance(value, dict):
        for key, item in value.items():
            if key not in ("name", "claimName", "secretName", "labels"):
                yield from texts(item, f"{path}.{key}")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from texts(item, f"{path}[{index}]")
    elif isinstance(value, str):
        yield path, value


def for_this_run(group: Group, manifest: ParsedManifest, root_name: str) -> Group:
    """The group with a template whose selectors find the pods of this run."""
    template = _reselected(group.pod.template, manifest.name, tracking.JOB, root_name)
    return replace(group, pod=group.pod.model_copy(update={"template": template}))


def shared_objects(
    manifest: ParsedManifest, namespace: str, all_pods: Sequence[Pods]
) -> tuple[Manifest, ...]:
    """The extra objects outlive one run, so those that select the job's pods by name get a label instead."""
    extra = _reselected(list(manifest.extra_objects), manifest.name, tracking.MANIFEST, manifest.name)
    selectors_changed = extra != list(manifest.extra_objects)
    if selectors_changed:
        for pods in all_pods:
            pods.labels[tracking.MANIFEST] = manifest.name
    for item in extra:
        item["metadata"]["namespace"] = namespace
        # Without the label, earlier releases leave the object alone as well.
        if only_configures(item["apiVersion"], item["kind"]):
            item["metadata"].setdefault("labels", {})[tracking.SHARED] = "true"
    return tuple(extra)


def _reselected(value: Any, old: str, label: str, name: str) -> Any:
    """A copy in which selectors for the pods of the job called ``old`` ask for ``label=name`` instead."""
    if isinstance(value, list):
        return [_reselected(item, old, label, name) for item in value]
    if not isinstance(value, dict):
        return value
    copy: Manifest = {key: _reselected(item, old, label, name) for key, item in value.items()}
    name_labels = [key for controller in custom_controllers() for key in controller.name_labels]
    if copy.get("key") in name_labels and copy.get("values") == [old]:
        return copy | {"key": label, "values": [name]}
    for selector in (copy.get("selector"), copy.get("matchLabels")):
        if not isinstance(selector, dict):
            continue
        for name_label in name_labels:
            if selector.get(name_label) == old:
                del selector[name_label]
                selector[label] = name
    return copy
