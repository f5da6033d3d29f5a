"""Whether a job waits for a queue or for nodes, and whether it can ever be admitted."""

import re

from airflow_mpi_provider.agent import events as agent_events
from airflow_mpi_provider.job.spec.quantities import amount
from airflow_mpi_provider.job.stored.status import Cause, State
from airflow_mpi_provider.kubernetes.states import size
from airflow_mpi_provider.kubernetes.states.snapshot import Event, Snapshot, Verdict

_EXCEEDED_QUOTA = re.compile(
    r"exceeded quota: (?P<name>[^,]+), requested: (?P<requested>\S+), used: \S+, limited: (?P<limited>\S+)"
)
_AMOUNT = re.compile(r"([^=,]+)=(\d[\d.]*[a-zA-Z]{0,2})(?:,|$)")
_BEYOND_THE_QUEUE = re.compile(r"> maximum capacity|unavailable in ClusterQueue")
_QUEUE_IS_ONLY_FULL = "insufficient unused quota"
"""Kueue gives a reason for each flavor, and one that is only full may have room later."""


def moving_on(reason: str, waiting: Verdict) -> Verdict:
    return Verdict(State.DISRUPTED, reason, Cause.CAPACITY, started_at=waiting.started_at)


def is_refused_by_cluster(verdict: Verdict) -> bool:
    """Whether this verdict on a pending job is about the cluster's rules, and not about a pod's contents."""
    return verdict.cause in (Cause.REJECTED, Cause.CLUSTER) and verdict.pod is None


def waiting_since(snapshot: Snapshot, verdict: Verdict) -> float | None:
    """When the pods that the job waits for were asked for. It is None unless it lacks quota or nodes."""
    root = snapshot.root
    assert root is not None
    agent = snapshot.agent
    if verdict.state is State.QUEUED:
        return root.created_at if root.uses_quota else None
    if verdict.state is State.RUNNING:
        is_between_runs = agent is None or agent.phase in (agent_events.WAITING, agent_events.RESTARTING)
        if not (snapshot.record.replaces_workers and is_between_runs):
            return None
    if root.incomplete or size.can_do_without_the_rest(snapshot):
        return None
    fault = agent.open_fault if agent else None
    stopped_at = fault.at if fault else root.created_at
    staying = size.staying(snapshot)
    if unplaced := [pod.created_at for pod in staying if not pod.node]:
        return max(stopped_at, min(unplaced))
    # A controller may also make a launcher only once its workers run.
    is_short = len(staying) < snapshot.record.needed_pods
    is_refused = any(event.at >= int(stopped_at) for event in _refusals(snapshot))
    is_starting = verdict.state is State.STARTING
    return stopped_at if is_short and (is_refused or (is_starting and not snapshot.pods)) else None


def why_never_admitted(snapshot: Snapshot) -> str | None:
    """The words of a quota that is too small for the job, however little of it is in use."""
    for event in _refusals(snapshot):
        if quota := _EXCEEDED_QUOTA.search(event.message):
            requested = _amounts(quota["requested"])
            for name, limit in _amounts(quota["limited"]).items():
                need = max(requested.get(name, 0), snapshot.record.quota_needs.get(name, 0))
                if need > limit:
                    allowed = f"ResourceQuota {quota['name']} allows {limit:.12g}"
                    return f"it needs {need:.12g} of {name}, and {allowed}"
    of_kueue = (event for event in snapshot.events if event.kind == "Workload")
    newest = max(of_kueue, key=lambda event: event.at, default=None)
    if newest and _BEYOND_THE_QUEUE.search(newest.message) and _QUEUE_IS_ONLY_FULL not in newest.message:
        return f"its queue can never admit it ({newest.message})"
    return None


def _refusals(snapshot: Snapshot) -> list[Event]:
    """The warnings of the objects that make the job's pods."""
    return [event for event in snapshot.events if event.kind not in ("Pod", "Workload")]


def _amounts(text: str) -> dict[str, float]:
    """
    >>> _amounts("pods=3,requests.cpu=500m")
    {'pods': 3.0, 'requests.cpu': 0.5}
    """
    return {name: float(amount(quantity)) for name, quantity in _AMOUNT.findall(text)}
