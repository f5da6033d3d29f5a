"""The ``manifest`` parameter as Kubernetes objects: the job, and those that stand beside it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from airflow_mpi_provider.spec import tracking
from airflow_mpi_provider.spec.checks import Problem
from airflow_mpi_provider.spec.documents import parse_documents, read_documents
from airflow_mpi_provider.spec.kinds import KINDS, KUBEFLOW_GROUP
from airflow_mpi_provider.spec.parse import invalid
from airflow_mpi_provider.spec.shipped import local_path
from airflow_mpi_provider.spec.spelling import model_of, typed
from airflow_mpi_provider.spec.values import spelled, without_nulls

Object = dict[str, Any]

KIND_NAMES = {kind.api_kind: kind.name for kind in KINDS.values()}
_SUPPORTED = "an MPIJob, ChainerJob or MXJob"
_OBJECT_NAME = re.compile(r"[a-z0-9]([-.a-z0-9]*[a-z0-9])?")
_SET_BY_THE_SERVER = (
    *("uid", "resourceVersion", "generation", "selfLink", "managedFields", "ownerReferences", "finalizers"),
    *("creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"),
)
_BOOKKEEPING = (
    *("airflow-mpi/", "kubectl.kubernetes.io/last-applied-configuration"),
    *("pv.kubernetes.io/", "deployment.kubernetes.io/revision"),
)
_CLUSTER_WIDE = (
    *("Namespace", "PersistentVolume", "StorageClass", "PriorityClass", "RuntimeClass", "ClusterRole"),
    *("ClusterRoleBinding", "CustomResourceDefinition", "ClusterQueue", "ResourceFlavor", "Queue", "Node"),
    *("WorkloadPriorityClass", "MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"),
)


def job_and_others(manifest: Any, base_dir: Path) -> tuple[Object, list[Object]]:
    objects = [_as_written(each) for each in _flattened(_documents(manifest, base_dir))]
    jobs = [each for each in objects if each["kind"] in KIND_NAMES]
    others = [each for each in objects if each["kind"] not in KIND_NAMES]
    found = [problem for each in others for problem in _cannot_stand_beside(each)]
    if len(jobs) > 1:
        found.append(Problem("manifest", f"holds {len(jobs)} jobs; a task runs one, so split the file"))
    elif not jobs and not found:
        kinds = ", ".join(each["kind"] for each in others) or "nothing"
        found.append(Problem("manifest", f"must hold {_SUPPORTED}, but holds {kinds:.200}"))
    if found:
        raise invalid(found)
    return jobs[0], others


def title(item: Object) -> str:
    """How an object is named at the start of a problem's path."""
    return f"{item['kind']}/{item['metadata'].get('name', '')}".rstrip("/")


def _documents(manifest: Any, base_dir: Path) -> Any:
    manifest = spelled(manifest)
    if isinstance(manifest, str) and ("\n" in manifest.strip() or manifest.lstrip().startswith("{")):
        return parse_documents(manifest.encode(errors="surrogatepass"), "the manifest's text")
    if isinstance(manifest, str | Path):
        return read_documents(local_path(str(manifest).strip(), base_dir))
    return manifest


def _flattened(document: Any) -> Iterator[Object]:
    if isinstance(document, list):
        for item in document:
            yield from _flattened(item) if item is not None else ()
    elif not isinstance(document, dict):
        raise invalid([Problem("manifest", f"must be {_SUPPORTED}: a file, YAML text, dict or SDK object")])
    elif str(document.get("kind")).endswith("List") and "items" in document:
        yield from _flattened(document["items"] or [])
    elif "api_version" in document:
        raise invalid([Problem("manifest", "has Python's key names; pass the SDK's object, not to_dict()")])
    elif missing := [key for key in ("apiVersion", "kind") if not isinstance(document.get(key), str)]:
        raise invalid(Problem(f"manifest.{key}", "is required in every document") for key in missing)
    else:
        yield document


def _as_written(document: Object) -> Object:
    """Without what a cluster has added, since ``kubectl get -o yaml`` is how many manifests are kept."""
    item: Object = without_nulls(document)
    item.pop("status", None)
    metadata = item["metadata"] = typed(item.get("metadata", {}), "V1ObjectMeta")
    if not isinstance(metadata, dict):
        raise invalid([Problem(f"{item['kind']}.metadata", "must be a mapping")])
    for key in _SET_BY_THE_SERVER:
        metadata.pop(key, None)
    for key in ("labels", "annotations"):
        entries = metadata.pop(key, {})
        if not isinstance(entries, dict):
            raise invalid([Problem(f"{title(item)}.metadata.{key}", "must be a mapping")])
        if tracking.RECORD in entries:
            remedy = "was made by this provider for one run; use the manifest or parameters it came from"
            raise invalid([Problem(title(item), remedy)])
        if kept := {name: text for name, text in entries.items() if not str(name).startswith(_BOOKKEEPING)}:
            metadata[key] = kept
    spec = item.get("spec")
    if item["kind"] == "Service" and isinstance(spec, dict) and "clusterIPs" in spec:
        del spec["clusterIPs"]
        if spec.get("clusterIP") != "None":
            spec.pop("clusterIP", None)
    # A job's fields get their types when they are checked.
    return item if item["kind"] in KIND_NAMES else typed(item, model_of(item["apiVersion"], item["kind"]))


def _cannot_stand_beside(item: Object) -> Iterator[Problem]:
    kind = item["kind"]
    if item["apiVersion"].partition("/")[0].endswith(KUBEFLOW_GROUP) or kind.title() in ("Mpijob", "Mxjob"):
        yield Problem(title(item), f"this kind cannot be run; the manifest must hold {_SUPPORTED}")
    elif kind in _CLUSTER_WIDE:
        yield Problem(title(item), "belongs to the whole cluster, so it cannot go with a job; apply it apart")
    elif not isinstance(item["metadata"].get("name"), str):
        yield Problem(f"{kind}.metadata.name", "is required, since the object is shared between runs")
    elif not item["apiVersion"].startswith("rbac.") and not _OBJECT_NAME.fullmatch(item["metadata"]["name"]):
        yield Problem(title(item), "is not a valid name; use lower-case letters, digits, - and .")
