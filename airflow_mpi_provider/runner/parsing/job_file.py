"""A job file is either parameters with a framework's ``kind``, or a Kubeflow manifest."""

from pathlib import Path
from typing import Any

from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.job.spec.documents import read_documents
from airflow_mpi_provider.kubernetes.controllers import api_kinds

VERSION = 1
"""The version of the format. A file without the key ``version`` has version 1, in every release."""


def load_job_file(path: Path) -> dict[str, Any]:
    """The parameters for ``parse_job(None, params, path.parent)``.

    Top-level keys that start with ``x-`` are left out: they are a place to define anchors.
    """
    documents = read_documents(path)
    forms = (
        f"A job file holds `kind: {' | '.join(FRAMEWORKS)}` and the job's parameters, or a Kubeflow manifest."
    )
    if not documents:
        raise InvalidJobError(f"{path} is empty. {forms}")
    if all(_is_manifest(document) for document in documents):
        return {"manifest": documents}
    if len(documents) > 1:
        raise InvalidJobError(
            f"{path} has {len(documents)} documents, and not all are Kubernetes objects with an apiVersion. "
            "Only a Kubeflow manifest may have other documents beside it."
        )
    if not isinstance(documents[0], dict):
        raise InvalidJobError(f"{path} does not hold a mapping. {forms}")
    params = {key: value for key, value in documents[0].items() if not key.startswith(("x-", "$schema"))}
    version = params.pop("version", VERSION)
    if str(version) != str(VERSION):
        raise InvalidJobError(f"{path} has version {version!r:.40}; this release reads version {VERSION}.")
    return params


def _is_manifest(document: Any) -> bool:
    if isinstance(document, list):
        return bool(document) and all(isinstance(item, dict) and _is_manifest(item) for item in document)
    if not isinstance(document, dict):
        return False
    if "apiVersion" in document:
        return True
    return "spec" in document and document.get("kind") in api_kinds()
