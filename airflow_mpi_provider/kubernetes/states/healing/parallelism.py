"""The ``parallelism`` with which a Job that renumbers its workers makes their successors at once.

By itself it waits for a deleted pod to end, which takes a grace period, or for ever on a dead node. It also
backs off after most failures. A higher ``parallelism`` makes it go on to the next index instead.
"""

import math
from collections import defaultdict
from collections.abc import Iterator

from airflow_mpi_provider.agent import events as agent_events
from airflow_mpi_provider.kubernetes.states import cleanup
from airflow_mpi_provider.kubernetes.states.healing import leads, replacement, room_for_lead
from airflow_mpi_provider.kubernetes.states.snapshot import JobObject, Pod, Snapshot


def wanted_parallelism(snapshot: Snapshot, now: float) -> Iterator[tuple[JobObject, int]]:
    """The value for each of the workers' Jobs."""
    root = snapshot.root
    # Kueue would delete a pod that comes while the one before it is still there.
    if root is None or snapshot.record.pod_group:
        return
    if now >= (room_for_lead.room_due(snapshot) or math.inf):
        yield from room_for_lead.making_room(snapshot)
        return
    is_suspended = root.suspended and not root.incomplete
    is_healing = _takes_new_indexes(leads.with_current_lead(snapshot, now))
    by_owner = defaultdict(list)
    for pod in snapshot.pods:
        if not pod.gone:
            by_owner[pod.owner].append(pod)
    for job in snapshot.children:
        if job.finished:
            continue
        if job.workers is None:
            if snapshot.record.elasticity:
                yield job, job.completions  # One of its pods may have made way for the lead.
        elif is_suspended:
            # The workers would hold their nodes while they wait for the next lead.
            yield job, 0
        else:
            yield job, job.workers + (_further(job, by_owner[job.name], now) if is_healing else 0)


def _takes_new_indexes(snapshot: Snapshot) -> bool:
    """Only the agent can give a position to a pod with a new index."""
    agent = snapshot.agent
    if agent is None or agent.verdict or agent.phase == agent_events.ENDED:
        return False
    return replacement.job_continues(snapshot)


def _further(job: JobObject, pods: list[Pod], now: float) -> int:
    unfinished = [pod for pod in pods if not pod.finished]
    terminating = [pod for pod in unfinished if pod.deleted_at]
    if len(unfinished) - len(terminating) >= (job.workers or 0):
        # With room for the pods on dead nodes, the Job replaces later ones also while nobody watches.
        return sum(cleanup.stuck_terminating(pod, now) for pod in terminating)
    failed = (pod for pod in pods if pod.phase == "Failed")
    to_be_retried = {pod.index for pod in failed if pod.main.exit_code != agent_events.SUCCESSOR_EXIT}
    in_back_off = to_be_retried - {*job.failed_indexes, *(pod.index for pod in unfinished)}
    return len(terminating) + len(in_back_off)
