"""Looking over our jobs, and finding those whose time is up."""

import logging

from airflow_mpi_provider.backends.kubernetes.backend import KubernetesBackend
from airflow_mpi_provider.backends.kubernetes.decode import ClusterJob
from airflow_mpi_provider.backends.kubernetes.listing import Entry, UnknownJob
from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.lifecycle.assess import assess
from airflow_mpi_provider.lifecycle.outcome import Outcome, Status
from airflow_mpi_provider.lifecycle.snapshot import JobObject, JobRef
from airflow_mpi_provider.lifecycle.story import Story
from airflow_mpi_provider.spec.tracking import Record

log = logging.getLogger(__name__)


async def survey(
    backend: KubernetesBackend, namespace: str | None
) -> list[tuple[Status | UnknownJob, JobObject]]:
    """Our jobs, oldest first, without reading their logs; with no namespace, in the whole cluster."""
    return [
        (await _glance(backend, ref, job) if isinstance(ref, JobRef) else ref, job)
        for ref, job in await _entries(backend, namespace)
    ]


async def _entries(backend: KubernetesBackend, namespace: str | None) -> list[Entry]:
    """Also releases the data that these jobs own: the cluster may delete one whose TTL is set."""
    found = await backend.entries(namespace)
    for ref, job in found:
        if isinstance(ref, JobRef) and isinstance(job, ClusterJob) and job.may_own_data:
            try:
                await backend.release_data(ref)
            except ClusterError as error:
                log.warning("Job %s may still own data that would be deleted with it. %s", ref.name, error)
    return found


async def _glance(backend: KubernetesBackend, ref: JobRef, job: JobObject) -> Status:
    if job.outcome:
        return Outcome.model_validate_json(job.outcome)
    snapshot, now = await backend.read(ref), backend.now()
    story, verdict = Story(snapshot), assess(snapshot, now)
    story.note(snapshot, verdict, now)
    return story.status(snapshot, verdict, now)


async def expired(
    backend: KubernetesBackend, namespace: str | None, keep: float | None = None
) -> list[JobRef]:
    """Our jobs that ended, or ran out of time, more than ``keep`` seconds ago: by default their own."""
    found = []
    for ref, job in await _entries(backend, namespace):
        if isinstance(ref, UnknownJob):
            continue
        then = backend.now() - ((job.record or Record()).limits.keep if keep is None else keep)
        if job.outcome:
            outcome = Outcome.model_validate_json(job.outcome)
            ended_at: float | None = outcome.finished_at or outcome.updated_at
        else:
            ended_at = assess(await backend.read(ref), then).finished_at
        if ended_at is not None and ended_at <= then and not job.deleting:
            found.append(ref)
    return found
