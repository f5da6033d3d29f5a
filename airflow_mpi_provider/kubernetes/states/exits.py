"""What the exits of a job's containers say: which pods matter, which have failed, and whether all is done."""

import math

from airflow_mpi_provider.agent import events as agent_events
from airflow_mpi_provider.job.stored.status import State
from airflow_mpi_provider.kubernetes.states.disruption import deleted_while_running
from airflow_mpi_provider.kubernetes.states.snapshot import Container, Pod, Snapshot, Verdict

KUBELET_DELAY = 30.0
"""Seconds by which a pod's phase may follow its container's end. An eviction is reported with the phase."""


def required_pods(snapshot: Snapshot) -> list[Pod]:
    """The pods that the program cannot do without."""
    record = snapshot.record
    roles = snapshot.roles
    if record.elastic and record.pods and roles.lead not in record.pods:
        return _running_at_success(snapshot)
    lead = snapshot.lead
    if record.elastic and roles.hosting:
        return [lead] if lead else []
    return [pod for pod in snapshot.pods if pod.role != roles.lead or pod is lead]


def _running_at_success(snapshot: Snapshot) -> list[Pod]:
    """The workers of an elastic job without a lead that were still running when it was said to succeed.

    The controller judges such a job, but it reports success as soon as one pod has succeeded.
    """
    success = snapshot.root.succeeded if snapshot.root else None
    if success is None:
        return []
    started = [pod for pod in snapshot.pods if pod.main.started_at and not pod.deleted_at]
    return [pod for pod in started if (pod.main.finished_at or math.inf) >= success.at]


def completed_at(snapshot: Snapshot, required: list[Pod]) -> float | None:
    """When the whole program had exited with 0, if it has."""
    roles = snapshot.roles
    working = [pod for pod in required if pod.role not in roles.hosting]
    if any(failed_container(pod) for pod in working):
        return None
    deciding = [pod for pod in working if pod.role in roles.deciding]
    lead = snapshot.lead
    if lead and lead.main.exit_code == 0 and snapshot.agent and snapshot.agent.left:
        # The pods that have left cannot be counted, but the lead exits with 0 only if their programs had.
        return lead.main.finished_at
    by_pods = _completed_by_pods(snapshot, deciding)
    if by_pods is not None:
        return by_pods
    return _completed_by_controller(snapshot, deciding)


def _completed_by_pods(snapshot: Snapshot, deciding: list[Pod]) -> float | None:
    """When the last deciding pod exited, if the lead and all the others have exited with 0."""
    roles = snapshot.roles
    succeeded = [pod for pod in deciding if pod.main.exit_code == 0 and not deleted_while_running(pod)]
    if not any(pod.role == roles.lead for pod in succeeded):
        return None
    other_roles = [role for role in roles.deciding if role != roles.lead]
    expected_others = sum(snapshot.record.pods.get(role, math.inf) for role in other_roles)
    if len(succeeded) < 1 + expected_others:
        return None
    return max(pod.main.finished_at or pod.created_at for pod in succeeded)


def _completed_by_controller(snapshot: Snapshot, deciding: list[Pod]) -> float | None:
    """When the program ended, if the controller reports success and no pod or Job contradicts it."""
    root = snapshot.root
    if root is None or root.failed or not root.succeeded:
        return None
    roles = snapshot.roles
    present = [pod for pod in deciding if not pod.deleted_at]
    # The controller looks at the lead alone, so the other roles are judged by their pods.
    if any(pod.role != roles.lead and pod.main.exit_code is None for pod in present):
        return None
    if not roles.hosting and any(child.failed for child in snapshot.children):
        return None
    ends = [pod.main.finished_at for pod in present if pod.main.finished_at]
    return max(ends, default=root.succeeded.at)


def failed_container(pod: Pod) -> Container | None:
    """The container whose failure ended the pod, unless the pod's deletion came first."""
    if deleted_while_running(pod):
        return None
    if pod.restartable and not pod.finished:
        return None
    for container in (*pod.init, pod.main):
        if container.exit_code:
            return container
    if pod.phase == "Failed" and pod.main.exit_code is None:
        return pod.main
    return None


def ended_at(pod: Pod) -> float:
    """When the pod's failed or main container ended. Without such a timestamp, when the pod was created."""
    container = failed_container(pod) or pod.main
    return container.finished_at or pod.created_at


def final_failures(snapshot: Snapshot, pods: list[Pod]) -> list[Pod]:
    """The failed pods that the cluster will not try again, with the earliest failure first."""
    failures = [pod for pod in pods if failed_container(pod) and _is_final(pod, snapshot)]
    return sorted(failures, key=ended_at)


def _is_final(pod: Pod, snapshot: Snapshot) -> bool:
    if snapshot.root and snapshot.root.finished:
        return True
    lead_role = snapshot.roles.lead
    if pod.role != lead_role:
        return snapshot.ref.ours and not pod.restartable
    retries = snapshot.record.backoff_limit
    return retries is not None and len(snapshot.with_role(lead_role)) > retries


def awaiting_kubelet(pods: list[Pod], now: float) -> Verdict | None:
    """A running verdict while a kubelet may yet report that it stopped one of these pods."""
    ends = [pod.main.finished_at for pod in pods if pod.main.finished_at and _kubelet_may_have_stopped(pod)]
    if not ends:
        return None
    due = max(ends) + KUBELET_DELAY
    return Verdict(State.RUNNING, recheck_at=due) if now < due else None


def _kubelet_may_have_stopped(pod: Pod) -> bool:
    """Whether the end of this pod's main container may be an eviction that is not reported yet."""
    if pod.finished or pod.gone or pod.deleted_at or pod.restartable:
        return False
    if any(sidecar.state == "running" for sidecar in pod.sidecars):
        return False
    if pod.main.message == agent_events.TERMINATED:
        return True
    # Our scripts say when they were told to stop. Without them, an exit with no message can have any cause.
    return not pod.wrapped and not pod.main.message
