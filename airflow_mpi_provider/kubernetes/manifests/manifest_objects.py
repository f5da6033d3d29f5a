"""The ``manifest`` parameter as Kubernetes objects: the job, which its controller reads, and the others."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from airflow_mpi_provider.job.spec.documents import parse_documents, read_documents
from airflow_mpi_provider.job.spec.files import local_path
from airflow_mpi_provider.job.spec.parsed_manifest import Object, ParsedManifest, title
from airflow_mpi_provider.job.spec.problems import Problem, invalid
from airflow_mpi_provider.job.spec.spelling import model_of, typed
from airflow_mpi_provider.job.spec.values import parse_literal, without_nulls
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.kubernetes.controllers import api_kinds, manifest_readers
from airflow_mpi_provider.kubernetes.manifests import host_names

_OBJECT_NAME = re.compile(r"[a-z0-9]([-.a-z0-9]*[a-z0-9])?")
_SET_BY_THE_SERVER = (
    "uid",
    "resourceVersion",
    "generation",
    "selfLink",
    "managedFields",
    "ownerReferences",
    "finalizers",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
)
_GENERATED_KEY_PREFIXES = (
    "airflow-mpi/",
    "kubectl.kubernetes.io/last-applied-configuration",
    "pv.kubernetes.io/",
    "deployment.kubernetes.io/revision",
)
_CLUSTER_WIDE = (
    "Namespace",
    "PersistentVolume",
    "StorageClass",
    "PriorityClass",
    "RuntimeClass",
    "ClusterRole",
    "ClusterRoleBinding",
    "CustomResourceDefinition",
    "ClusterQueue",
    "ResourceFlavor",
    "Queue",
    "Node",
    "WorkloadPriorityClass",
    "MutatingWebhookConfiguration",
    "ValidatingWebhookConfiguration",
)


def _supported() -> str:
    *others, last = api_kinds()
    return f"an {', '.join(others)} or {last}"


def read_manifest(given: Any, base_dir: Path) -> tuple[str, ParsedManifest]:
    """The name of the job's framework, and the manifest in the form of a current API version.

    :raises InvalidJobError: with all that is wrong with the manifest itself.
    """
    job, others = _job_and_others(given, base_dir)
    of_kind = [each for each in manifest_readers() if each.kind == job["kind"]]
    readers = {version: each for each in of_kind for version in each.schemas}
    controller = readers.get(job["apiVersion"])
    if controller is None:
        text = f"{job['apiVersion']:.60} cannot be read; use {', '.join(readers)}"
        raise invalid([Problem("manifest.apiVersion", text)])
    manifest = controller.read(job)
    namespace = _first_namespace([manifest.job, *others])
    parameters = without_nulls({"name": manifest.name or None, "namespace": namespace}) | manifest.parameters
    manifest = manifest.model_copy(update={"extra_objects": tuple(others), "parameters": parameters})
    found = [*_conflicts(others, namespace), *host_names.in_shared_objects(manifest)]
    if found:
        raise invalid(found)
    return controller.framework, manifest


def _first_namespace(objects: list[Object]) -> str | None:
    for item in objects:
        namespace: str | None = item["metadata"].get("namespace")
        if namespace:
            return namespace
    return None


def _conflicts(objects: list[Object], namespace: str | None) -> Iterator[Problem]:
    seen = set()
    for item in objects:
        if title(item) in seen:
            yield Problem(title(item), "is given twice")
        seen.add(title(item))
        if item["metadata"].get("namespace", namespace) != namespace:
            yield Problem(f"{title(item)}.metadata.namespace", f"must be the job's namespace, {namespace}")


def _job_and_others(manifest: Any, base_dir: Path) -> tuple[Object, list[Object]]:
    objects = [_without_server_fields(each) for each in _flattened(_documents(manifest, base_dir))]
    jobs = [each for each in objects if each["kind"] in api_kinds()]
    others = [each for each in objects if each["kind"] not in api_kinds()]
    found = [problem for each in others for problem in _problems_of_extra(each)]
    if len(jobs) > 1:
        found.append(Problem("manifest", f"holds {len(jobs)} jobs; a task runs one, so split the file"))
    elif not jobs and not found:
        kinds = ", ".join(each["kind"] for each in others) or "nothing"
        found.append(Problem("manifest", f"must hold {_supported()}, but holds {kinds:.200}"))
    if found:
        raise invalid(found)
    return jobs[0], others


def _documents(manifest: Any, base_dir: Path) -> Any:
    manifest = parse_literal(manifest)
    if isinstance(manifest, str) and ("\n" in manifest.strip() or manifest.lstrip().startswith("{")):
        return parse_documents(manifest.encode(errors="surrogatepass"), "the manifest's text")
    if isinstance(manifest, str | Path):
        return read_documents(local_path(str(manifest).strip(), base_dir))
    return manifest


def _flattened(document: Any) -> Iterator[Object]:
    if isinstance(document, list):
        for item in document:
            if item is not None:
                yield from _flattened(item)
    elif not isinstance(document, dict):
        raise invalid([Problem("manifest", f"must be {_supported()}: a file, YAML text, dict or SDK object")])
    elif str(document.get("kind")).endswith("List") and "items" in document:
        yield from _flattened(document["items"] or [])
    elif "api_version" in document:
        raise invalid([Problem("manifest", "has Python's key names; pass the SDK's object, not to_dict()")])
    elif missing := [key for key in ("apiVersion", "kind") if not isinstance(document.get(key), str)]:
        raise invalid(Problem(f"manifest.{key}", "is required in every document") for key in missing)
    else:
        yield document


def _without_server_fields(document: Object) -> Object:
    """The object without what a cluster has added. Many manifests are the output of ``kubectl get``."""
    item: Object = without_nulls(document)
    item.pop("status", None)
    _clean_metadata(item)
    if item["kind"] == "Service":
        _remove_assigned_addresses(item.get("spec"))
    if item["kind"] in api_kinds():
        # A job's fields get their types when they are checked.
        return item
    with_types: Object = typed(item, model_of(item["apiVersion"], item["kind"]))
    return with_types


def _clean_metadata(item: Object) -> None:
    metadata = typed(item.get("metadata", {}), "V1ObjectMeta")
    if not isinstance(metadata, dict):
        raise invalid([Problem(f"{item['kind']}.metadata", "must be a mapping")])
    item["metadata"] = metadata
    for key in _SET_BY_THE_SERVER:
        metadata.pop(key, None)
    for key in ("labels", "annotations"):
        entries = metadata.pop(key, {})
        if not isinstance(entries, dict):
            raise invalid([Problem(f"{title(item)}.metadata.{key}", "must be a mapping")])
        if tracking.RECORD in entries:
            remedy = "was made by this provider for one run; use the manifest or parameters it came from"
            raise invalid([Problem(title(item), remedy)])
        kept = {
            name: text for name, text in entries.items() if not str(name).startswith(_GENERATED_KEY_PREFIXES)
        }
        if kept:
            metadata[key] = kept


def _remove_assigned_addresses(service_spec: Any) -> None:
    """The server adds ``clusterIPs`` when it assigns an address. A headless Service stays headless."""
    if isinstance(service_spec, dict) and "clusterIPs" in service_spec:
        del service_spec["clusterIPs"]
        if service_spec.get("clusterIP") != "None":
            service_spec.pop("clusterIP", None)


def _problems_of_extra(item: Object) -> Iterator[Problem]:
    kind = item["kind"]
    groups = tuple(each.api_version.partition("/")[0] for each in manifest_readers())
    has_job_group = item["apiVersion"].partition("/")[0].endswith(groups)
    has_job_kind = kind.lower() in map(str.lower, api_kinds())
    if has_job_group or has_job_kind:
        yield Problem(title(item), f"this kind cannot be run; the manifest must hold {_supported()}")
    elif kind in _CLUSTER_WIDE:
        yield Problem(title(item), "belongs to the whole cluster, so it cannot go with a job; apply it apart")
    elif not isinstance(item["metadata"].get("name"), str):
        yield Problem(f"{kind}.metadata.name", "is required, since the object is shared between runs")
    elif not item["apiVersion"].startswith("rbac.") and not _OBJECT_NAME.fullmatch(item["metadata"]["name"]):
        yield Problem(title(item), "is not a valid name; use lower-case letters, digits, - and .")
