"""What must go once a job has ended."""

from collections.abc import Collection

from airflow_mpi_provider.job.stored.status import Cause, Outcome
from airflow_mpi_provider.job.stored.tracking import CleanPodPolicy
from airflow_mpi_provider.kubernetes.states.snapshot import Pod, Snapshot

_UNREACHABLE_AFTER = 30.0
"""Seconds past its grace period after which a terminating pod is taken to be on a dead node."""
_SHORTEST_WAIT = 55.0
"""A pod on a node that is cut off never learns of its deletion. Its agent stops the ranks after 53 s."""
_STILL_PENDING = (Cause.REJECTED, Cause.CLUSTER, Cause.CAPACITY, Cause.QUEUED_TIMEOUT, Cause.START_TIMEOUT)


def must_delete(outcome: Outcome, snapshot: Snapshot) -> bool:
    """Whether the job object itself must go, because a queue or a controller could still start it."""
    if outcome.cause in _STILL_PENDING:
        return True
    if outcome.cause is not Cause.DEADLINE:
        return False
    is_suspended = snapshot.root is not None and snapshot.root.is_held
    return outcome.started_at is None or is_suspended


def effective_policy(policy: CleanPodPolicy, outcome: Outcome) -> CleanPodPolicy:
    """The policy ``None`` keeps running pods only if the program itself succeeded or failed."""
    if policy == "None" and outcome.cause not in (None, Cause.PROGRAM):
        return "Running"
    return policy


def pods_to_delete(snapshot: Snapshot, policy: CleanPodPolicy) -> list[Pod]:
    """The pods that the policy does not allow to remain."""
    if policy == "None":
        return []
    existing = [pod for pod in snapshot.pods if not pod.gone]
    if policy == "All":
        return existing
    roles = snapshot.roles

    def counts_as_running(pod: Pod) -> bool:
        if not pod.finished:
            return True
        # A pod that stopped because the lead had ended was still running when the job ended.
        # Whether it remains should not depend on whether it stopped before we looked.
        is_stopped_by_lead = snapshot.record.agent and pod.role not in roles.deciding
        return (pod.role in roles.hosting or is_stopped_by_lead) and pod.phase != "Failed"

    return [pod for pod in existing if counts_as_running(pod)]


def is_finishing(snapshot: Snapshot) -> bool:
    """Whether the job's objects are about to finish unaided, and would show a failure if halted now."""
    root = snapshot.root
    lead = snapshot.lead
    if root is None or lead is None or not _exited(lead):
        return False
    may_be_retried = snapshot.record.backoff_limit != 0 and not root.finished
    if lead.main.exit_code and may_be_retried:
        return False
    if not (root.finished and lead.finished):
        return True
    exited = [pod for pod in snapshot.pods if _exited(pod)]
    if any(not pod.finished for pod in exited):
        return True
    all_pods_exited = len(exited) == len(snapshot.pods)
    return all_pods_exited and any(not child.finished for child in snapshot.children)


def creates_no_pods(snapshot: Snapshot) -> bool:
    """Whether no controller will make another pod for this job."""
    if snapshot.root is None:
        return True
    return all(job.finished or job.is_held for job in (snapshot.root, *snapshot.children))


def _exited(pod: Pod) -> bool:
    return pod.main.state == "terminated" and all(sidecar.state != "running" for sidecar in pod.sidecars)


def on_dead_nodes(snapshot: Snapshot, now: float, lost_nodes: Collection[str] = ()) -> list[Pod]:
    """The pods whose end no kubelet will report."""
    live = (pod for pod in snapshot.pods if not pod.finished and not pod.gone)
    return [pod for pod in live if pod.node in lost_nodes or pod.node_lost_at or stuck_terminating(pod, now)]


def stuck_terminating(pod: Pod, now: float, lost_nodes: Collection[str] = ()) -> bool:
    """Whether waiting for this deleted pod to go is pointless."""
    return pod.deleted_at is not None and (pod.node in lost_nodes or now >= stuck_from(pod))


def stuck_from(pod: Pod) -> float:
    """From when this deleted pod is taken to be on a dead node."""
    assert pod.deleted_at is not None
    if pod.node_lost_at:
        return pod.node_lost_at
    return pod.deleted_at + max(pod.grace_seconds + _UNREACHABLE_AFTER, _SHORTEST_WAIT)
