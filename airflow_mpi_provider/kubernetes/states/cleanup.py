"""What must go once a job has ended."""

from collections.abc import Collection

from airflow_mpi_provider.job.stored.status import Cause, Outcome
from airflow_mpi_provider.job.stored.tracking import CleanPodPolicy
from airflow_mpi_provider.kubernetes.states.snapshot import Pod, Snapshot

_UNREACHABLE_AFTER = 30.0
"""Seconds past its grace period after which a terminating pod is taken to be on a dead node."""
_NEVER_RAN = (Cause.REJECTED, Cause.CLUSTER, Cause.QUEUED_TIMEOUT, Cause.START_TIMEOUT)


def must_delete(outcome: Outcome, snapshot: Snapshot) -> bool:
    """Whether the job object itself must go, because a queue or a controller could still start it."""
    if outcome.cause in _NEVER_RAN:
        return True
    waiting = outcome.started_at is None or bool(snapshot.root and snapshot.root.paused)
    return outcome.cause is Cause.DEADLINE and waiting


def effective_policy(policy: CleanPodPolicy, outcome: Outcome) -> CleanPodPolicy:
    """``None`` spares the live pods only of a job that came to its own end."""
    return "Running" if policy == "None" and outcome.cause not in (None, Cause.PROGRAM) else policy


def pods_to_delete(snapshot: Snapshot, policy: CleanPodPolicy) -> list[Pod]:
    """The pods that the policy does not allow to remain."""
    if policy == "None":
        return []
    idle = snapshot.roles.hosting

    def is_kept(pod: Pod) -> bool:
        # A worker that stopped by itself after its launcher was running when the job ended. Whether it
        # remains should not depend on who was quicker.
        return pod.finished and (pod.role not in idle or pod.phase == "Failed")

    return [pod for pod in snapshot.pods if not pod.gone and (policy == "All" or not is_kept(pod))]


def is_finishing(snapshot: Snapshot) -> bool:
    """Whether the job's objects are about to finish unaided, and would show a failure if halted now."""
    root, lead = snapshot.root, snapshot.lead
    if root is None or lead is None or not _exited(lead):
        return False
    retries = snapshot.record.backoff_limit
    if lead.main.exit_code and not root.finished and retries != 0:
        return False
    if not (root.finished and lead.finished):
        return True
    exited = [pod for pod in snapshot.pods if _exited(pod)]
    unfinished = any(not child.finished for child in snapshot.children)
    return any(not pod.finished for pod in exited) or (unfinished and len(exited) == len(snapshot.pods))


def creates_no_pods(snapshot: Snapshot) -> bool:
    """Whether no controller will make another pod for this job."""
    root = snapshot.root
    return root is None or (
        (root.finished or root.paused) and all(job.finished or job.paused for job in snapshot.children)
    )


def _exited(pod: Pod) -> bool:
    return pod.main.state == "terminated" and all(sidecar.state != "running" for sidecar in pod.sidecars)


def on_dead_nodes(snapshot: Snapshot, now: float, lost_nodes: Collection[str] = ()) -> list[Pod]:
    """The pods whose end no kubelet will report."""
    return [
        pod
        for pod in snapshot.pods
        if not (pod.finished or pod.gone)
        and (pod.node in lost_nodes or pod.node_lost_at or stuck_terminating(pod, now))
    ]


def stuck_terminating(pod: Pod, now: float, lost_nodes: Collection[str] = ()) -> bool:
    """Whether waiting for this deleted pod to go is pointless."""
    return pod.deleted_at is not None and (pod.node in lost_nodes or now >= stuck_from(pod))


def stuck_from(pod: Pod) -> float:
    """From when this deleted pod is taken to be on a dead node."""
    assert pod.deleted_at is not None
    return pod.node_lost_at or pod.deleted_at + pod.grace_seconds + _UNREACHABLE_AFTER
