"""The time for which a job under the agent has not been training."""

from airflow_mpi_provider.kubernetes.states.snapshot import Snapshot

_STALL_MARGIN = 150.0
"""Seconds that we add to the stall limit, so that the agent can take stacks and restart the ranks first."""


def silent_since(snapshot: Snapshot, since: float | None) -> float | None:
    """From when our own stall limit counts, given that the log has been silent since ``since``.

    An agent keeps its own limits, also while it waits for its workers. Ours is for an agent that hangs.
    """
    agent = snapshot.agent
    if since is None or agent is None:
        return since
    if agent.started_at is not None and agent.phase != "running":
        return None
    return since + _STALL_MARGIN


def idle_seconds(snapshot: Snapshot, until: float) -> float:
    """The seconds that this attempt has lost to faults after which the agent restarts the ranks in place."""
    agent = snapshot.agent
    if agent is None:
        return 0
    open_faults = (fault for fault in agent.faults if not fault.resumed_at)
    return agent.lost_seconds + sum(max(0, until - fault.began_at) for fault in open_faults)
