"""Root objects as a list shows them. Those of a later release, and damaged ones, are told apart."""

from dataclasses import dataclass
from typing import Any

from airflow_mpi_provider._python import parse_time
from airflow_mpi_provider.backends.kubernetes import decode
from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.kube.resources import JOBS, Json, Resource
from airflow_mpi_provider.lifecycle.outcome import Outcome, Progress
from airflow_mpi_provider.lifecycle.snapshot import JobObject, JobRef
from airflow_mpi_provider.spec import tracking
from airflow_mpi_provider.spec.kinds import KINDS


@dataclass(frozen=True)
class UnknownJob:
    """A job with our labels that this release cannot read, and so never changes."""

    name: str
    namespace: str
    kind: str
    resource: Resource
    reason: str = "a later release made it, or its labels or annotations are damaged"

    def summary(self) -> dict[str, Any]:
        """With the keys of `Status.summary`."""
        return {
            "name": self.name,
            "namespace": self.namespace,
            "kind": self.kind,
            "backend": "native" if self.resource == JOBS else "kubeflow",
            "state": "Unknown",
            "restarts": 0,
            "started_at": None,
            "finished_at": None,
            "result": None,
            "metrics": {},
        }

    def error(self) -> ClusterError:
        return ClusterError(
            f"Job {self.name} cannot be read, and was left alone: {self.reason}. Upgrade this package, or "
            f"run `kubectl delete {self.resource} {self.name} --namespace {self.namespace}`."
        )


Entry = tuple[JobRef | UnknownJob, JobObject]


def entry(raw: Json, resource: Resource) -> Entry:
    try:
        ref, job = decode.job_ref(raw, resource), decode.job(raw)
        if job.outcome:
            Outcome.model_validate_json(job.outcome).summary()
        elif job.progress:
            Progress.model_validate_json(job.progress).status.summary()
        if not ref.ours or raw["metadata"]["labels"].get(tracking.KIND, ref.kind) in KINDS:
            return ref, job
    except (ValueError, KeyError, TypeError, OverflowError):
        pass
    return unknown(raw, resource)


def unknown(raw: Json, resource: Resource) -> Entry:
    metadata = raw["metadata"]
    kind = metadata.get("labels", {}).get(tracking.KIND, "")
    created_at = parse_time(metadata["creationTimestamp"]).timestamp()
    job = UnknownJob(metadata["name"], metadata["namespace"], kind, resource)
    return job, JobObject(metadata["name"], metadata["uid"], created_at)


def readable(ref: JobRef | UnknownJob) -> JobRef:
    if isinstance(ref, UnknownJob):
        raise ref.error()
    return ref
