"""What became of a pod that failed its job and was removed while nothing watched it.

Unless it quotes the exit code, its owner says the same whether the pod was taken away, or failed and was
removed afterwards. Only events then tell the two apart, for as long as the cluster keeps them.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from airflow_mpi_provider.agent.events import SIGTERM_EXIT
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.kubernetes.states.snapshot import Condition, Event, JobObject, Snapshot

_QUOTED_EXIT = re.compile(r"failed with exit code (\d+) matching FailJob rule")
_MAX_POD_PREFIX = 58
"""How many characters of a pod's generated name come from its Job's at most."""


@dataclass(frozen=True)
class FailedOwner:
    """An object that has failed because of a pod which is no longer there."""

    job: JobObject
    pod_prefix: str
    role: str | None = None
    """The role of the pod, if the owner has several pod templates. It is None for a batch Job."""
    stops_others: bool = False
    """The failure made the job's other pods stop too."""


def failed_owner(snapshot: Snapshot) -> FailedOwner | None:
    """The object that may have failed because it lost a pod. `lost_pod` needs the events of its pods."""
    root = snapshot.root
    if not snapshot.ref.ours or root is None or root.outcome:
        return None
    role = snapshot.controller.failed_role(root.failed.message) if root.failed else None
    if role:
        return _root_without_failed_pod(snapshot, root, role)
    lead_job = _lead_job(snapshot, root)
    if lead_job and not snapshot.lead:
        return _lead_job_without_pod(lead_job)
    return _child_without_failed_pod(snapshot)


def _root_without_failed_pod(snapshot: Snapshot, root: JobObject, role: str) -> FailedOwner | None:
    if any(pod.phase == "Failed" for pod in snapshot.with_role(role)):
        return None
    return FailedOwner(root, f"{root.name}-{role}", role)


def _lead_job(snapshot: Snapshot, root: JobObject) -> JobObject | None:
    name = f"{snapshot.ref.name}{snapshot.controller.lead_job_suffix}"
    return next((job for job in (root, *snapshot.children) if job.name == name), None)


def _lead_job_without_pod(lead_job: JobObject) -> FailedOwner | None:
    if not _failed_by_pod(lead_job) or own_exit_code(lead_job.failed) is not None:
        return None
    if lead_job.restarts_containers:
        # A Job itself deletes a pod whose container has been restarted too often.
        return None
    return FailedOwner(lead_job, f"{lead_job.name}-"[:_MAX_POD_PREFIX])


def _child_without_failed_pod(snapshot: Snapshot) -> FailedOwner | None:
    if _lead_reports_lost_workers(snapshot):
        return None
    child = next((job for job in snapshot.children if _failed_by_pod(job)), None)
    if child is None:
        return None
    if any(pod.phase == "Failed" and pod.deleted_at is None for pod in snapshot.pods):
        return None
    return FailedOwner(child, f"{tracking.stem(snapshot.ref.name)}-", stops_others=True)


def _lead_reports_lost_workers(snapshot: Snapshot) -> bool:
    """Where workers only host ranks, the lead notices the loss of any worker that it has reached."""
    if not snapshot.roles.hosting:
        return False
    record = snapshot.record
    if record.replaces_workers or record.elastic or not snapshot.controller.root_is_lead_job:
        return True
    return snapshot.lead is None or snapshot.lead.main.state == "terminated"


def own_exit_code(failed: Condition | None) -> int | None:
    """The code with which the lead has failed of its own accord, if its Job's condition has kept that."""
    quoted = _QUOTED_EXIT.search(failed.message) if failed else None
    if quoted is None or int(quoted[1]) == SIGTERM_EXIT:
        return None
    return int(quoted[1])


def _failed_by_pod(job: JobObject) -> bool:
    return bool(job.failed and job.failed.reason in ("BackoffLimitExceeded", "PodFailurePolicy"))


def lost_pod(snapshot: Snapshot, owner: FailedOwner, events: Sequence[Event]) -> str | None:
    """The name of the pod, if it was removed before its program could end.

    :param events: the ``Killing`` and ``Started`` events of main containers; and the owner's
        ``SuccessfulCreate`` if it is a batch Job, or else ``Scheduled``.
    """
    since = owner.job.resumed_at or owner.job.created_at
    events = sorted((event for event in events if event.at >= since), key=lambda event: event.at)

    def pods_with_event(reason: str, message_start: str = "") -> list[str]:
        return [
            event.name
            for event in events
            if event.reason == reason
            and event.message.startswith(message_start)
            and event.name.startswith(owner.pod_prefix)
        ]

    # A failed probe also has the reason "Killing", but its message starts differently.
    stopped = pods_with_event("Killing", "Stopping")
    started = set(pods_with_event("Started"))
    present = {pod.name for pod in snapshot.pods}
    ended_by_themselves = started.difference(stopped, present)
    if owner.stops_others and ended_by_themselves:
        return None
    # Events expire in order. So if a pod's creation is still known, a start that is not known never happened.
    created = [event.message.rpartition(" ")[2] for event in events if event.reason == "SuccessfulCreate"]
    if owner.stops_others and snapshot.roles.hosting:
        # The lead would have reported the loss of a worker that ran, so one that never started comes first.
        never_started = [name for name in created if name not in started]
        candidates = never_started + stopped
    else:
        scheduled = [name for name in pods_with_event("Scheduled") if name not in present]
        never_started = [name for name in created[-1:] + scheduled if name not in started]
        candidates = stopped + never_started
    return candidates[0] if candidates else None
