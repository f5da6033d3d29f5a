"""Where a job's root object is in the API."""

from airflow_mpi_provider.kube.resources import JOBS, Resource
from airflow_mpi_provider.lifecycle.snapshot import JobRef


def root_resource(ref: JobRef) -> Resource:
    return JOBS if ref.backend == "native" else Resource(ref.api_version, ref.facts.plural)
