"""Pods that wait for a PersistentVolumeClaim in vain, while the job's other pods may hold GPUs.

A volume that is still attached for a pod that has ended, or for another job's pod, may be released at any
time. Such a wait is left to ``time_limits.start``.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from airflow_mpi_provider.job.stored.status import Cause, State
from airflow_mpi_provider.kubernetes.states import size
from airflow_mpi_provider.kubernetes.states.snapshot import Pod, Snapshot, Verdict

CONFIRMATION_SECONDS = 10.0
"""The scheduler and our own watches may each be this far behind the cluster."""
NODE_CONFLICT_SECONDS = 180.0
"""A node that can reach the volume may still get room, or be added."""

_MISSING = re.compile(r'persistentvolumeclaim "([^"]+)" (?:not found|is being deleted)')
_NODE_CONFLICT = re.compile(r"volume node affinity conflict|didn't match PersistentVolume's node affinity")
_NAMED_USERS = re.compile(r"already used by pod\(s\) ([\w.-]+(?:, [\w.-]+)*)")
_REMEDY = "Use a ReadWriteMany claim"


@dataclass(frozen=True, slots=True)
class VainWait:
    pod: Pod
    reason: str
    due: float
    """When it ends the job."""

    @property
    def verdict(self) -> Verdict:
        return Verdict(State.FAILED, self.reason, Cause.REJECTED, self.pod)


def first_vain_wait(snapshot: Snapshot) -> VainWait | None:
    if not snapshot.ref.ours or snapshot.record.elastic:
        return None
    return min(_vain_waits(snapshot), key=lambda wait: wait.due, default=None)


def _vain_waits(snapshot: Snapshot) -> Iterator[VainWait]:
    staying = [pod for pod in snapshot.pods if pod.claims and _stays(snapshot, pod)]
    placed = [pod for pod in staying if pod.node]
    attach_errors = {event.name: event for event in snapshot.events if "Multi-Attach error" in event.message}
    is_optional = size.can_do_without_the_rest(snapshot)
    for pod in staying:
        error = attach_errors.get(pod.name)
        if pod.unscheduled and not pod.node:
            if is_optional:
                continue  # It holds nothing, and the job does without it.
            yield from _unscheduled(snapshot, pod, pod.unscheduled.message, pod.unscheduled.at, placed)
        elif error and error.at >= pod.created_at and not _has_mounted(pod):
            yield from _unattached(pod, error.message, error.at, placed)


def _stays(snapshot: Snapshot, pod: Pod) -> bool:
    has_left = snapshot.agent is not None and pod.name in snapshot.agent.left
    has_ended = pod.gone or pod.finished or pod.main.state == "terminated"
    return not (has_left or has_ended or pod.deleted_at or pod.disruption or pod.node_lost_at)


def _has_mounted(pod: Pod) -> bool:
    return any(container.started_at for container in (*pod.init, pod.main))


def _unscheduled(
    snapshot: Snapshot, pod: Pod, message: str, since: float, placed: list[Pod]
) -> Iterator[VainWait]:
    checkpoints = snapshot.record.checkpoints
    claim = checkpoints.pvc if checkpoints else None
    if claim in _MISSING.findall(message):
        reason = (
            f"claim {claim}, which `checkpoints` names, is missing in namespace {snapshot.ref.namespace}. "
            "Create it there, or correct its name"
        )
        yield VainWait(pod, reason, since + CONFIRMATION_SECONDS)
    holder = next((other for other in placed if set(pod.claims) <= set(other.claims)), None)
    if holder is None:
        return
    since = max(since, holder.created_at)
    if "ReadWriteOncePod" in message:
        reason = (
            f"{_subject(pod.claims)} is ReadWriteOncePod, so pod {pod.name} cannot share it with "
            f"pod {holder.name}. {_REMEDY}"
        )
        yield VainWait(pod, reason, since + CONFIRMATION_SECONDS)
    elif _NODE_CONFLICT.search(message) and set(pod.claims) == {claim}:
        reason = (
            f"the volume of claim {claim} can be used only on some nodes, such as {holder.node}, and none of "
            f"them takes pod {pod.name}. {_REMEDY} that all nodes can reach"
        )
        yield VainWait(pod, reason, since + NODE_CONFLICT_SECONDS)


def _unattached(pod: Pod, message: str, since: float, placed: list[Pod]) -> Iterator[VainWait]:
    """The message names the volume and not its claim, and does not always name the pods that use it."""
    named = _NAMED_USERS.search(message)
    users = named[1].split(", ") if named else []
    for holder in placed:
        shared = tuple(claim for claim in pod.claims if claim in holder.claims)
        has_the_volume = holder.name in users or (shared == pod.claims and _has_mounted(holder))
        if shared and has_the_volume and holder.node != pod.node:
            reason = (
                f"{_subject(shared)} is ReadWriteOnce, so pod {pod.name} on node {pod.node} cannot share it "
                f"with pod {holder.name} on node {holder.node}. {_REMEDY}, or keep the job on one node"
            )
            yield VainWait(pod, reason, since + CONFIRMATION_SECONDS)
            return


def _subject(claims: tuple[str, ...]) -> str:
    return f"claim {claims[0]}" if len(claims) == 1 else f"one of the claims {', '.join(claims)}"
