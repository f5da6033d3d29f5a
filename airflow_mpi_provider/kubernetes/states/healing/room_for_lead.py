"""A job with ``min_workers`` whose workers have taken all the room, so that its lead finds no node."""

from collections import Counter

from airflow_mpi_provider.kubernetes.states import size
from airflow_mpi_provider.kubernetes.states.snapshot import JobObject, Snapshot

_CONFIRMATION_SECONDS = 3.0
"""The scheduler may not have noticed yet that the last lead has ended."""


def room_due(snapshot: Snapshot) -> float | None:
    """From when one worker makes way for the lead. It is None unless the lead waits for a node."""
    lead = snapshot.lead
    if snapshot.record.elasticity is None or lead is None or lead.unscheduled is None or lead.gone:
        return None
    return lead.unscheduled.at + _CONFIRMATION_SECONDS


def making_room(snapshot: Snapshot) -> list[tuple[JobObject, int]]:
    """The ``parallelism`` with which the workers' Jobs free one node, and leave it to the lead."""
    jobs = [job for job in snapshot.children if not job.finished]
    if any(job.parallelism < (job.workers or job.completions) for job in jobs):
        return []  # That has been done.
    placed = Counter(pod.owner for pod in size.staying(snapshot) if pod.node)
    if placed.total() < snapshot.record.needed_pods or not jobs:
        return []  # The job could not run even then.
    fullest, *others = sorted(jobs, key=lambda job: placed[job.name], reverse=True)
    return [(fullest, max(0, placed[fullest.name] - 1)), *((job, placed[job.name]) for job in others)]
