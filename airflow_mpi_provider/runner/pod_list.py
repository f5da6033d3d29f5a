"""The pods that a job's status lists, and the word for each one's state."""

from airflow_mpi_provider.job.stored.status import Cause, PodSummary, State
from airflow_mpi_provider.kubernetes.states.snapshot import Pod, Snapshot, Verdict


def listed_pods(snapshot: Snapshot, blamed: str | None) -> list[Pod]:
    """As many pods as the job has places for, so a successor takes the place of the pod that it replaces.

    :param blamed: the pod that the failure report names. It comes first, and then the lead.
    """
    dropped_by_agent = snapshot.agent.left if snapshot.agent else ()

    def is_lost(pod: Pod) -> bool:
        is_taken_away = pod.deleted_at or pod.disruption or pod.node_fault or pod.node_lost_at
        return pod.name in dropped_by_agent or bool(is_taken_away)

    def claim_to_a_place(pod: Pod) -> tuple[bool, bool, float]:
        return pod.name == blamed, not is_lost(pod), pod.created_at

    listed: list[Pod] = []
    for role in {pod.role for pod in snapshot.pods}:
        candidates = sorted(snapshot.with_role(role), key=claim_to_a_place, reverse=True)
        # An elastic job can grow beyond the size that its record has.
        live = sum(not is_lost(pod) and pod.main.state != "terminated" for pod in candidates)
        listed += candidates[: max(live, snapshot.record.pods.get(role, len(candidates)))]
    lead_role = snapshot.roles.lead
    return sorted(listed, key=lambda pod: (pod.name != blamed, pod.role != lead_role, pod.role, pod.index))


def pod_summary(pod: Pod, snapshot: Snapshot, verdict: Verdict) -> PodSummary:
    return PodSummary(name=pod.name, role=pod.role, node=pod.node, state=_state(pod, snapshot, verdict))


def _state(pod: Pod, snapshot: Snapshot, verdict: Verdict) -> str:
    if pod.disruption:
        return pod.disruption.reason
    if pod.node_fault:
        return pod.node_fault.partition(":")[0]
    if pod.main.state == "terminated":
        return f"{pod.main.reason or 'Exited'} ({pod.main.exit_code})" if pod.main.exit_code else "Completed"
    if pod.deleted_at:
        return "Deleted"
    if pod.main.state != "running":
        return pod.main.reason or pod.phase
    if not verdict.state.terminal:
        return "Running"
    return "Left running" if _keeps_running_pods(snapshot, verdict) else "Stopped"


def _keeps_running_pods(snapshot: Snapshot, verdict: Verdict) -> bool:
    """Whether pods outlast the job's end. An agent stops its pod once the lead has ended."""
    has_ended_by_itself = verdict.state is State.SUCCEEDED or verdict.cause is Cause.PROGRAM
    return has_ended_by_itself and snapshot.record.clean_pod_policy == "None" and snapshot.agent is None
