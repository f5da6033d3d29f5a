"""What became of a pod that failed its job and went while nothing watched it.

Its owner says the same whether the pod was taken away, or failed and was removed afterwards. Only events tell
the two apart, for as long as the cluster keeps them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.kubernetes.states.snapshot import Event, JobObject, Snapshot

_PREFIX = 58
"""How many characters of a pod's generated name come from its Job's at most."""


@dataclass(frozen=True)
class FailedOwner:
    """An object that has failed because of a pod which is no longer there."""

    job: JobObject
    pod_prefix: str
    role: str | None = None
    """That pod's, where the owner has several templates. Otherwise the owner is a batch Job."""
    stops_others: bool = False
    """The failure made the job's other pods stop too."""


def failed_owner(snapshot: Snapshot) -> FailedOwner | None:
    """Where a pod may have been lost, whose events `lost_pod` needs."""
    ref, root, controller = snapshot.ref, snapshot.root, snapshot.controller
    if not ref.ours or root is None or root.outcome:
        return None
    if root.failed and (role := controller.failed_role(root.failed.message)):
        explained = any(pod.phase == "Failed" for pod in snapshot.with_role(role))
        return None if explained else FailedOwner(root, f"{root.name}-{role}", role)
    suffix = controller.lead_job_suffix
    lead_job = next((job for job in (root, *snapshot.children) if job.name == f"{ref.name}{suffix}"), None)
    if lead_job and not snapshot.lead:
        # A Job itself deletes a pod whose container has been restarted too often.
        suspect = _failed_by_pod(lead_job) and not lead_job.restarts_containers
        return FailedOwner(lead_job, f"{lead_job.name}-"[:_PREFIX]) if suspect else None
    failed = None if _lead_tells(snapshot) else next(filter(_failed_by_pod, snapshot.children), None)
    if failed is None or any(pod.phase == "Failed" and pod.deleted_at is None for pod in snapshot.pods):
        return None
    return FailedOwner(failed, f"{tracking.stem(ref.name)}-", stops_others=True)


def _lead_tells(snapshot: Snapshot) -> bool:
    """Where workers only host ranks, the lead witnesses the loss of each that it has reached, and ends."""
    if not snapshot.roles.hosting:
        return False
    record = snapshot.record
    if record.replaces_workers or record.elastic or not snapshot.controller.root_is_lead_job:
        return True
    return snapshot.lead is None or snapshot.lead.main.state == "terminated"


def _failed_by_pod(job: JobObject) -> bool:
    return bool(job.failed and job.failed.reason in ("BackoffLimitExceeded", "PodFailurePolicy"))


def lost_pod(snapshot: Snapshot, owner: FailedOwner, events: Sequence[Event]) -> str | None:
    """The name of the pod, if it was removed before its program could end.

    :param events: the ``Killing`` and ``Started`` events of main containers; and the owner's
        ``SuccessfulCreate`` if it is a batch Job, or else ``Scheduled``.
    """
    since = owner.job.resumed_at or owner.job.created_at
    events = sorted((event for event in events if event.at >= since), key=lambda event: event.at)

    def pods(reason: str, message: str = "") -> list[str]:
        found = (
            event.name for event in events if event.reason == reason and event.message.startswith(message)
        )
        return [name for name in found if name.startswith(owner.pod_prefix)]

    # A failed probe has the same reason, in other words.
    stopped, started = pods("Killing", "Stopping"), set(pods("Started"))
    present = {pod.name for pod in snapshot.pods}
    if owner.stops_others and started - {*stopped, *present}:
        return None  # That one ended by itself.
    # While the event of a pod's creation has not expired, the later one of its start has not.
    created = [event.message.rpartition(" ")[2] for event in events if event.reason == "SuccessfulCreate"]
    placed = [name for name in pods("Scheduled") if name not in present]
    if owner.stops_others and snapshot.roles.hosting:
        # The lead would have witnessed the loss of a worker that ran.
        return next(iter([*(name for name in created if name not in started), *stopped]), None)
    return next(iter([*stopped, *(name for name in (*created[-1:], *placed) if name not in started)]), None)
