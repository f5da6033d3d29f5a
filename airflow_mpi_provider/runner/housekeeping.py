"""Looking over our jobs, and finding those whose time is up."""

from airflow_mpi_provider.backends.kubernetes.backend import KubernetesBackend
from airflow_mpi_provider.lifecycle.assess import assess
from airflow_mpi_provider.lifecycle.outcome import Outcome, Status
from airflow_mpi_provider.lifecycle.snapshot import JobObject, JobRef
from airflow_mpi_provider.lifecycle.story import Story
from airflow_mpi_provider.spec.tracking import Record


async def survey(backend: KubernetesBackend, namespace: str | None) -> list[tuple[Status, JobObject]]:
    """Our jobs, oldest first, without reading their logs; with no namespace, in the whole cluster."""
    return [(await _glance(backend, ref, job), job) for ref, job in await backend.select(namespace)]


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
    for ref, job in await backend.select(namespace):
        then = backend.now() - ((job.record or Record()).limits.keep if keep is None else keep)
        if job.outcome:
            outcome = Outcome.model_validate_json(job.outcome)
            ended_at: float | None = outcome.finished_at or outcome.updated_at
        else:
            ended_at = assess(await backend.read(ref), then).finished_at
        if ended_at is not None and ended_at <= then and not job.deleting:
            found.append(ref)
    return found
